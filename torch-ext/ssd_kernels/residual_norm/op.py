"""Declares the residual norm and its backward pass."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.gradients import Formula, NoBackward
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from ..runtime.torch_compat import Tensors
from . import passes, steps
from .call import BackwardCall, Call


class _FromTotal(Formula):
    """Saves the sum, which the next block needs anyway, in the place of x and the residual."""

    def check(self, call: Call) -> None:
        if not call.returns_total:
            raise ValueError("an input requires a gradient, but this residual norm was traced with gradients off")

    def save(self, ctx: Any, call: Call, results: Any) -> None:
        ctx.save_for_backward(results[1], call.weight, call.bias)
        ctx.dtype, ctx.options = call.x.dtype, (call.eps, call.is_rms_norm)
        ctx.set_materialize_grads(False)

    def differentiate(self, ctx: Any, gradients: Tensors) -> Tensors:
        (dy, d_total), (total, weight, bias) = gradients, ctx.saved_tensors
        if dy is None:
            return () if d_total is None else (d_total.to(ctx.dtype), d_total)
        call = BackwardCall(dy, total, d_total, weight, bias, *ctx.options)
        found = iter(_backward(call))
        dx, d_residual, *others = [None if like is None else next(found) for like in passes.differentiated(call)]
        return dx, dx if d_residual is None else d_residual, *others


def _empty(*tensors: torch.Tensor | None) -> list[torch.Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


_SLOTS = "residual_norm", "residual_norm_backward"
_backward = Operation(
    "residual_norm_backward",
    Signature(BackwardCall),
    "Tensor[]",
    fake=lambda call: _empty(*passes.differentiated(call)),
    gpu=passes.backward,
    cpu=None,
    gradient=NoBackward("rms_norm_fn or layer_norm_fn has no second derivative"),
    slots=_SLOTS,
    replays=True,
)
residual_norm = Operation(
    "residual_norm",
    Signature(Call),
    "Tensor[]",
    fake=lambda call: _empty(call.x, call.residual if call.returns_total else None),
    gpu=passes.forward,
    cpu=steps.on_cpu,
    cpu_is_traced=True,
    gradient=_FromTotal(),
    slots=_SLOTS,
    replays=True,
)
