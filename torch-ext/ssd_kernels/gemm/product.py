"""From checked tensors to a launch: choose the route, lay out the operands, cover the output with tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.device import Device, device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import address, launch
from ..runtime.overrides import replaceable
from ..runtime.route import Route
from ..runtime.tensors import DTYPE_NAMES, ceil_div
from . import hopper, routes
from .operands import ABSENT, Layout, admit, admitted, may_share_memory, overlaps_itself, padded_copy, padded_empty
from .routes import ROUTES, SHAPES, SLOT, TRANSPOSE
from .selection import choose, row_tiles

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


class Call(NamedTuple):
    """A product's launch, but for its addresses."""

    route: Route
    device: Device
    grid: tuple[int, int, int]
    maps: tuple[hopper.Encoder, hopper.Encoder, hopper.Encoder] | None
    scalars: tuple[float, ...]

    def __call__(self, a: int, b: int, bias: int, residual: int, out: int, ends: int) -> None:
        route, device, grid, maps, scalars = self
        encoded = (maps[0](a), maps[1](b), maps[2](out)) if maps else ()
        launch(route, device, grid, *encoded, a, b, bias, residual, out, ends, *scalars)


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
    return carry_out(a, b, bias, residual, row_counts, out, options)[0]


def carry_out(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    row_counts: torch.Tensor | None,
    out: torch.Tensor | None,
    options: Options,
) -> tuple[torch.Tensor, Call | None]:
    """The stock `product`, and its launch if nothing had to be copied."""
    op, precision, alpha, beta, _, clamp, _, out_dtype = options
    m, n, k = extents(a, b, op)
    grouped, batches = row_counts is not None, b.shape[0] if b.ndim == 3 else 1
    place, dtype = a.device, a.dtype
    device = device_of(place)
    if precision == "tf32" and device.table_target not in _TF32_TARGETS:
        name = device.target.name if device.target else device.table_target
        raise ValueError(f"precision is 'tf32', but {name} has no TF32 instructions; use precision='exact'")
    rows, kind = ceil_div(m, batches) if grouped else m, DTYPE_NAMES[dtype]
    route = _select(device, SLOT, dtype=kind, op=op, precision=precision, m=rows, n=n, k=k, batches=batches)
    plan = hopper.plan(route, device, m, n, batches, grouped) if route.name in SHAPES else None

    if out is None:
        out, aliased = torch.empty((batches, m, n) if a.ndim == 3 else (m, n), dtype=out_dtype, device=place), False
    elif overlaps_itself(out):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory; pass a tensor of its own")
    else:
        aliased = may_share_memory(out, a, b, bias, residual)
    if not (m and n and batches):
        return out, None

    # A route for every op takes its operands as "nt" has them on Hopper, and as "tn" has them elsewhere.
    wanted = route.admits.get("op", "nt" if plan else "tn")
    # A padded term is -0·+0 = -0, the one addend that changes no sum.
    left, a_layout = admit(a, -0.0) if op[0] == wanted[0] else _transposed(device, a, -0.0)
    right, b_layout = admit(b, 0.0) if op[1] == wanted[1] else _transposed(device, b, 0.0)
    result, layout = out, None if aliased else admitted(out)
    if layout is None:
        result, layout = padded_copy(out, 0.0) if beta else padded_empty(out.shape, out)
    offsets, bias_step = bias, 0
    if bias is not None:
        offsets = torch.empty(bias.shape, dtype=dtype, device=place).copy_(bias) if bias.stride(-1) != 1 else bias
        bias_step = offsets.stride(0) if bias.ndim == 2 else 0
    residual, residual_layout = (None, ABSENT) if residual is None else admit(residual, 0.0)
    ends = None if row_counts is None else row_counts.long().clamp(0, m).cumsum(0)

    flags = _flags(options, dtype, bias is not None, residual is not None, grouped)
    if plan:
        flags |= plan.flags
        grid, maps = plan.grid, plan.encoders(a_layout, b_layout, layout if out_dtype is dtype else ABSENT)
    else:
        grid, maps = grid_of(row_tiles(m, route.tile["m"], batches, grouped) * ceil_div(n, route.tile["n"])), None
    scalars = (
        *(a_layout.stride, b_layout.stride, residual_layout.stride, layout.stride),
        *(a_layout.step, b_layout.step, bias_step, residual_layout.step, layout.step),
        *(m, n, k, batches, flags, alpha, beta, *(clamp or (0.0, 0.0))),
    )
    run = Call(route, device, grid, maps, scalars)
    factors = (left.data_ptr(), right.data_ptr()) if k else (0, 0)
    run(*factors, address(offsets), address(residual), result.data_ptr(), address(ends))
    if result is not out:
        out.copy_(result[..., :n])
    return out, run if k and left is a and right is b and offsets is bias and result is out else None


def _flags(options: Options, dtype: torch.dtype, has_bias: bool, has_residual: bool, grouped: bool) -> int:
    return (
        ACTIVATIONS[options.activation]
        | routes.HAS_BIAS * has_bias
        | routes.CLAMP * (options.clamp is not None)
        | RESIDUAL_OPS[options.residual_op] * has_residual
        | routes.WIDE * (options.out_dtype is not dtype)
        | routes.GROUPED * grouped
    )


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
