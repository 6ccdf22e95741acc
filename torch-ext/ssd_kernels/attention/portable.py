"""Attention's Triton kernels: a program for each tile, and each part of the channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..common.operands import Operand
from ..runtime.device import Device
from ..runtime.launcher import launch
from ..runtime.route import Route
from ..runtime.tensors import ceil_div, dtype_code
from .problem import Pages, Sequences, Tiling
from .routes import PAIRS


def _parts(route: Route, sequences: Sequences) -> int:
    return ceil_div(sequences.width, route.tile["channels"])


def launch_forward(
    route: Route, device: Device, tiling: Tiling, inputs: Sequence[Operand], pages: Pages, **values: Any
) -> None:
    programs = tiling.pieces * tiling.tracks * tiling.slots * _parts(route, values["sequences"])
    values.update(zip("qkv", inputs), pages=pages, tracks=tiling.tracks, slots=tiling.slots)
    launch(route, device, (programs, 1, 1), route.bind(**values))


def launch_combine(route: Route, forward: Route, device: Device, sequences: Sequences, **values: Any) -> None:
    programs = sequences.batch * sequences.queries * sequences.heads * _parts(forward, sequences)
    values.update(channels=forward.tile["channels"], code=dtype_code(values["out"].tensor))
    launch(route, device, (programs, 1, 1), route.bind(sequences=sequences, **values))


def launch_backward(
    route: Route, device: Device, sequences: Sequences, pairs: Sequence[Operand], is_zeroed: bool, **values: Any
) -> None:
    batch, tokens, heads, _ = pairs[0].shape
    tracks, slots = batch * heads, sequences.slots(tokens, route.tile["rows"])
    programs = tracks * slots * _parts(route, sequences) * (1 if values["dv"] is None else 2)
    values.update(zip(PAIRS.split(), pairs))
    launch(route, device, (programs, 1, 1), route.bind(sequences=sequences, tracks=tracks, slots=slots, **values))
