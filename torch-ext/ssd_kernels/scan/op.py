"""Declares the scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..runtime.gradients import BackwardPass
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from . import cpu
from .backward import backward
from .call import Call
from .forward import forward


def _results(call: Call) -> list[torch.Tensor]:
    x = call.x
    results = [x.new_empty(x.shape)]
    if call.return_final:
        results.append(x.new_empty((x.shape[0], *call.state_shape()), dtype=torch.float32))
    if call.varlen_dtype is not None and call.cu_seqlens is not None:
        results.append(x.new_empty((call.cu_seqlens.shape[0] - 1, *call.state_shape()), dtype=call.varlen_dtype))
    return results


class _Gradient(BackwardPass):
    def upstream(self, call: Call, gradients: Sequence[Any], kept: None, needed: Sequence[bool]) -> Sequence[Any]:
        """`d_last` is the gradient of the last state of each row, or of each sequence of `cu_seqlens`."""
        d_final = gradients[1] if call.return_final else None
        d_last = None if call.varlen_dtype is None else gradients[-1]
        if d_last is None:
            d_last = d_final
        elif d_final is not None:  # the final state is the last sequence's
            d_last = torch.cat((d_last[:-1].float(), d_last[-1:] + d_final))
        return gradients[0], d_last


gradient = _Gradient(
    "mamba_chunk_scan_combined",
    {"d_out": "Tensor", "d_last": "Tensor?"},
    gpu=backward,
    cpu=cpu.backward,
    omits=("return_final", "varlen_dtype"),
    override="scan.backward",
)
scan = Operation(
    "scan",
    Signature(Call),
    "Tensor[]",
    fake=_results,
    gpu=forward,
    cpu=cpu.forward,
    gradient=gradient,
    override="scan.forward",
    replays=True,
)
