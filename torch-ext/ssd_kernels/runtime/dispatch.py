"""Chooses the route for a request. Nothing is timed: the first row that admits it wins."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from .device import Device
from .route import Route, TritonSource

# By slot. Process-wide, because autograd runs a backward pass in threads of its own.
_forced: dict[str, Route] = {}


class Selector:
    """Selects among one operation's routes."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes
        self._first = functools.lru_cache(maxsize=4096)(self._search)

    def __call__(self, device: Device, slot: str, **request: Any) -> Route:
        route = _forced.get(slot)
        if route is None:
            return self._first(device, slot, **request)
        reason = unavailable(route, device, forced=True) or route.declines(request)
        if reason:
            raise ValueError(f"the forced route {route.name} cannot serve this call: {reason}")
        return route

    def _search(self, device: Device, slot: str, **request: Any) -> Route:
        for route in self._routes:
            if slot in route.slots and not unavailable(route, device, forced=False) and not route.declines(request):
                return route
        asked = ", ".join(f"{key}={value}" for key, value in request.items())
        raise ValueError(f"{device.table_target} has no route for {slot} with {asked}")


def unavailable(route: Route, device: Device, forced: bool) -> str | None:
    if device.origin != "prebuilt" and not isinstance(route.source, TritonSource):
        return "it is CUDA C++, and there is no prebuilt code for this device"
    if device.table_target in route.targets:
        return None
    if forced and (device.origin != "prebuilt" or device.table_target in route.twin_on):
        return None
    return f"it is not built for {device.table_target}"


@contextlib.contextmanager
def forced(route: Route) -> Iterator[None]:
    before = dict(_forced)
    _forced.update(dict.fromkeys(route.slots, route))
    try:
        yield
    finally:
        _forced.clear()
        _forced.update(before)
