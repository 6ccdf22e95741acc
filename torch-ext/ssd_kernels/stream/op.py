"""Declares the cache's scan."""

from __future__ import annotations

from ..runtime.gradients import Refused
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from ..scan.op import scan
from . import cpu
from .advance import advance
from .call import Call, PagedCall

NO_GRADIENT = "an input requires a gradient, but a StreamCache has none; call it under torch.no_grad()"

stream_scan = Operation(
    "stream_scan",
    Signature(Call, writes=Call._fields[:5], omits=("seq_lens", "out", "padding")),
    "Tensor",
    fake=lambda call: call.x.new_empty(call.x.shape),
    gpu=advance,
    cpu=cpu.advance,
    gradient=Refused(NO_GRADIENT),
    slots=("stream",),
    built_on=scan,
    replays=True,
)
paged_stream_scan = Operation(
    "paged_stream_scan",
    Signature(PagedCall, writes=("out", "pages")),
    "()",
    fake=lambda call: call.out,
    gpu=lambda call: advance(call.laid_out()),
    cpu=lambda call: cpu.advance(call.laid_out()),
    gradient=Refused(NO_GRADIENT),
    slots=("stream",),
    built_on=scan,
    replays=True,
)
