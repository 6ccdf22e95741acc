"""The norms as torch.library operators, for autograd and torch.compile. Callers validate first."""

from __future__ import annotations

from typing import Any

import torch

from .._ops import add_op_namespace_prefix, differentiable, is_observed, library, ops
from .passes import backward, forward

_INPUTS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? z, float eps, SymInt group_size, bool norm_before_gate, "
    "bool is_rms_norm"
)
_TENSORS = 4  # how many of the inputs, from the first

library.define(f"norm({_INPUTS}) -> Tensor")
library.define(f"norm_backward(Tensor dy, {_INPUTS}) -> Tensor[]")
norm_backward_op = ops.norm_backward.default


def _gradients(dy: torch.Tensor, *inputs: Any) -> list[torch.Tensor]:
    return [gradient for gradient in backward(dy, *inputs) if gradient is not None]


library.impl("norm", forward, "CompositeExplicitAutograd")
library.impl("norm_backward", _gradients, "CompositeExplicitAutograd")


@torch.library.register_fake(add_op_namespace_prefix("norm"), lib=library)
def _fake_forward(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake(add_op_namespace_prefix("norm_backward"), lib=library)
def _fake_backward(dy: torch.Tensor, *inputs: Any) -> list[torch.Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:_TENSORS] if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]


def _differentiate(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    tensors = ctx.saved_tensors
    through_operator = torch.is_grad_enabled() or is_observed((dy, *tensors))
    results = iter((norm_backward_op if through_operator else _gradients)(dy, *tensors, *ctx.options))
    return (*(None if tensor is None else next(results) for tensor in tensors), *[None] * len(ctx.options))


norm = differentiable("norm", "rmsnorm_fn or layernorm_fn", _TENSORS, forward, _save, _differentiate)
