"""Declares the row-wise operators."""

from __future__ import annotations

from typing import Any

from ..runtime.gradients import BackwardPass
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from . import cpu, passes
from .call import Activation, Combination, Reduction


def _declare(name: str, call: Any, public: str, fake: Any) -> Operation:
    """`name` is that of the functions in passes.py and cpu.py."""
    gpu_backward, cpu_backward = (getattr(module, f"{name}_backward") for module in (passes, cpu))
    return Operation(
        f"rowwise_{name}",
        Signature(call),
        "Tensor",
        fake=fake,
        gpu=getattr(passes, name),
        cpu=getattr(cpu, name),
        gradient=BackwardPass(public, {"dy": "Tensor"}, gpu=gpu_backward, cpu=cpu_backward),
        slots=("rowwise", "rowwise_backward"),
    )


activate = _declare("activate", Activation, "gated_activation", lambda call: call.gate.new_empty(call.gate.shape))
reduce = _declare(
    "reduce", Reduction, "a row's sum or softmax", lambda call: call.x.new_empty(call.result_shape(), dtype=call.dtype)
)
combine = _declare("combine", Combination, "combine_experts", lambda call: call.outputs.new_empty(call.result_shape()))
