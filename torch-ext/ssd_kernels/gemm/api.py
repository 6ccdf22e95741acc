"""The public matrix product and its checks."""

from __future__ import annotations

import math
import numbers

import torch

from .._ops import is_observed, needs_gradient
from ..runtime.device import require_gpu
from ..runtime.tensors import check_float, check_tensor
from .ops import gemm_into_op, gemm_op
from .product import extents, product
from .routes import OPS

MAX_K = 2**31 - 1024  # kernels count terms in 32 bits, and look a few blocks ahead

_FLOAT32_MAX = torch.finfo(torch.float32).max
_SHAPES = {"nn": "(M, K) and (K, N)", "tn": "(K, M) and (K, N)", "nt": "(M, K) and (N, K)"}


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
) -> torch.Tensor:
    """alpha·op(a, b) + beta·out + bias, summed in float32. For "nn" and "nt", a row's bits do not depend on M.

    op:         "nn" is a·b for a (M, K) and b (K, N); "tn" is aᵀ·b for a (K, M); "nt" is a·bᵀ for b (N, K).
    bias:       (N,), added to every row.
    out:        (M, N), any view. It is written and returned, and read only if beta is not 0.
    precision:  for float32 inputs, "exact" is one FMA a term in ascending order; "tf32" uses matrix units.

    The tensors share a GPU and a dtype: float32, bfloat16 or float16. Without `out`, the call is differentiable
    and follows autocast.
    """
    if op not in OPS:
        raise ValueError(f"op is {op!r}, but must be 'nn' (a·b), 'tn' (aᵀ·b) or 'nt' (a·bᵀ)")
    if precision not in ("exact", "tf32"):
        raise ValueError(f"precision is {precision!r}, but must be 'exact' or 'tf32'")
    alpha, beta = _scalar("alpha", alpha), _scalar("beta", beta)
    if out is None and beta != 0:
        raise ValueError(f"beta is {beta}, but there is no out to scale; pass out, or leave beta at 0")
    check_tensor("a", a)
    require_gpu("a", a)
    check_float("a", a)
    device = a.device
    check_tensor("b", b, device)
    if bias is not None:
        check_tensor("bias", bias, device)
    if out is not None:
        check_tensor("out", out, device)
    elif torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu"):
        a, b, bias = _autocast("a", a), _autocast("b", b), None if bias is None else _autocast("bias", bias)
    _check_agreement(a, b, bias, out, op)
    if a.dtype is not torch.float32:
        precision = "exact"  # products of half-precision numbers lose nothing

    tensors = a, b, bias, out
    wants_gradient = needs_gradient(tensors)
    if out is not None and wants_gradient:
        raise ValueError("out is given and a tensor requires a gradient; leave out unset, or use torch.no_grad()")
    if wants_gradient or is_observed(tensors):
        if out is None:
            result: torch.Tensor = gemm_op(a, b, bias, op, alpha, precision)
            return result
        gemm_into_op(a, b, bias, out, op, alpha, beta, precision)
        return out
    # Nothing needs to see an operator, so spare the call the dispatcher's time.
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return product(a, b, bias, out, op, alpha, beta, precision)


def _scalar(name: str, value: float) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a Python number")
    if _FLOAT32_MAX < abs(value) < math.inf:
        raise ValueError(f"{name} is {value}, which float32 cannot hold")
    return float(value)


def _autocast(name: str, tensor: torch.Tensor) -> torch.Tensor:
    check_float(name, tensor)
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def _check_agreement(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None, op: str
) -> None:
    for name, tensor in (("b", b), ("bias", bias), ("out", out)):
        if tensor is not None and tensor.dtype != a.dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but must have a's dtype, {a.dtype}")
    for name, tensor in (("a", a), ("b", b)):
        if tensor.ndim != 2:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be a matrix; flatten any batch axes")
    m, n, k = extents(a, b, op)
    if b.shape[1 if op == "nt" else 0] != k:
        raise ValueError(f"a is {tuple(a.shape)} and b is {tuple(b.shape)}, but op={op!r} needs {_SHAPES[op]}")
    if k > MAX_K:
        raise ValueError(f"a and b have K = {k}, but K must be at most {MAX_K}")
    if bias is not None and bias.shape != (n,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but must have shape (N,) = ({n},)")
    if out is not None and out.shape != (m, n):
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have shape (M, N) = ({m}, {n})")
