"""The public residual norms."""

from __future__ import annotations

from typing import Any

import torch

from ..gemm.api import linear
from ..norm.routes import VECTOR
from ..norm.validation import checked
from ..runtime.tensors import check_floats, check_shape, checked_device, checked_flag
from . import steps
from .call import Call
from .op import residual_norm
from .routes import MAX_WIDTH
from .validation import check_extras, check_residual, checked_chance


def layer_norm_fn(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None = None,
    x1: torch.Tensor | None = None,
    weight1: torch.Tensor | None = None,
    bias1: torch.Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: torch.Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """A block's residual add, and LayerNorm of the sum over the last axis.

        total = dropout(x·rowscale) + dropout(x1) + residual        rounded to the residual's dtype
        out   = (total - mean(total)) / sqrt(variance(total) + eps)·weight + bias

    Args:
        x, x1, residual: (..., width), each in float32, bfloat16 or float16.
        weight, bias: (width,), in any of those dtypes, or None.
        weight1, bias1: with `weight1`, `out1` is a second norm of `total`, by these.
        dropout_p: the chance that an element is dropped, in training or not. torch's generator draws the masks.
        rowscale: (...), a factor for each row. It cannot go with `x1`.
        prenorm: return `total` too.
        residual_in_fp32: with no `residual`, make `total` float32 and not of x's dtype.
        is_rms_norm: take the mean as 0, as `rms_norm_fn` does.
        return_dropout_mask: return the masks of the elements of x and x1 that were kept, or None for each without one.

    Returns:
        `out`, contiguous and of x's dtype. If more is asked for, a tuple in the order out, out1, total, masks.
    """
    eps, width = checked(x, weight, bias, None, eps, None)
    if residual is not None:
        check_residual(x, residual)
    chance = checked_chance(dropout_p)
    has_extras = chance > 0 or not (x1 is None and weight1 is None and bias1 is None and rowscale is None)
    if has_extras:
        check_extras(x, x1, weight1, bias1, rowscale)
    prenorm, is_rms_norm = checked_flag("prenorm", prenorm), checked_flag("is_rms_norm", is_rms_norm)
    in_fp32 = checked_flag("residual_in_fp32", residual_in_fp32)
    returns_masks = checked_flag("return_dropout_mask", return_dropout_mask)

    masks: list[torch.Tensor | None] = [None, None]
    fits = width <= MAX_WIDTH and width % VECTOR == 0
    if residual is not None and residual.dtype in (x.dtype, torch.float32) and fits and not has_extras:
        call = Call(x, residual, weight, bias, eps, is_rms_norm, prenorm or torch.is_grad_enabled())
        results = residual_norm(call)[: 2 if prenorm else 1]
    else:
        terms = [x if rowscale is None else x.float() * rowscale.reshape(*x.shape[:-1], 1), x1]
        for place, term in enumerate(terms):
            if chance > 0 and term is not None:
                terms[place], masks[place] = steps.dropped(term.float(), chance)
        dtype = residual.dtype if residual is not None else torch.float32 if in_fp32 else x.dtype
        total = steps.added([term for term in (*terms, residual) if term is not None], dtype)
        affines = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
        results = [steps.normalised(total, *affine, eps, is_rms_norm, x.dtype) for affine in affines]
        results += [total.contiguous()] if prenorm else []
    if returns_masks:
        return *results, *masks
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None = None,
    x1: torch.Tensor | None = None,
    weight1: torch.Tensor | None = None,
    bias1: torch.Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: torch.Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """As `layer_norm_fn`, with out = total / sqrt(mean(total²) + eps)·weight + bias."""
    options = eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask
    return layer_norm_fn(x, weight, bias, residual, x1, weight1, bias1, *options)


def layer_norm_linear_fn(
    x: torch.Tensor,
    norm_weight: torch.Tensor | None,
    norm_bias: torch.Tensor | None,
    linear_weight: torch.Tensor,
    linear_bias: torch.Tensor | None,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """`layer_norm_fn`, and then `linear` of its `out`, in x's dtype or autocast's. `linear_weight` is (N, width)."""
    vectors = {"norm_weight": norm_weight, "norm_bias": norm_bias, "linear_bias": linear_bias}
    check_floats(checked_device("x", x), {"linear_weight": linear_weight}, vectors)
    outputs, width = linear_weight.shape[:1], x.shape[-1:]
    check_shape("linear_weight", linear_weight, "(N, width)", (*outputs, *width))
    for name, vector in vectors.items():
        if vector is not None:
            check_shape(name, vector, *(("(N,)", outputs) if name == "linear_bias" else ("(width,)", width)))
    prenorm = checked_flag("prenorm", prenorm)
    out, total = layer_norm_fn(
        x, norm_weight, norm_bias, residual, eps=eps, prenorm=True, residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
    )  # fmt: skip
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    out = linear(out.to(dtype), linear_weight.to(dtype), None if linear_bias is None else linear_bias.to(dtype))
    return (out, total) if prenorm else out
