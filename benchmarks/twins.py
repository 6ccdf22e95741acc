"""Runs calls on Hopper with the kernels that other NVIDIA GPUs select."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Iterable, Iterator
from typing import Any

from ssd_qualify.checks.cases import admits

TARGET = "sm_80"
HELP = f"on Hopper, force the routes that {TARGET} selects; the times only stand in for other GPUs'"
SCAN, ATTENTION = ("scan", "scan_backward", "stream"), ("attention", "attention_backward")


def names(routes: list[dict[str, Any]], operations: tuple[str, ...], **request: Any) -> list[str]:
    """Of the routes that TARGET selects for this request, those that Hopper would not."""
    chosen: dict[str, dict[str, Any]] = {}
    for route in routes:
        if TARGET in route["targets"] and admits(route, request):
            for slot in route["slots"]:
                chosen.setdefault(slot, route)
    twins = (route for slot, route in chosen.items() if slot.partition(".")[0] in operations and route["twin_on"])
    return list(dict.fromkeys(route["name"] for route in twins))


def product(k: Any, gpu: Any, /, **request: Any) -> str:
    """The route that TARGET selects for one GEMM, if it had as many SMs as `gpu`."""
    device = dataclasses.replace(k.runtime.device.device_of(gpu), table_target=TARGET)
    select = importlib.import_module(f"{k.__name__}.gemm.selection").select
    return str(select(device, "gemm.product", batches=1, **request).name)


@contextlib.contextmanager
def forcing(k: Any, routes: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in routes:
            stack.enter_context(k.force_route(name))
        yield


def forced(k: Any, dtype: str, dstate: int) -> contextlib.AbstractContextManager[None]:
    """For the scan and the exact step."""
    return forcing(k, names(k.routes(), SCAN, dtype=dtype, dstate=dstate))
