"""Runs the scan and the exact step on Hopper with the kernels that other NVIDIA GPUs select."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ssd_qualify.checks.cases import admits

TARGET = "sm_80"
HELP = f"on Hopper, force the routes that {TARGET} selects; the times only stand in for other GPUs'"
_OPERATIONS = ("scan", "scan_backward", "stream")


def names(routes: list[dict[str, Any]], dtype: str, dstate: int) -> list[str]:
    """Of the routes that TARGET selects for these sizes, those that Hopper would not."""
    chosen: dict[str, dict[str, Any]] = {}
    for route in routes:
        if TARGET in route["targets"] and admits(route, {"dtype": dtype, "dstate": dstate}):
            for slot in route["slots"]:
                chosen.setdefault(slot, route)
    twins = (route for slot, route in chosen.items() if slot.partition(".")[0] in _OPERATIONS and route["twin_on"])
    return list(dict.fromkeys(route["name"] for route in twins))


@contextlib.contextmanager
def forced(k: Any, dtype: str, dstate: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in names(k.routes(), dtype, dstate):
            stack.enter_context(k.force_route(name))
        yield
