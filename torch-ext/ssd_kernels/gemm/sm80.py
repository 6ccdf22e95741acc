"""The product with mma.sync, for NVIDIA GPUs other than Hopper: a thread block for each tile of the result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..runtime.device import Device
from ..runtime.route import Route
from ..runtime.tensors import ceil_div
from .portable import OP, step

__all__ = ["OP", "cost", "step"]


def cost(route: Route, device: Device, request: Mapping[str, Any]) -> float:
    """The elements that the busiest SM fetches for each term of the sums."""
    m, n = route.tile["m"], route.tile["n"]
    tiles = ceil_div(request["m"], m) * ceil_div(request["n"], n) * request["batches"]
    return ceil_div(tiles, device.sm_count) * (m + n)
