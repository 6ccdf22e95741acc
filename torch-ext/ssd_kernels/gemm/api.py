"""The public matrix products."""

from __future__ import annotations

import math
from typing import Any, Optional

import torch

from .._ops import is_observed, needs_gradient
from ..runtime.tensors import check_float, check_tensor
from . import repeats
from .ops import gemm_into_op, gemm_op
from .product import product
from .validation import BATCHED, GROUPED, SINGLE, Form, check_agreement, check_devices, checked_options

Limits = tuple[Optional[float], Optional[float]]


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    op: str = "nn",
    bias: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: torch.Tensor | None = None,
    precision: str = "exact",
    activation: str | None = None,
    clamp: Limits | None = None,
    residual: torch.Tensor | None = None,
    residual_op: str = "add",
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """alpha·op(a, b) + beta·out + bias, summed in float32. For "nn" and "nt", a row's bits do not depend on M.

    op:          "nn" is a·b for a (M, K) and b (K, N); "tn" is aᵀ·b for a (K, M); "nt" is a·bᵀ for b (N, K).
    bias:        (N,), added to every row.
    out:         (M, N), any view. It is written and returned, and read only if beta is not 0.
    precision:   for float32 inputs, "exact" is one FMA a term in ascending order; "tf32" uses matrix units.

    These follow in order, in float32, before the one rounding to the result's dtype:

    activation:  "relu", "gelu" (by erf) or "silu".
    clamp:       (low, high), either of which may be None.
    residual:    (M, N), added to the result or multiplied with it, as `residual_op` says: "add" or "mul".

    The tensors share a GPU and a dtype: float32, bfloat16 or float16. With `out_dtype=torch.float32` the result,
    `out` and `residual` are float32 instead. Without `out`, the call is differentiable and follows autocast.
    """
    options = op, precision, alpha, beta, activation, clamp, residual_op, out_dtype
    return _multiply(SINGLE, a, b, bias, residual, None, out, options)


def batched_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    op: str = "nn",
    bias: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: torch.Tensor | None = None,
    precision: str = "exact",
    activation: str | None = None,
    clamp: Limits | None = None,
    residual: torch.Tensor | None = None,
    residual_op: str = "add",
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`gemm` for each index of a leading axis, in one launch and with the bits of single calls.

    a, b, `out` and `residual` are 3-D. An input that `expand` shares among the batch is not copied. `bias` is (N,)
    or (batch, N).
    """
    options = op, precision, alpha, beta, activation, clamp, residual_op, out_dtype
    return _multiply(BATCHED, a, b, bias, residual, None, out, options)


def grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    row_counts: torch.Tensor,
    *,
    op: str = "nn",
    bias: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: torch.Tensor | None = None,
    precision: str = "exact",
    activation: str | None = None,
    clamp: Limits | None = None,
    residual: torch.Tensor | None = None,
    residual_op: str = "add",
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`gemm` of the first row_counts[0] rows of a with b[0], of the next with b[1], and so on, with the same bits.

    a is (M, K). b is (G, K, N) for "nn" or (G, N, K) for "nt". `bias` is (N,) or (G, N). `row_counts` is (G,), int32
    or int64, on the GPU, and the host never reads it. A negative count is 0, a group ends at row M at the latest,
    and the last group takes all rows that are left. Only a and `residual` have gradients.
    """
    options = op, precision, alpha, beta, activation, clamp, residual_op, out_dtype
    return _multiply(GROUPED, a, b, bias, residual, row_counts, out, options)


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, precision: str = "exact"
) -> torch.Tensor:
    """x·weightᵀ + bias for x (..., K) and weight (N, K). A row's bits, and its gradient's, ignore the other rows."""
    check_tensor("x", x)
    check_tensor("weight", weight)
    shape = x.shape
    if not shape or weight.ndim != 2 or shape[-1] != weight.shape[1]:
        raise ValueError(f"x is {tuple(shape)} and weight is {tuple(weight.shape)}, but must be (..., K) and (N, K)")
    rows = x if len(shape) == 2 else x.reshape(math.prod(shape[:-1]), shape[-1])
    options = "nt", precision, 1.0, 0.0, None, None, "add", None
    result = _multiply(_LINEAR, rows, weight, bias, None, None, None, options)
    return result if len(shape) == 2 else result.view(*shape[:-1], weight.shape[0])


_LINEAR = SINGLE._replace(a="x", b="weight")


def _multiply(
    form: Form,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    row_counts: torch.Tensor | None,
    out: torch.Tensor | None,
    given: tuple[Any, ...],
) -> torch.Tensor:
    signature, inputs = None, (a, b, bias)
    if residual is None and out is None and form is not GROUPED and not (is_observed(inputs) or needs_gradient(inputs)):
        signature = repeats.signature_of(a, b, bias, form, given)
        repeated = None if signature is None else repeats.repeat(signature, a, b, bias)
        if repeated is not None:
            return repeated

    check_devices(form, a, b, bias, residual, row_counts, out)
    if out is None and torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu"):
        a, b, bias = _autocast(form.a, a), _autocast(form.b, b), None if bias is None else _autocast("bias", bias)
        if residual is not None and given[-1] is not torch.float32:
            residual = _autocast("residual", residual)
    options = checked_options(a.dtype, out is not None, *given)
    check_agreement(form, a, b, bias, residual, row_counts, out, options.op, options.out_dtype)
    if signature is not None:
        return repeats.first(signature, a, b, bias, options)

    tensors = a, b, bias, residual, row_counts, out
    wants_gradient = needs_gradient(tensors)
    if wants_gradient and out is not None:
        raise ValueError("out is given and a tensor requires a gradient; leave out unset, or use torch.no_grad()")
    if wants_gradient and row_counts is not None and needs_gradient((b, bias)):
        raise ValueError("b or bias requires a gradient, but grouped_gemm has none for them; detach them")
    if wants_gradient or is_observed(tensors):
        if out is None:
            result: torch.Tensor = gemm_op(*tensors[:-1], *options)
            return result
        gemm_into_op(*tensors, *options)
        return out
    # Nothing needs to see an operator, so spare the call the dispatcher's time.
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return product(a, b, bias, residual, row_counts, out, options)


def _autocast(name: str, tensor: torch.Tensor) -> torch.Tensor:
    check_float(name, tensor)
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))
