"""How a call's tensors are cut into tiles, and brought into the layout that the kernels read."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, Optional

import torch

from ..runtime.tensors import ceil_div
from .routes import TILES, VECTOR

# How many warps the backward pass spreads its rows over. It is enough to fill a large GPU, and is not
# taken from the one at hand, because it fixes the order in which the parameters' gradients are added.
_BREADTH = 4096
_MAX_STRIPS = 1024  # few programs add them up if rows are short
_SHORT_STRIP = 8  # rows; with fewer, a strip's totals cost much beside its rows, so there are half as many strips


class Tiling(NamedTuple):
    """The fields are those of tile_kernel.py. `span` names the tile, and one group needs `slabs` of them."""

    span: str
    rows: int
    groups: int
    size: int
    share: float
    pitch: int
    width: int
    spread: int
    slabs: int
    strips: int
    forward_grid: tuple[int, int, int]
    backward_grid: tuple[int, int, int]


def _spread(size: int, columns: int) -> int:
    return (ceil_div(size, columns) - 1).bit_length()


def _span(size: int) -> str:
    """The first of the tiles that hold a group with the least padding, which costs as much time as data does."""
    holding = {name: tile.columns for name, tile in TILES.items() if size <= tile.warps * tile.columns}
    return min(holding, key=lambda name: holding[name] << _spread(size, holding[name]), default="wide")


@functools.lru_cache(maxsize=4096)
def tiling_of(shape: tuple[int, ...], size: int) -> Tiling:
    """`shape` has at least one element."""
    rows, groups = math.prod(shape[:-1]), shape[-1] // size
    name = _span(size)
    warps, columns, _ = TILES[name]
    spread, slabs = _spread(min(size, warps * columns), columns), ceil_div(size, warps * columns)
    together = warps >> spread
    blocks = ceil_div(rows, together)
    walkers = min(ceil_div(_BREADTH, warps * groups * slabs), _MAX_STRIPS // together)
    walkers = min(blocks, walkers if blocks >= _SHORT_STRIP * walkers else ceil_div(walkers, 2))
    pitch, strips = ceil_div(size, VECTOR) * VECTOR, min(rows, walkers * together)
    grids = (blocks, groups, slabs), (walkers, groups, slabs)
    return Tiling(name, rows, groups, size, 1 / size, pitch, groups * pitch, spread, slabs, strips, *grids)


# Rows as a kernel takes them: an address, a stride, and the copy that holds them if the caller's tensor will not do.
# A named tuple would take longer to make than the rest.
Matrix = tuple[int, int, Optional[torch.Tensor]]
ABSENT: Matrix = (0, 0, None)


@functools.lru_cache(maxsize=4096)
def _row_stride(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> int | None:
    """The one distance between dense rows, if there is one and every group starts on a whole vector."""
    axes = [(count, stride) for count, stride in zip(shape[:-1], strides) if count > 1]
    if strides[-1] != 1 or any(outer != count * inner for (_, outer), (count, inner) in zip(axes, axes[1:])):
        return None
    stride = axes[-1][1] if axes else 0
    return None if stride % VECTOR or size % VECTOR else stride


def matrix(tensor: torch.Tensor | None, tiling: Tiling, is_output: bool = False) -> Matrix:
    """Keep the result until the launch. For an output, `deliver` must follow that."""
    if tensor is None:
        return ABSENT
    address, stride = tensor.data_ptr(), _row_stride(tensor.shape, tensor.stride(), tiling.size)
    if stride is not None and not address % (VECTOR * tensor.itemsize):
        return address, stride, None
    copy = torch.empty((*tensor.shape[:-1], tiling.groups, tiling.pitch), dtype=tensor.dtype, device=tensor.device)
    if not is_output:
        copy[..., : tiling.size].copy_(_by_groups(tensor, tiling))
        if tiling.size != tiling.pitch:
            copy[..., tiling.size :].zero_()
    return copy.data_ptr(), tiling.width, copy


def deliver(copy: torch.Tensor | None, tensor: torch.Tensor | None, tiling: Tiling) -> None:
    if copy is not None and tensor is not None:
        _by_groups(tensor, tiling).copy_(copy[..., : tiling.size])


def _by_groups(tensor: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    return tensor.detach().unflatten(-1, (tiling.groups, tiling.size))
