"""The scan as torch.library operators, for autograd and torch.compile. Callers validate first."""

from __future__ import annotations

from typing import Any

import torch

from .._ops import add_op_namespace_prefix, differentiable, is_observed, library, ops
from ..runtime.overrides import replaceable
from .backward import backward as stock_backward
from .forward import forward as stock_forward

_INPUTS = (
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, "
    "Tensor? initial_states, Tensor? seq_idx, Tensor? cu_seqlens, bool softplus, float dt_min, float dt_max"
)
_DIFFERENTIABLE, _TENSORS = 9, 11  # how many of the inputs, from the first

library.define(f"scan({_INPUTS}, bool return_final, ScalarType? varlen_dtype) -> Tensor[]")
library.define(f"scan_backward(Tensor d_out, Tensor? d_last, {_INPUTS}) -> Tensor[]")
scan_backward_op = ops.scan_backward.default


@torch.library.register_fake(add_op_namespace_prefix("scan"), lib=library)
def _fake_forward(
    x: torch.Tensor, dt: torch.Tensor, A: torch.Tensor, B: torch.Tensor, *rest: Any
) -> list[torch.Tensor]:
    *_, cu_seqlens, _, _, _, return_final, varlen_dtype = rest
    state = (*x.shape[2:], B.shape[3])
    results = [x.new_empty(x.shape)]
    if return_final:
        results.append(x.new_empty((x.shape[0], *state), dtype=torch.float32))
    if varlen_dtype is not None:
        results.append(x.new_empty((cu_seqlens.shape[0] - 1, *state), dtype=varlen_dtype))
    return results


@torch.library.register_fake(add_op_namespace_prefix("scan_backward"), lib=library)
def _fake_backward(d_out: torch.Tensor, d_last: torch.Tensor | None, *inputs: Any) -> list[torch.Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:_DIFFERENTIABLE] if tensor is not None]


forward = replaceable("scan.forward", _fake_forward)(stock_forward)
backward = replaceable("scan.backward", _fake_backward)(stock_backward)
library.impl("scan", forward, "CompositeExplicitAutograd")
library.impl("scan_backward", backward, "CompositeExplicitAutograd")


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    *ctx.options, ctx.return_final, varlen_dtype = inputs[_TENSORS:]
    ctx.return_varlen = varlen_dtype is not None
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    tensors = ctx.saved_tensors
    d_out = torch.zeros_like(tensors[0]) if gradients[0] is None else gradients[0]
    d_final = gradients[1] if ctx.return_final else None
    d_last = gradients[-1] if ctx.return_varlen else None
    if d_last is None:
        d_last = d_final
    elif d_final is not None:  # the final state is the last sequence's
        d_last = torch.cat((d_last[:-1].float(), d_last[-1:] + d_final))
    through_operator = torch.is_grad_enabled() or is_observed((d_out, d_last, *tensors))
    results = iter((scan_backward_op if through_operator else backward)(d_out, d_last, *tensors, *ctx.options))
    wanted = [None if tensor is None else next(results) for tensor in tensors[:_DIFFERENTIABLE]]
    return (*wanted, *[None] * (len(ctx.needs_input_grad) - _DIFFERENTIABLE))


scan = differentiable("scan", "mamba_chunk_scan_combined", _TENSORS, forward, _save, _differentiate)
