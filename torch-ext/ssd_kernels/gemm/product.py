"""From checked tensors to a launch: choose the route, lay out the operands, cover the output with tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.device import Device, device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import address, launch
from ..runtime.overrides import replaceable
from ..runtime.tensors import DTYPE_NAMES, ceil_div
from . import hopper, routes
from .operands import ABSENT, Layout, admit, admitted, may_share_memory, overlaps_itself, padded_copy, padded_empty
from .routes import ROUTES, SHAPES, SLOT, TRANSPOSE
from .selection import choose

# HIP allows under 2^32 threads along an axis of the grid, and CUDA 65,535 blocks along the second.
GRID_WIDTH = 1 << 16

ACTIVATIONS = {None: 0, "relu": routes.RELU, "gelu": routes.GELU, "silu": routes.SILU}
RESIDUAL_OPS = {"add": routes.ADD, "mul": routes.MULTIPLY}

_TF32_TARGETS = {name for route in ROUTES if route.admits.get("precision") == "tf32" for name in route.targets}
_select = Selector(ROUTES, choose)


class Options(NamedTuple):
    """`gemm`'s keywords, checked. An open end of `clamp` is infinite, and half inputs have precision "exact"."""

    op: str
    precision: str
    alpha: float
    beta: float
    activation: str | None
    clamp: Sequence[float] | None
    residual_op: str
    out_dtype: torch.dtype


def extents(a: torch.Tensor, b: torch.Tensor, op: str) -> tuple[int, int, int]:
    """(m, n, k), with k as `a` has it."""
    shape, n = a.shape, b.shape[-2 if op == "nt" else -1]
    return (shape[-1], n, shape[-2]) if op == "tn" else (shape[-2], n, shape[-1])


def grid_of(tiles: int) -> tuple[int, int, int]:
    """A grid that both vendors accept. Its few spare programs return at once."""
    height = ceil_div(tiles, GRID_WIDTH)
    return ceil_div(tiles, height), height, 1


def empty_result(a: torch.Tensor, b: torch.Tensor, *others: Any) -> torch.Tensor:
    """Takes `product`'s arguments."""
    options = others[-1]
    return a.new_empty((*a.shape[:-2], *extents(a, b, options.op)[:2]), dtype=options.out_dtype)


@replaceable(SLOT, empty_result)
def product(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    row_counts: torch.Tensor | None,
    out: torch.Tensor | None,
    options: Options,
) -> torch.Tensor:
    """One product of matrices, a batch if a and b are 3-D, or groups of a's rows if there are `row_counts`."""
    op, precision, alpha, beta, activation, clamp, residual_op, out_dtype = options
    m, n, k = extents(a, b, op)
    grouped, batches = row_counts is not None, b.shape[0] if b.ndim == 3 else 1
    place, dtype = a.device, a.dtype
    device = device_of(place)
    if precision == "tf32" and device.table_target not in _TF32_TARGETS:
        name = device.target.name if device.target else device.table_target
        raise ValueError(f"precision is 'tf32', but {name} has no TF32 instructions; use precision='exact'")
    rows = ceil_div(m, batches) if grouped else m
    route = _select(
        device, SLOT, dtype=DTYPE_NAMES[dtype], op=op, precision=precision, m=rows, n=n, k=k, batches=batches
    )

    if out is None:
        out, aliased = torch.empty((batches, m, n) if a.ndim == 3 else (m, n), dtype=out_dtype, device=place), False
    elif overlaps_itself(out):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory; pass a tensor of its own")
    else:
        aliased = may_share_memory(out, a, b, bias, residual)
    if not (m and n and batches):
        return out

    # A padded term is -0·+0 = -0, the one addend that changes no sum.
    on_hopper = route.name in SHAPES
    if "op" in route.admits:
        (a, a_layout), (b, b_layout) = admit(a, -0.0), admit(b, 0.0)
    else:  # a route for every op takes its operands as "nt" has them on Hopper, and as "tn" has them elsewhere
        a, a_layout = _transposed(device, a, -0.0) if (op == "tn") == on_hopper else admit(a, -0.0)
        b, b_layout = _transposed(device, b, 0.0) if (op == "nt") != on_hopper else admit(b, 0.0)
    result, layout = out, None if aliased else admitted(out)
    if layout is None:
        result, layout = padded_copy(out, 0.0) if beta else padded_empty(out.shape, out)

    flags, bias_step, residual_layout, ends = ACTIVATIONS[activation], 0, ABSENT, None
    if bias is not None:
        if n > 1 and bias.stride(-1) != 1:
            bias = torch.empty(bias.shape, dtype=dtype, device=place).copy_(bias)
        flags, bias_step = flags | routes.HAS_BIAS, bias.stride(0) if bias.ndim == 2 else 0
    if residual is not None:
        flags, (residual, residual_layout) = flags | RESIDUAL_OPS[residual_op], admit(residual, 0.0)
    if row_counts is not None:
        flags, ends = flags | routes.GROUPED, row_counts.long().clamp(0, m).cumsum(0)
    if clamp:
        flags |= routes.CLAMP
    if out_dtype is not dtype:
        flags |= routes.WIDE

    a_start, b_start, start = a.data_ptr() if k else 0, b.data_ptr() if k else 0, result.data_ptr()
    maps: tuple[bytes, ...] = ()
    if on_hopper:
        grid, itemsize, a_box, b_box, out_box = hopper.plan(route, device, m, n, batches, grouped)
        maps = (
            hopper.tensor_map(device.index, a_start, a_layout, itemsize, a_box),
            hopper.tensor_map(device.index, b_start, b_layout, itemsize, b_box),
            hopper.tensor_map(device.index, start, layout, itemsize, out_box if out_dtype is dtype else 0),
        )
    else:
        grid = grid_of(hopper.row_tiles(m, route.tile["m"], batches, grouped) * ceil_div(n, route.tile["n"]))
    low, high = clamp or (0.0, 0.0)
    launch(
        route, device, grid, *maps,
        a_start, b_start, address(bias), address(residual), start, address(ends),
        a_layout.stride, b_layout.stride, residual_layout.stride, layout.stride,
        a_layout.step, b_layout.step, bias_step, residual_layout.step, layout.step,
        m, n, k, batches, flags, alpha, beta, low, high,
    )  # fmt: skip
    if result is not out:
        out.copy_(result[..., :n])
    return out


def _transposed(device: Device, matrix: torch.Tensor, fill: float) -> tuple[torch.Tensor, Layout]:
    """`admit(matrix.mT, fill)`, but at the speed of memory where the rows are contiguous."""
    layout = admitted(matrix)
    if layout is None or layout is ABSENT:
        return admit(matrix.mT, fill)
    batches, terms, lines, stride, step = layout
    route = _select(device, TRANSPOSE, dtype="fp32")
    copy, copy_layout = padded_empty((batches, lines, terms), matrix)
    grid = grid_of(batches * ceil_div(terms, route.tile["side"]) * ceil_div(lines, route.tile["side"]))
    launch(route, device, grid, matrix.data_ptr(), copy.data_ptr(), stride, step, terms, lines, batches, fill)
    return copy, copy_layout
