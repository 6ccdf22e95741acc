"""The public matrix products."""

from __future__ import annotations

import math
from typing import Any, Optional

import torch

from ..fp8.api import project
from ..runtime import plan_cache
from ..runtime.tensors import check_float, check_tensor
from ..runtime.torch_compat import is_any_autocast_enabled, is_observed, needs_gradient, unsafe_view
from .call import Call, Tensors
from .op import gemm as operation
from .op import gemm_into, multiply
from .planning import plan_of
from .product import carry_out, find_plan
from .validation import BATCHED, GROUPED, SINGLE, Form, check_devices, checked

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
    precision:   for float32 inputs, "exact" is one FMA a term in ascending order; "tf32" uses tensor cores.

    These follow in order, in float32, before the one rounding to the result's dtype:

    activation:  "relu", "gelu" (by erf) or "silu".
    clamp:       (low, high), either of which may be None.
    residual:    (M, N), added to the result or multiplied with it, as `residual_op` says: "add" or "mul".

    The tensors share a GPU and a dtype: float32, bfloat16 or float16. With `out_dtype=torch.float32` the result,
    `out` and `residual` are float32 instead. Without `out`, the call is differentiable and follows autocast.
    """
    options = op, precision, alpha, beta, activation, clamp, residual_op, out_dtype
    return _multiply(SINGLE, (a, b, bias, residual, None, out), options)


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
    return _multiply(BATCHED, (a, b, bias, residual, None, out), options)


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
    and the last group takes all rows that are left.
    """
    options = op, precision, alpha, beta, activation, clamp, residual_op, out_dtype
    return _multiply(GROUPED, (a, b, bias, residual, row_counts, out), options)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    precision: str = "exact",
    weight_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """x·weightᵀ + bias for x (..., K) and weight (N, K). A row's bits, and its gradient's, ignore the other rows.

    precision:     "exact" and "tf32" are as in `gemm`. "fp8" quantises x in blocks of (1, 128) and the weight in blocks
                   of (128, 128), and has a backward pass in FP8. The result and the bias have x's dtype.
    weight_scale:  with "fp8", the scales of a frozen weight that is FP8 already, as `scaled_gemm` takes them.
    """
    if precision == "fp8":
        return project(x, weight, bias, weight_scale)
    if weight_scale is not None:
        raise ValueError(f"weight_scale is given, so precision must be 'fp8', not {precision!r}")
    options = "nt", precision, 1.0, 0.0, None, None, "add", None
    return _multiply(_LINEAR, (x, weight, bias, None, None, None), options)


_LINEAR = SINGLE._replace(a="x", b="weight")


def _multiply(form: Form, tensors: Tensors, given: tuple[Any, ...]) -> torch.Tensor:
    observed, out = is_observed(), tensors[-1]
    if out is None and (observed or is_any_autocast_enabled()):
        tensors = _autocast(form, tensors, given[-1])
    plan, addresses, vacancy = plan_cache.NOTHING if observed else find_plan(tensors, given, form)
    if plan is None:
        x = tensors[0]
        matrices = (_rows(x, tensors[1]), *tensors[1:]) if form is _LINEAR else tensors
        check_devices(form, matrices)
        call = checked(form, matrices, given)
        # A plan reads x in place, so it cannot serve rows that had to be gathered.
        if vacancy is None or not operation.goes_straight_to_gpu(call) or call.a.data_ptr() != addresses[0]:
            result = multiply(call)
            # FSDP2 loses its hook on a view that is later changed in place, and nothing else holds the result.
            return result if call.a is x else unsafe_view(result, (*x.shape[:-1], result.shape[1]))
        plan = plan_of(matrices, call.options)
        if form is _LINEAR:
            plan.shape = (*x.shape[:-1], plan.shape[1])
        plan_cache.keep(vacancy, plan)
    if needs_gradient(tensors):
        call, gradient = Call(*tensors, plan.options), (operation if out is None else gemm_into).gradient
        gradient.check(call)
        return gradient.record(lambda _: carry_out(plan, addresses, None), call)  # type: ignore[no-any-return]
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return carry_out(plan, addresses, out)


def _rows(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    check_tensor("x", x)
    check_tensor("weight", weight)
    shape = x.shape
    if not shape or weight.ndim != 2 or shape[-1] != weight.shape[1]:
        raise ValueError(f"x is {tuple(shape)} and weight is {tuple(weight.shape)}, but must be (..., K) and (N, K)")
    return x if len(shape) == 2 else x.reshape(math.prod(shape[:-1]), shape[-1])


def _autocast(form: Form, tensors: Tensors, out_dtype: torch.dtype | None) -> Tensors:
    check_devices(form, tensors)
    a, b, bias, residual, row_counts, out = tensors
    device_type = "cuda" if a.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    if residual is not None and out_dtype is not torch.float32:
        residual = _cast("residual", residual, dtype)
    bias = None if bias is None else _cast("bias", bias, dtype)
    return _cast(form.a, a, dtype), _cast(form.b, b, dtype), bias, residual, row_counts, out


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    check_float(name, tensor)
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
