"""Sequence ranges: the table that spans_kernels.py makes of `cu_seqlens` or `seq_idx`."""

from __future__ import annotations

import torch

from ..runtime.device import Device
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.tape import empty
from ..runtime.tensors import words
from . import routes

_select = Selector(routes.ROUTES)


def list_spans(device: Device, slot: str, marks: torch.Tensor, max_spans: int, **counts: int) -> torch.Tensor:
    """`counts` are the integers that the slot's kernel takes."""
    route, marks = _select(device, slot), marks.contiguous()
    spans = empty((max_spans + 1, 4), torch.int32, marks.device)
    launch(route, device, (1, 1, 1), route.bind(marks=marks, spans=spans, words=words(marks), **counts))
    return spans
