"""The layer as torch.library operators, for autograd and torch.compile. Callers validate first."""

from __future__ import annotations

from typing import Any

import torch

from .._ops import add_op_namespace_prefix, differentiable, is_observed, library, ops
from .call import DIFFERENTIABLE, TENSORS, Call
from .passes import backward, forward

_CALL = (
    "Tensor zxbcdt, Tensor conv_weight, Tensor? conv_bias, Tensor? dt_bias, Tensor A, Tensor? D, "
    "Tensor? initial_states, Tensor? norm_weight, Tensor? out_weight, Tensor? out_bias, Tensor? seq_idx, Tensor? mask, "
    "int headdim, int groups, bool silu, float dt_min, float dt_max, float eps, bool norm_before_gate, "
    "bool return_final"
)
_OUT_WEIGHT = Call._fields.index("out_weight")

library.define(f"mixer({_CALL}) -> Tensor[]")
library.define(f"mixer_backward(Tensor d_out, Tensor? d_final, Tensor? scanned, bool trains, {_CALL}) -> Tensor[]")
library.impl("mixer", forward, "CompositeExplicitAutograd")
library.impl("mixer_backward", backward, "CompositeExplicitAutograd")
mixer_backward_op = ops.mixer_backward.default


def _empty_output(call: Call) -> torch.Tensor:
    rows, weight = call.zxbcdt.shape[:2], call.out_weight
    if weight is None:
        return call.zxbcdt.new_empty((*rows, call.mlp + call.inner))
    return weight.new_empty((*rows, weight.shape[0]))


def _differentiated(call: Call, trains_weight: bool) -> list[torch.Tensor | None]:
    """The Call's first fields, with None for those that get no gradient."""
    tensors: Any = call if trains_weight else call._replace(out_weight=None)
    return list(tensors[:DIFFERENTIABLE])


@torch.library.register_fake(add_op_namespace_prefix("mixer"), lib=library)
def _fake_forward(*arguments: Any) -> list[torch.Tensor]:
    call = Call(*arguments)
    batch, length, _ = call.zxbcdt.shape
    results = [_empty_output(call)]
    if call.return_final:
        results.append(call.A.new_empty((batch, call.A.shape[0], call.headdim, call.dstate), dtype=torch.float32))
    if call.keeps_scanned:
        results.append(call.zxbcdt.new_empty((batch, length, call.inner)))
    return results


@torch.library.register_fake(add_op_namespace_prefix("mixer_backward"), lib=library)
def _fake_backward(d_out: Any, d_final: Any, scanned: Any, trains_weight: bool, *arguments: Any) -> list[torch.Tensor]:
    tensors = _differentiated(Call(*arguments), trains_weight)
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.save_for_backward(output[-1] if Call(*inputs).keeps_scanned else None, *inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    scanned, *tensors = ctx.saved_tensors
    call, trains_weight = Call(*tensors, *ctx.options), ctx.needs_input_grad[_OUT_WEIGHT]
    d_out = _empty_output(call).zero_() if gradients[0] is None else gradients[0]
    given = (d_out, gradients[1] if call.return_final else None, scanned)
    through_operator = torch.is_grad_enabled() or is_observed((*given, *tensors))
    results = iter((mixer_backward_op if through_operator else backward)(*given, trains_weight, *call))
    wanted = [None if tensor is None else next(results) for tensor in _differentiated(call, trains_weight)]
    return (*wanted, *[None] * (len(call) - DIFFERENTIABLE))


mixer = differentiable("mixer", "mamba_split_conv1d_scan_combined", TENSORS, forward, _save, _differentiate)
