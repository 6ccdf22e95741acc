"""Which of the routes that admit a product takes it. They agree bit for bit, so only time is at stake."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.device import Device
from ..runtime.dispatch import Selector
from ..runtime.route import Route
from . import portable, sm80, sm90
from .routes import ROUTES, SLOT
from .tuned import TUNED

FAMILIES = {"portable": portable, "sm80": sm80, "sm90": sm90}


def choose(device: Device, candidates: Sequence[Route], request: Mapping[str, Any]) -> Route:
    """The measured choice if there is one, else the cheapest by its family's `cost`."""
    if SLOT not in candidates[0].slots:
        return candidates[0]
    key = request["dtype"], request["op"], request["precision"], request["k"], request["n"]
    by_name = {route.name: route for route in candidates}
    for max_m, name in TUNED.get(device.table_target, {}).get(key, ()):
        if request["batches"] == 1 and request["m"] <= max_m and name in by_name:
            return by_name[name]
    return min(candidates, key=lambda route: FAMILIES[route.family].cost(route, device, request))


select = Selector(ROUTES, choose)
