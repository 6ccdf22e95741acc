"""Checks the arguments of the FP8 functions, before any launch."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..gemm.validation import MAX_K, check_groups, checked_options
from ..runtime.device import require_gpu
from ..runtime.tensors import (
    DTYPE_NAMES,
    check_dtype,
    check_float,
    check_rank,
    check_shape,
    check_tensor,
    checked_device,
)
from .call import BLOCKS, E8M0, FORMATS, Product, Projection, Quantization, scale_shape
from .scales import sharing

_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def block_name(block: Any) -> str:
    if isinstance(block, str) and block in ("row", "tensor"):
        return block
    if isinstance(block, (tuple, list)) and all(type(side) is int and side for side in block):
        for name, sides in BLOCKS.items():
            if tuple(block) == sides:
                return name
    raise ValueError(f"block is {block!r}, but must be (1, 128), (128, 128), (1, 32), 'row' or 'tensor'")


def checked_quantization(call: Quantization) -> Quantization:
    checked_device("x", call.x)
    if call.x.dim() != 3:
        check_rank("x", call.x, 2, "a matrix or a stack of matrices; flatten any other axes")
    _check_extents("x", call.x)
    _check_format("dtype", call.dtype)
    return call


def checked_product(call: Product, grouped: bool) -> Product:
    """Its `out_dtype` may be None."""
    a, b, a_scale, b_scale, bias, residual, row_counts, out, dtype = call[:9]
    check_tensor("a", a)
    require_gpu("a", a)
    for name, tensor in zip(call._fields[1:8], call[1:8]):
        if tensor is not None or name in ("b", "a_scale", "b_scale") or (grouped and name == "row_counts"):
            check_tensor(name, tensor, a.device)
    _check_format("a", a.dtype)
    _check_format("b", b.dtype)
    check_rank("a", a, 2, "a matrix, (M, K); flatten any batch axes")
    _check_factors("a", a, "b", b, row_counts)
    _check_scale("a", a, a_scale)
    _check_scale("b", b, b_scale)
    if dtype is None:
        dtype = out.dtype if out is not None and out.dtype in DTYPE_NAMES else torch.bfloat16
    check_dtype("out_dtype", dtype)
    for name, tensor in (("bias", bias), ("residual", residual), ("out", out)):
        if tensor is not None and tensor.dtype is not dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but must have the out_dtype, {dtype}")
        if tensor is not None and name != "bias":
            check_shape(name, tensor, "(M, N)", (a.shape[0], b.shape[-2]))
    _check_bias(bias, b)
    options = checked_options(dtype, out is not None, ("nt", "exact", *call[9:], dtype))
    return Product(a, b, a_scale, b_scale, bias, residual, row_counts, out, dtype, *options[2:7])


def checked_projection(call: Projection) -> Projection:
    x, weight, bias, weight_scale, row_counts, dtype = call
    device = checked_device("x", x)
    for name, tensor in zip(call._fields[1:5], call[1:5]):
        if tensor is not None or name == "weight":
            check_tensor(name, tensor, device)
    if weight_scale is None and (weight.dtype in FORMATS or weight.dtype in _FNUZ):
        raise ValueError(f"weight is {weight.dtype}, so it needs its weight_scale")
    if weight_scale is None:
        check_float("weight", weight)
    else:
        _check_format("weight", weight.dtype)
    if x.dim() == 0 or (row_counts is not None and x.dim() != 2):
        raise ValueError(f"x has shape {tuple(x.shape)}, but must be {'(..., K)' if row_counts is None else '(M, K)'}")
    _check_factors("x", x, "weight", weight, row_counts)
    if weight_scale is not None:
        _check_scale("weight", weight, weight_scale)
    if bias is not None and bias.dtype is not dtype:
        raise ValueError(f"bias is {bias.dtype}, but must have x's dtype, {dtype}")
    _check_bias(bias, weight)
    return call


def _check_format(name: str, dtype: Any) -> None:
    if isinstance(dtype, torch.dtype) and dtype in FORMATS:
        return
    advice = "; gfx942's own encodings are not read, so widen the values and quantize them" if dtype in _FNUZ else ""
    raise ValueError(f"{name} is {dtype!r}, but must be torch.float8_e4m3fn or torch.float8_e5m2{advice}")


def _check_extents(name: str, tensor: torch.Tensor) -> None:
    if math.prod(list(tensor.shape[:-1])) > MAX_K or tensor.shape[-1] > MAX_K:
        raise ValueError(f"{name} is {tuple(tensor.shape)}, but may have at most {MAX_K} rows and columns; split it")


def _check_factors(left: str, a: torch.Tensor, right: str, b: torch.Tensor, row_counts: torch.Tensor | None) -> None:
    check_rank(right, b, *((2, "a matrix, (N, K)") if row_counts is None else (3, "a stack of matrices, (G, N, K)")))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"{left} is {tuple(a.shape)} and {right} is {tuple(b.shape)}, but both must end in one K")
    _check_extents(left, a)
    _check_extents(right, b)
    if row_counts is not None:
        check_groups(row_counts, b.shape[0], "nt")


def _check_bias(bias: torch.Tensor | None, b: torch.Tensor) -> None:
    if bias is not None and b.dim() == 2:
        check_shape("bias", bias, "(N,)", (b.shape[0],))
    elif bias is not None:
        check_shape("bias", bias, "(N,) or (G, N)", (b.shape[1],), (b.shape[0], b.shape[1]))


def _check_scale(name: str, values: torch.Tensor, scale: torch.Tensor) -> None:
    if scale.dtype not in DTYPE_NAMES and scale.dtype is not E8M0:
        advice = "; view MX exponents as the last" if scale.dtype is torch.uint8 else ""
        raise ValueError(
            f"{name}_scale is {scale.dtype}, but must be float32, bfloat16, float16 or float8_e8m0fnu{advice}"
        )
    if sharing(values.shape, scale.shape) is None:
        shapes = ", ".join(dict.fromkeys(str(scale_shape(values.shape, block)) for block in BLOCKS))
        raise ValueError(
            f"{name}_scale has shape {tuple(scale.shape)}, but for {name} of {tuple(values.shape)} it must be a scalar "
            f"or one of {shapes}"
        )
