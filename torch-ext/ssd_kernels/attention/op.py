"""Declares attention, as one operator that returns its result and one that writes it into `out`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..runtime.gradients import BackwardPass, Refused
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from ..runtime.torch_compat import Tensors
from . import cpu, passes
from .call import Call


def _results(call: Call) -> list[torch.Tensor]:
    """The output, and the base-2 logarithm of each softmax's denominator, which the backward pass needs."""
    if call.out is not None:
        return [call.out]
    batch, queries, heads, _ = call.q.shape
    return [call.q.new_empty(call.q.shape), call.q.new_empty((batch, heads, queries), dtype=torch.float32)]


class _Gradient(BackwardPass):
    def check(self, call: Call) -> None:
        if call.block_table is not None:
            raise ValueError("block_table is given and a tensor requires a gradient; detach it, or use torch.no_grad()")

    def save(self, ctx: Any, call: Call, results: Any) -> None:
        ctx.save_for_backward(*results, *call[: self._tensors])
        ctx.options = call[self._tensors :]
        ctx.mark_non_differentiable(results[1])
        ctx.set_materialize_grads(False)

    def differentiate(self, ctx: Any, gradients: Tensors) -> Tensors:
        result, lse, *tensors = ctx.saved_tensors
        d_out = torch.zeros_like(result) if gradients[0] is None else gradients[0]
        return self.of(Call(*tensors, *ctx.options), d_out, result, lse)


_declare = functools.partial(
    Operation, fake=_results, gpu=passes.forward, cpu=cpu.forward, slots=("attention",), replays=True
)
attention = _declare(
    "attention",
    Signature(Call, omits=("out",)),
    "Tensor[]",
    gradient=_Gradient(
        "attention",
        {"d_out": "Tensor", "result": "Tensor", "lse": "Tensor"},
        gpu=passes.backward,
        cpu=cpu.backward,
        omits=("block_table", "out"),
    ),
)
attention_into = _declare(
    "attention_into",
    Signature(Call, writes=("out",)),
    "()",
    gradient=Refused("out is given and a tensor requires a gradient; leave out unset, or use torch.no_grad()"),
)
