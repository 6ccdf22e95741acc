"""Describes tensors to Hopper's copy engine."""

from __future__ import annotations

import functools

import torch

from ..runtime.abi import TENSOR_MAP
from ..runtime.cuda import encode_tensor_map
from ..runtime.route import Route
from .problem import Operand
from .routes import BLOCK

_NO_MAP = bytes(128)


def takes_maps(route: Route) -> bool:
    return route.args[0].type == TENSOR_MAP


def tensor_maps(index: int, *operands: Operand | torch.Tensor | None) -> list[bytes]:
    """A map for each operand on device `index`. Kernels never use that of an absent or empty one."""
    maps = []
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            operand = Operand(operand)
        if operand is None or 0 in operand.shape:
            maps.append(_NO_MAP)
        else:
            maps.append(_ragged_map(index, operand.address, operand.shape, operand.strides))
    return maps


@functools.lru_cache(maxsize=4096)
def _ragged_map(index: int, start: int, shape: tuple[int, ...], strides: tuple[int, int, int]) -> bytes:
    """A map that can end a block at any token, so the copy engine never touches a neighbouring sequence.

    The token axis appears twice: as a window of BLOCK rows, and as the token at which the window ends. A
    block of v tokens starts at row BLOCK - v of the window. Rows past the window load as zeros and are not stored.
    """
    batch, length, heads, width = shape
    row, token, head = (2 * stride for stride in strides)
    extents = (width, BLOCK, length + 1, heads, batch)
    return encode_tensor_map(index, start - BLOCK * token, extents, (token, token, head, row), (64, BLOCK, 1, 1, 1))
