"""The product as `torch.library` operators, with fake kernels and gradients. They take checked arguments."""

from __future__ import annotations

from typing import Any

import torch

from .._ops import add_op_namespace_prefix, library, ops
from .product import extents, product

library.define("gemm(Tensor a, Tensor b, Tensor? bias, str op, float alpha, str precision) -> Tensor")
library.define(
    "gemm_into(Tensor a, Tensor b, Tensor? bias, Tensor(a!) out, str op, float alpha, float beta, str precision) -> ()"
)
gemm_op, gemm_into_op = ops.gemm.default, ops.gemm_into.default


def _gemm(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, op: str, alpha: float, precision: str
) -> torch.Tensor:
    return product(a, b, bias, None, op, alpha, 0.0, precision)


def _fake_gemm(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, op: str, alpha: float, precision: str
) -> torch.Tensor:
    return a.new_empty(extents(a, b, op)[:2])


def _gemm_into(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, *options: Any) -> None:
    product(a, b, bias, out, *options)
    torch.autograd.graph.increment_version(out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, _, *ctx.options = inputs
    # Each factor serves only the other's gradient.
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    a, b = ctx.saved_tensors
    op, alpha, precision = ctx.options
    products = {
        "nn": ((grad, b, "nt"), (a, grad, "tn")),
        "tn": ((b, grad, "nt"), (a, grad, "nn")),
        "nt": ((grad, b, "nn"), (grad, a, "tn")),
    }[op]
    grad_a, grad_b = (
        gemm_op(left, right, None, layout, alpha, precision) if needed else None
        for needed, (left, right, layout) in zip(ctx.needs_input_grad, products)
    )
    grad_bias = grad.sum(0, dtype=grad.dtype) if ctx.needs_input_grad[2] else None
    return grad_a, grad_b, grad_bias, None, None, None


library.impl("gemm", _gemm, "CompositeExplicitAutograd")
library.impl("gemm_into", _gemm_into, "CompositeExplicitAutograd")
torch.library.register_fake(add_op_namespace_prefix("gemm"), _fake_gemm, lib=library)
torch.library.register_fake(add_op_namespace_prefix("gemm_into"), lambda *arguments: None, lib=library)
torch.library.register_autograd(add_op_namespace_prefix("gemm"), _backward, setup_context=_save, lib=library)
