"""The scaled product on Hopper: a persistent grid of clusters, which TMA feeds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..gemm.operands import Layout
from ..gemm.routes import STREAMED, WIDE
from ..gemm.step import Product
from ..runtime.cuda import NO_MAP, encode_tensor_map
from ..runtime.device import Device
from ..runtime.route import Route
from ..runtime.tensors import ceil_div
from .routes import BLOCK, SHAPES

_BAND = 16  # the tiles down M that the scheduler takes together


def cost(route: Route, device: Device, request: Mapping[str, Any]) -> float:
    """Roughly the cycles that the busiest SM spends. The constants were fitted on an H200."""
    shape, m = SHAPES[route.name], request["m"]
    clusters = ceil_div(m, shape.cluster * shape.m) * request["groups"] * ceil_div(request["n"], shape.n)
    waves = ceil_div(clusters, max(1, device.sm_count // shape.cluster))
    # A k-block counts a cycle for each 128 bytes that TMA writes to shared memory or wgmma reads from it.
    rows, warpgroups = min(m, shape.m), shape.m // 64
    block = rows + shape.n + warpgroups * (64 * shape.parts + shape.n) + 240 / shape.k_blocks / warpgroups
    contention = 0.3 * (rows + shape.n / shape.cluster) * clusters * shape.cluster / device.sm_count
    return ceil_div(request["k"], BLOCK) * (waves * block + contention) + waves * (200 + 0.1 * shape.m * shape.n)


def arguments(route: Route, device: Device, product: Product) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """The grid, and the route's keywords other than the scales and the mode."""
    shape = SHAPES[route.name]
    tiles = product.tiles(shape.cluster * shape.m, shape.n)
    clusters = min(tiles, max(1, device.sm_count // shape.cluster))
    # Rows of b that no later tile needs should replace each other in L2, not data that must first be written back.
    if tiles <= clusters or product.m <= _BAND * shape.m:
        product = product._replace(flags=product.flags | STREAMED)
    stores_by_tma = shape.out_buffers and not product.flags & WIDE
    return (clusters * shape.cluster, 1, 1), {
        "product": product,
        "a_map": _tensor_map(device, product.a, 1, min(shape.m, product.m)),
        "b_map": _tensor_map(device, product.b, 1, shape.n // shape.cluster),
        "out_map": _tensor_map(device, product.out, 2, 16) if stores_by_tma else NO_MAP,
    }


def _tensor_map(device: Device, matrix: Layout, itemsize: int, box_rows: int) -> bytes:
    """A box is 128 bytes wide."""
    extents, strides = (matrix.columns, matrix.rows, matrix.batches), (matrix.stride * itemsize, matrix.step * itemsize)
    return encode_tensor_map(device.index, matrix.place, extents, strides, (128 // itemsize, box_rows, 1), itemsize)
