"""What a launch of csrc/gemm_hopper.cu needs beyond the common arguments: a resident grid, and tensor maps."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..runtime.cuda import encode_tensor_map
from ..runtime.device import Device
from ..runtime.route import Route
from ..runtime.tensors import ceil_div
from .operands import Layout
from .routes import SHAPES

# The copy engine counts rows and columns in 32 bits, and a cluster looks a few tiles ahead.
MAX_EXTENT = 2**31 - 1024

_NO_MAP = bytes(128)


class Plan(NamedTuple):
    """A box is as wide as 128 bytes of elements, and has the rows given here. `out_box` is 0 if it has no map."""

    grid: tuple[int, int, int]
    itemsize: int
    a_box: int
    b_box: int
    out_box: int


def row_tiles(m: int, height: int, batches: int, grouped: bool) -> int:
    """Each group after the first may start a tile early."""
    return ceil_div(m, height) + batches - 1 if grouped else ceil_div(m, height) * batches


@functools.lru_cache(maxsize=4096)
def plan(route: Route, device: Device, m: int, n: int, batches: int, grouped: bool) -> Plan:
    if max(m, n) > MAX_EXTENT:
        raise ValueError(f"M is {m} and N is {n}, but on this GPU each must be at most {MAX_EXTENT}; split the call")
    shape, op = SHAPES[route.name], route.admits.get("op", "nt")
    down, across = shape.cluster
    tiles = row_tiles(m, down * shape.m, batches, grouped) * ceil_div(n, across * shape.n)
    clusters = min(tiles, device.processors * shape.resident // (down * across))
    return Plan(
        grid=(clusters * down * across, 1, 1),
        itemsize=4 if route.admits["dtype"] == "fp32" else 2,
        a_box=(64 if op == "tn" else shape.m) // across,
        b_box=(shape.n if op == "nt" else 64) // down,
        out_box=16 if shape.out_buffers else 0,
    )


@functools.lru_cache(maxsize=4096)
def tensor_map(index: int, address: int, layout: Layout, itemsize: int, box_rows: int) -> bytes:
    """A matrix on device `index`, for the copy engine. Kernels never use the map of an empty one."""
    batches, rows, columns, stride, step = layout
    if not rows or not box_rows:
        return _NO_MAP
    extents, strides = (columns, rows, batches), (stride * itemsize, step * itemsize)
    return encode_tensor_map(index, address, extents, strides, (128 // itemsize, box_rows, 1), itemsize, 256)
