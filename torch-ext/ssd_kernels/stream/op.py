"""Declares the cache's scan."""

from __future__ import annotations

from ..runtime.gradients import Refused
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from ..scan.op import scan
from . import cpu
from .advance import advance
from .call import Call

NO_GRADIENT = "an input requires a gradient, but a StreamCache has none; call it under torch.no_grad()"

stream_scan = Operation(
    "stream_scan",
    Signature(Call, writes=("states", "kept_x", "kept_B", "kept_dt", "marks")),
    "Tensor",
    fake=lambda call: call.x.new_empty(call.x.shape),
    gpu=advance,
    cpu=cpu.advance,
    gradient=Refused(NO_GRADIENT),
    slots=("stream",),
    built_on=scan,
    replays=True,
)
