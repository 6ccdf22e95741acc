"""How a call's tensors are cut into tiles, and brought into the layout that the kernels read."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from ..runtime.tensors import ceil_div
from .routes import TILES, VECTOR

# How many elements of tiles the backward pass spreads its rows over. It is enough to fill a large GPU, and is not
# taken from the one at hand, because it fixes the order in which the parameters' gradients are added.
_BREADTH = 1 << 21
_SHORT_STRIP = 8  # rows; with fewer, a strip's totals cost much beside its rows, so there are half as many strips


class Tiling(NamedTuple):
    """The fields are those of tile_kernel.py. `slabs` is the number of tiles that one group needs."""

    tile: str
    rows: int
    groups: int
    size: int
    pitch: int
    spread: int
    slabs: int
    strips: int
    forward_grid: tuple[int, int, int]
    backward_grid: tuple[int, int, int]


@functools.lru_cache(maxsize=4096)
def tiling_of(shape: tuple[int, ...], size: int) -> Tiling:
    """`shape` has at least one element."""
    rows, groups = math.prod(shape[:-1]), shape[-1] // size
    name = "narrow" if size <= math.prod(TILES["narrow"]) else "wide"
    lanes, columns = TILES[name]
    pieces = ceil_div(size, columns)
    spread, slabs = (min(pieces, lanes) - 1).bit_length(), ceil_div(pieces, lanes)
    together = lanes >> spread
    blocks = ceil_div(rows, together)
    walkers = ceil_div(_BREADTH, lanes * columns * groups * slabs)
    walkers = min(blocks, walkers if blocks >= _SHORT_STRIP * walkers else ceil_div(walkers, 2))
    pitch, strips = ceil_div(size, VECTOR) * VECTOR, min(rows, walkers * together)
    grids = (blocks, groups, slabs), (walkers, groups, slabs)
    return Tiling(name, rows, groups, size, pitch, spread, slabs, strips, *grids)


class Matrix(NamedTuple):
    """Rows as a kernel takes them. `tensor` is the caller's own, or a copy that must outlive the launch."""

    tensor: torch.Tensor | None
    address: int
    stride: int


_ABSENT = Matrix(None, 0, 0)


@functools.lru_cache(maxsize=4096)
def _row_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The one distance between dense rows, if there is one and it is a whole number of vectors."""
    axes = [(size, stride) for size, stride in zip(shape[:-1], strides) if size > 1]
    if strides[-1] != 1 or any(outer != size * inner for (_, outer), (size, inner) in zip(axes, axes[1:])):
        return None
    stride = axes[-1][1] if axes else 0
    return None if stride % VECTOR else stride


def _in_place(tensor: torch.Tensor, tiling: Tiling) -> Matrix | None:
    address, stride = tensor.data_ptr(), _row_stride(tensor.shape, tensor.stride())
    if stride is None or tiling.size != tiling.pitch or address % (VECTOR * tensor.itemsize):
        return None
    return Matrix(tensor, address, stride)


def _staging(tensor: torch.Tensor, tiling: Tiling) -> Matrix:
    staged = torch.empty((*tensor.shape[:-1], tiling.groups, tiling.pitch), dtype=tensor.dtype, device=tensor.device)
    return Matrix(staged, staged.data_ptr(), tiling.groups * tiling.pitch)


def readable(tensor: torch.Tensor | None, tiling: Tiling) -> Matrix:
    if tensor is None:
        return _ABSENT
    matrix = _in_place(tensor, tiling)
    if matrix is None:
        matrix = _staging(tensor, tiling)
        assert matrix.tensor is not None
        matrix.tensor[..., : tiling.size] = tensor.detach().unflatten(-1, (-1, tiling.size))
        if tiling.size != tiling.pitch:
            matrix.tensor[..., tiling.size :].zero_()
    return matrix


def writable(tensor: torch.Tensor | None, tiling: Tiling) -> Matrix:
    """After the launch, `deliver` must follow."""
    return _ABSENT if tensor is None else _in_place(tensor, tiling) or _staging(tensor, tiling)


def deliver(matrix: Matrix, tensor: torch.Tensor | None, tiling: Tiling) -> None:
    if matrix.tensor is not tensor and matrix.tensor is not None and tensor is not None:
        tensor.detach().unflatten(-1, (-1, tiling.size)).copy_(matrix.tensor[..., : tiling.size])
