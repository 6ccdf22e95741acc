"""Declares the convolution and its backward pass."""

from __future__ import annotations

from typing import Any

from ..runtime.gradients import Formula, NoBackward
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from ..runtime.torch_compat import Tensors
from . import cpu, passes
from .call import Call, new_result


class _Gradient(Formula):
    """Computes only the gradients that are needed, in the result's layout."""

    def save(self, ctx: Any, call: Call, results: Any) -> None:
        ctx.save_for_backward(call.input, call.weight)
        ctx.options = call[3:]

    def differentiate(self, ctx: Any, gradients: Tensors) -> Tensors:
        needed, (input, weight) = list(ctx.needs_input_grad[:3]), ctx.saved_tensors
        found = iter(backward(Call(input, weight, None, *ctx.options), gradients[0], needed))
        return [next(found) if is_needed else None for is_needed in needed]


_SLOTS = "conv2d", "conv2d_backward"
backward = Operation(
    "conv2d_backward",
    Signature(Call, given={"dy": "Tensor", "needed": "bool[]"}, omits=("bias",)),
    "Tensor[]",
    fake=lambda call, dy, needed: [each for each in passes.new_gradients(call, needed) if each is not None],
    gpu=passes.backward,
    cpu=cpu.backward,
    gradient=NoBackward("conv2d has no second derivative; torch's has one inside override_torch(conv2d=True)"),
    slots=_SLOTS,
    replays=True,
)
conv2d = Operation(
    "conv2d",
    Signature(Call),
    "Tensor",
    fake=lambda call: new_result(call, call.out_shape()),
    gpu=passes.forward,
    cpu=cpu.forward,
    gradient=_Gradient(),
    slots=_SLOTS,
    replays=True,
)
