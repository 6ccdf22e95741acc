"""Launches Hopper's sums, and estimates the time of each of their tiles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..runtime.cuda import NO_MAP, encode_tensor_map
from ..runtime.device import Device
from ..runtime.launcher import launch
from ..runtime.route import CudaSource, Route
from ..runtime.tensors import ceil_div, padded
from .operands import Operand
from .routes import FILTERS
from .sums import Filters, Product


def product(route: Route, device: Device, job: Product) -> None:
    (_, _, groups, _, outputs, _), terms = job.geometry, job.geometry.terms
    strides, box = (2 * terms, 2 * outputs * terms), (64, min(outputs, route.tile["n"]), 1)
    weight_map = encode_tensor_map(device.index, job.weight.address, (terms, outputs, groups), strides, box)
    out = Operand(job.out.data_ptr(), groups * padded(outputs), job.out)
    _launch(route, device, job, route.tile["m"], weight_map=weight_map, out_map=_map(device, job, out, outputs, 16))


def filters(route: Route, device: Device, job: Filters) -> None:
    _launch(route, device, job, 64, dy_map=_map(device, job, job.dy, job.geometry.outputs, 64))


def _map(device: Device, job: Product | Filters, images: Operand, channels: int, rows: int) -> bytes:
    """A matrix of pixels by channels for each group, in boxes of `rows` pixels."""
    extents, strides = (padded(channels), job.pixels, job.geometry.groups), (2 * images.pitch, 2 * padded(channels))
    return encode_tensor_map(device.index, images.address, extents, strides, (64, rows, 1))


def _launch(route: Route, device: Device, job: Product | Filters, rows: int, **maps: bytes) -> None:
    geometry, count = job.geometry, job.tiles(route)
    is_pointwise = geometry.y.is_identity and geometry.x.is_identity
    maps["source_map"] = _map(device, job, job.source, geometry.channels, rows) if is_pointwise else NO_MAP
    values = route.bind(count=count, is_pointwise=int(is_pointwise), **maps, **job.arguments(route))
    launch(route, device, (min(count, device.sm_count), 1, 1), values)


def cost(route: Route, device: Device, request: Mapping[str, Any]) -> float:
    """The cycles of the busiest SM. A block of terms waits for the tensor cores or for L2, whichever is slower."""
    m, n = route.tile["m"], route.tile["n"]
    if FILTERS in route.slots:  # the one for which the pieces were cut
        return float((m <= 64) != (request["outputs"] <= 64))
    tiles = ceil_div(request["pixels"], m) * ceil_div(request["outputs"], n) * request["groups"]
    block = max(m * n / 32, 3 * m + 1.5 * n)
    if isinstance(route.source, CudaSource) and route.source.defines["THROUGH_L1"]:
        # Where pixels share 32-byte sectors, as in a stem, L1 saves loading them twice. Elsewhere it only costs stages.
        block *= 0.7 if padded(request["channels"]) % 16 else 1.2
    return float(ceil_div(tiles, device.sm_count) * (ceil_div(request["terms"], 64) * block + m * n / 16))
