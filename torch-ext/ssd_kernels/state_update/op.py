"""The state update as a torch.library operator, for torch.compile. Callers validate first."""

from __future__ import annotations

from typing import Any

import torch

from .._ops import add_op_namespace_prefix, library, ops
from .update import result_shape, update

library.define(
    "state_update(Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
    "Tensor? dt_bias, Tensor? slots, bool softplus) -> Tensor"
)
library.impl("state_update", lambda *inputs: update(*inputs)[0], "CompositeExplicitAutograd")
state_update_op = ops.state_update.default


@torch.library.register_fake(add_op_namespace_prefix("state_update"), lib=library)
def _fake(state: torch.Tensor, x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(result_shape(state, x))


class WithoutGradient(torch.autograd.Function):
    """Models decode with gradients enabled, so the call works. Only a backward pass through it is refused."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        return update(*inputs)[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        raise NotImplementedError(
            "selective_state_update has no gradient on a GPU; "
            "use mamba_chunk_scan_combined with initial_states, or detach the result"
        )
