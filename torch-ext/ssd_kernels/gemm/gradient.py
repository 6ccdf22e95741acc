"""The gradients of a product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..runtime.gradients import Formula
from ..runtime.operation import Operation
from ..runtime.torch_compat import has_saved_tensor_hooks
from . import groups
from .call import Call, Options


class ProductGradient(Formula):
    """Made of products, so it has any order. A cached `linear` gives its x whole, to save recording two views."""

    def save(self, ctx: Any, call: Call, results: torch.Tensor) -> None:
        a, b, bias, residual, row_counts, _, options = call
        ctx.flattens = b.ndim == 2 != a.ndim
        # Checkpointing compares what two runs save, and the other run may go through the operator, which saves rows.
        if ctx.flattens and has_saved_tensor_hooks():
            with torch.enable_grad():
                a = _flattened(a)
        factor = residual if options.residual_op == "mul" else None
        recomputes = bool(options.activation or options.clamp or (factor is not None and factor.requires_grad))
        ctx.call = options, a.dtype, 0 if bias is None else bias.ndim, recomputes
        # Unless the sums are needed again, each factor serves only the other's gradient.
        ctx.save_for_backward(
            a if recomputes or b.requires_grad else None,
            b if recomputes or a.requires_grad else None,
            bias if recomputes else None,
            factor,
            row_counts,
        )

    def differentiate(self, ctx: Any, gradients: Sequence[Any]) -> Sequence[torch.Tensor | None]:
        (grad,), (a, *others) = gradients, ctx.saved_tensors
        if not ctx.flattens:
            return _gradients(ctx, self.operation, grad, a, *others)
        grad_a, *rest = _gradients(ctx, self.operation, _flattened(grad), None if a is None else _flattened(a), *others)
        return None if grad_a is None else grad_a.view(*grad.shape[:-1], grad_a.shape[1]), *rest


def _gradients(ctx: Any, multiply: Operation, grad: torch.Tensor, *saved: Any) -> tuple[torch.Tensor | None, ...]:
    """Of a, b, bias and residual."""
    a, b, bias, residual, row_counts = saved
    (op, precision, alpha, _, activation, clamp, _, _), input_dtype, bias_axes, recomputes = ctx.call

    def product(left: Any, right: Any, layout: str, dtype: torch.dtype, offset: Any = None) -> Any:
        if row_counts is not None and layout == "tn":
            return groups.over_groups(groups.Call(left, right, row_counts, alpha))
        options = Options(layout, precision, alpha, 0.0, None, None, "add", dtype)
        return multiply(Call(left, right, offset, None, row_counts, None, options))

    grad_residual = upstream = grad
    if residual is not None:
        grad = grad.float() * residual
    if recomputes:
        value, grad = _activated(product(a, b, op, torch.float32, bias), grad.float(), activation)
        if clamp:
            grad, value = torch.where((value >= clamp[0]) & (value <= clamp[1]), grad, 0.0), value.clamp(*clamp)
        if residual is not None:
            grad_residual = (upstream * value).to(upstream.dtype)
    grad_bias = None
    if ctx.needs_input_grad[2] and row_counts is not None and bias_axes == 2:
        ones = grad.new_ones((1, 8)).expand(grad.shape[0], 8)  # a whole vector, which needs no copy
        grad_bias = groups.over_groups(groups.Call(ones, grad, row_counts, 1.0))[:, 0].to(input_dtype)
    elif ctx.needs_input_grad[2]:
        grad_bias = grad.sum(tuple(range(bias_axes - 1, grad.ndim - 1)), dtype=grad.dtype).to(input_dtype)
    # fp16 has not the range for the gradient of a float32 result.
    dtype = upstream.dtype if input_dtype is torch.float16 else input_dtype
    grad = grad.to(dtype)
    a, b = (None if factor is None else factor.to(dtype) for factor in (a, b))
    products = {
        "nn": ((grad, b, "nt"), (a, grad, "tn")),
        "tn": ((b, grad, "nt"), (a, grad, "nn")),
        "nt": ((grad, b, "nn"), (grad, a, "tn")),
    }[op]
    grad_a, grad_b = (
        product(*factors, dtype).to(input_dtype) if needed else None
        for needed, factors in zip(ctx.needs_input_grad, products)
    )
    return grad_a, grad_b, grad_bias, grad_residual if ctx.needs_input_grad[3] else None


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


def _flattened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
