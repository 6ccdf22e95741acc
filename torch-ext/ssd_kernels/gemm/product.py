"""From checked tensors to a launch: choose the route, lay out the operands, cover the output with tiles."""

from __future__ import annotations

import torch

from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import address, launch
from ..runtime.tensors import DTYPE_NAMES, ceil_div
from .operands import admit, admitted_stride, may_share_memory, overlaps_itself, padded_copy, padded_like
from .routes import COMMON_OP, ROUTES, SLOT

# HIP allows under 2^32 threads along an axis of the grid, and CUDA 65,535 blocks along the second.
GRID_WIDTH = 1 << 16

_TF32_TARGETS = sorted({name for route in ROUTES if route.admits["precision"] == "tf32" for name in route.targets})
_select = Selector(ROUTES)


def extents(a: torch.Tensor, b: torch.Tensor, op: str) -> tuple[int, int, int]:
    """(m, n, k), with k as `a` has it."""
    rows, columns = a.shape
    n = b.shape[0 if op == "nt" else 1]
    return (columns, n, rows) if op == "tn" else (rows, n, columns)


def grid_of(tiles: int) -> tuple[int, int, int]:
    """A grid that both vendors accept. Its few spare programs return at once."""
    height = ceil_div(tiles, GRID_WIDTH)
    return ceil_div(tiles, height), height, 1


def product(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    op: str,
    alpha: float,
    beta: float,
    precision: str,
) -> torch.Tensor:
    m, n, k = extents(a, b, op)
    place = a.device
    device = device_of(place)
    if precision == "tf32" and device.table_target not in _TF32_TARGETS:
        name = device.target.name if device.target else device.table_target
        raise ValueError(f"precision is 'tf32', but {name} has no TF32 instructions; use precision='exact'")
    route = _select(device, SLOT, dtype=DTYPE_NAMES[a.dtype], op=op, precision=precision)

    if out is None:
        out, aliased = torch.empty((m, n), dtype=a.dtype, device=place), False
    elif overlaps_itself(out):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory; pass a tensor of its own")
    else:
        aliased = may_share_memory(out, a, b, bias)
    if m == 0 or n == 0:
        return out

    if "op" not in route.admits and op != COMMON_OP:
        a, b = a.t(), (b.t() if op == "nt" else b)
    # A padded term is -0·+0 = -0, the one addend that changes no sum.
    a, a_stride = admit(a, -0.0)
    b, b_stride = admit(b, 0.0)
    if bias is not None and n > 1 and bias.stride(0) != 1:
        bias = torch.empty((n,), dtype=bias.dtype, device=place).copy_(bias)
    result, stride = out, None if aliased else admitted_stride(out)
    if stride is None:
        result = padded_copy(out, 0.0) if beta else padded_like(out)
        stride = result.shape[1]

    grid = grid_of(ceil_div(m, route.tile["m"]) * ceil_div(n, route.tile["n"]))
    pointers = a.data_ptr() if k else 0, b.data_ptr() if k else 0, address(bias), result.data_ptr()
    launch(route, device, grid, *pointers, a_stride, b_stride, stride, m, n, k, bias is not None, alpha, beta)
    if result is not out:
        out.copy_(result[:, :n])
    return out
