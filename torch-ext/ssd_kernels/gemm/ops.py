"""The product as `torch.library` operators, with fake kernels and gradients. They take checked arguments."""

from __future__ import annotations

from typing import Any

import torch

from .._ops import add_op_namespace_prefix, library, ops
from .product import Options, empty_result, product

_TENSORS = "Tensor a, Tensor b, Tensor? bias, Tensor? residual, Tensor? row_counts"
_OPTIONS = (
    "str op, str precision, float alpha, float beta, str? activation, float[]? clamp, str residual_op, "
    "ScalarType out_dtype"
)
library.define(f"gemm({_TENSORS}, {_OPTIONS}) -> Tensor")
library.define(f"gemm_into({_TENSORS}, Tensor(a!) out, {_OPTIONS}) -> ()")
gemm_op, gemm_into_op = ops.gemm.default, ops.gemm_into.default


def _gemm(*arguments: Any) -> torch.Tensor:
    a, b, bias, residual, row_counts, *options = arguments
    return product(a, b, bias, residual, row_counts, None, Options(*options))


def _fake_gemm(*arguments: Any) -> torch.Tensor:
    return empty_result(arguments[0], arguments[1], Options(*arguments[5:]))


def _gemm_into(*arguments: Any) -> None:
    a, b, bias, residual, row_counts, out, *options = arguments
    product(a, b, bias, residual, row_counts, out, Options(*options))
    torch.autograd.graph.increment_version(out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, bias, residual, row_counts, *ctx.options = inputs
    *_, activation, clamp, residual_op, _ = ctx.options
    ctx.dtype, ctx.bias_axes = a.dtype, 0 if bias is None else bias.ndim
    ctx.multiplies = residual is not None and residual_op == "mul"
    ctx.recomputes = bool(activation or clamp or (ctx.multiplies and residual.requires_grad))
    # Unless the sums are needed again, each factor serves only the other's gradient.
    ctx.save_for_backward(
        a if ctx.recomputes or b.requires_grad else None,
        b if ctx.recomputes or a.requires_grad else None,
        bias if ctx.recomputes else None,
        residual if ctx.multiplies else None,
        row_counts,
    )


def _activated(value: torch.Tensor, grad: torch.Tensor, activation: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The activation's value, and the gradient of its input."""
    if activation == "relu":
        return value.relu(), torch.where(value <= 0, 0.0, grad)
    if activation == "gelu":
        below = torch.special.ndtr(value)
        return value * below, grad * (below + value * torch.exp(-0.5 * value * value) * (2 * torch.pi) ** -0.5)
    if activation == "silu":
        gate = value.sigmoid()
        return value * gate, grad * gate * (1 + value * (1 - gate))
    return value, grad


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    a, b, bias, residual, row_counts = ctx.saved_tensors
    op, precision, alpha, _, activation, clamp, _, _ = ctx.options

    def plain(left: Any, right: Any, layout: str, dtype: torch.dtype, offset: Any = None) -> Any:
        return gemm_op(left, right, offset, None, row_counts, layout, precision, alpha, 0.0, None, None, "add", dtype)

    grad_residual = upstream = grad
    if ctx.multiplies:
        grad = grad.float() * residual
    if ctx.recomputes:
        value, grad = _activated(plain(a, b, op, torch.float32, bias), grad.float(), activation)
        if clamp:
            grad, value = torch.where((value >= clamp[0]) & (value <= clamp[1]), grad, 0.0), value.clamp(*clamp)
        if ctx.multiplies:
            grad_residual = (upstream * value).to(upstream.dtype)
    grad_bias = None
    if ctx.needs_input_grad[2]:
        grad_bias = grad.sum(tuple(range(ctx.bias_axes - 1, grad.ndim - 1)), dtype=grad.dtype).to(ctx.dtype)
    # fp16 has not the range for the gradient of a float32 result.
    dtype = upstream.dtype if ctx.dtype is torch.float16 else ctx.dtype
    grad = grad.to(dtype)
    a, b = (None if factor is None else factor.to(dtype) for factor in (a, b))
    products = {
        "nn": ((grad, b, "nt"), (a, grad, "tn")),
        "tn": ((b, grad, "nt"), (a, grad, "nn")),
        "nt": ((grad, b, "nn"), (grad, a, "tn")),
    }[op]
    grad_a, grad_b = (
        plain(*factors, dtype).to(ctx.dtype) if needed else None
        for needed, factors in zip(ctx.needs_input_grad, products)
    )
    return grad_a, grad_b, grad_bias, grad_residual if ctx.needs_input_grad[3] else None, *[None] * 9


library.impl("gemm", _gemm, "CompositeExplicitAutograd")
library.impl("gemm_into", _gemm_into, "CompositeExplicitAutograd")
torch.library.register_fake(add_op_namespace_prefix("gemm"), _fake_gemm, lib=library)
torch.library.register_fake(add_op_namespace_prefix("gemm_into"), lambda *arguments: None, lib=library)
torch.library.register_autograd(add_op_namespace_prefix("gemm"), _backward, setup_context=_save, lib=library)
