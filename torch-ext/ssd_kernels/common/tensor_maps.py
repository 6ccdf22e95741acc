"""Describes operands to TMA."""

from __future__ import annotations

from ..runtime.cuda import NO_MAP, encode_tensor_map
from .operands import Operand
from .routes import BLOCK


def tensor_map(index: int, operand: Operand) -> bytes:
    """A ragged map on device `index`. It can end a block at any token, so TMA never touches a neighbouring sequence.

    The token axis appears twice: as a box of BLOCK rows, and as the token at which the box ends. A
    block of v tokens starts at row BLOCK - v of the box. Rows past the box load as zeros and are not stored.
    """
    start, *strides, shape, _ = operand
    if 0 in shape:
        return NO_MAP
    (batch, length, heads, width), (row, token, head) = shape, (2 * stride for stride in strides)
    extents = (width, BLOCK, length + 1, heads, batch)
    return encode_tensor_map(index, start - BLOCK * token, extents, (token, token, head, row), (64, BLOCK, 1, 1, 1))
