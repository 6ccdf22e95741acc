"""How a user, or the harness, sees and steers what runs."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from .runtime import dispatch, launcher
from .runtime.device import device_of
from .runtime.route import Route
from .table import ROUTES


def _route(name: str) -> Route:
    if name not in ROUTES:
        raise ValueError(f"there is no route named {name!r}; routes() lists them")
    return ROUTES[name]


def routes() -> list[dict[str, Any]]:
    """The route table, in order of preference."""
    return [route.describe() for route in ROUTES.values()]


def force_route(name: str) -> AbstractContextManager[None]:
    """Inside the `with` block, and in every thread, this route serves its slots or the call raises."""
    return dispatch.forced(_route(name))


def inspect_route(name: str, device: torch.device | str = "cuda") -> dict[str, Any]:
    """Load a route and report what the driver says of it, beside what the launcher packs.

    `parameters` (None if the driver cannot be asked) and `packed` hold (offset, size) pairs.
    """
    route, where = _route(name), device_of(torch.empty(0, device=device).device)
    reason = "it is no GPU" if where.target is None else dispatch.unavailable(route, where, forced=True)
    if reason:
        raise ValueError(f"route {name} cannot be loaded on {device}: {reason}")
    kernel = launcher.load(route, where)
    packed = [(field.offset, field.size) for field in kernel.layout]
    return {**kernel.function.resources(), "packed": packed, "sha256": kernel.sha256}
