"""Attention's mma.sync kernels, for NVIDIA GPUs other than Hopper: a thread block for each tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..common.operands import Operand
from ..runtime.device import Device
from ..runtime.launcher import launch
from ..runtime.route import Route
from .native import backward_tiles, launch_combine, order
from .problem import Pages, Sequences, Tiling
from .routes import PAIRS

__all__ = ["launch_backward", "launch_combine", "launch_forward"]

TILES_PER_SM = 2  # that its registers hold


def _launch_tiles(route: Route, device: Device, **values: Any) -> None:
    """A section is one track, since L2 may be small."""
    values.update(order(values, 1, TILES_PER_SM * device.sm_count))
    launch(route, device, (values["items"], 1, 1), route.bind(**values))


def launch_forward(
    route: Route, device: Device, tiling: Tiling, inputs: Sequence[Operand], pages: Pages, **values: Any
) -> None:
    values.update(zip("qkv", inputs))
    _launch_tiles(route, device, pages=pages, tracks=tiling.tracks, slots=tiling.slots, **values)


def launch_backward(
    route: Route, device: Device, sequences: Sequences, pairs: Sequence[Operand], is_zeroed: bool, **values: Any
) -> None:
    with backward_tiles(route, device, sequences, pairs[0], is_zeroed, values) as given:
        _launch_tiles(route, device, **given, **dict(zip(PAIRS.split(), pairs)))
