"""Which of the routes that admit a product takes it. They agree bit for bit, so only time is at stake."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.device import Device
from ..runtime.route import Route
from ..runtime.tensors import ceil_div
from .routes import SHAPES, SLOT
from .tuned import TUNED


def choose(device: Device, candidates: Sequence[Route], request: Mapping[str, Any]) -> Route:
    """The measured choice if there is one, else the cheapest by `cycles`."""
    if SLOT not in candidates[0].slots:
        return candidates[0]
    key = request["dtype"], request["op"], request["precision"], request["k"], request["n"]
    by_name = {route.name: route for route in candidates}
    for max_m, name in TUNED.get(device.table_target, {}).get(key, ()):
        if request["batches"] == 1 and request["m"] <= max_m and name in by_name:
            return by_name[name]
    if candidates[0].name not in SHAPES:
        return candidates[0]
    return min(
        candidates, key=lambda route: cycles(route, device.processors, request) if route.name in SHAPES else 1e30
    )


def cycles(route: Route, processors: int, request: Mapping[str, Any]) -> float:
    shape = SHAPES[route.name]
    down, across = shape.cluster
    tiles = request["batches"] * ceil_div(request["m"], down * shape.m) * ceil_div(request["n"], across * shape.n)
    waves = ceil_div(tiles * down * across, processors)
    return waves * max(max(shape.m, 64) * shape.n / 32, 2.5 * (shape.m + shape.n))
