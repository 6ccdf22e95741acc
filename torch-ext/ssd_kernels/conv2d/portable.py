"""Launches the Triton sums."""

from __future__ import annotations

from ..runtime.device import Device
from ..runtime.launcher import launch
from ..runtime.route import Route
from .sums import Filters, Product


def product(route: Route, device: Device, job: Product) -> None:
    launch(route, device, (job.tiles(route), 1, 1), route.bind(weight=job.weight, out=job.out, **job.arguments(route)))


def filters(route: Route, device: Device, job: Filters) -> None:
    taps = job.geometry.y.taps * job.geometry.x.taps
    launch(route, device, (job.tiles(route), 1, 1), route.bind(dy=job.dy, taps=taps, **job.arguments(route)))
