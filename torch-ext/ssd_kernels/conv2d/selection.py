"""Which of the routes that admit a convolution takes it. They agree bit for bit, so only time is at stake."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.device import Device
from ..runtime.dispatch import Selector
from ..runtime.route import Route
from . import portable, sm90
from .routes import ROUTES

FAMILIES = {"portable": portable, "sm90": sm90}


def choose(device: Device, candidates: Sequence[Route], request: Mapping[str, Any]) -> Route:
    """The cheapest of Hopper's tiles, if they take the call. Other routes have no rivals."""
    tiles = [route for route in candidates if route.family == "sm90"]
    return min(tiles, key=lambda route: sm90.cost(route, device, request)) if tiles else candidates[0]


select = Selector(ROUTES, choose)
