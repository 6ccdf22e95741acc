"""The one matrix layout that the kernels take, and copies into it.

A matrix is admitted when its rows are contiguous, aligned and made of whole 16-byte vectors. Rows, and the
matrices of a batch, may be any whole number of vectors apart. A kernel touches a row up to the end of its last vector,
so a copy has padding.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import torch

from .routes import VECTOR_BYTES


class Layout(NamedTuple):
    """An admitted matrix, or a batch of them. `step` leads from one to the next, and is 0 if there is only one."""

    batches: int
    rows: int
    columns: int
    stride: int
    step: int


ABSENT = Layout(1, 0, 0, 0, 0)


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Layout | None:
    if 0 in shape:
        return ABSENT
    rows, columns = shape[-2:]
    stride = strides[-2] if rows > 1 else 0
    step = strides[0] if len(shape) == 3 and shape[0] > 1 else 0
    if strides[-1] != 1 or (columns | stride | step) * itemsize % VECTOR_BYTES:
        return None
    return Layout(shape[0] if step else 1, rows, columns, stride, step)


def admitted(matrix: torch.Tensor) -> Layout | None:
    """The layout to give a kernel, or None if the matrix must be copied first."""
    return None if matrix.data_ptr() % VECTOR_BYTES else _layout(matrix.shape, matrix.stride(), matrix.itemsize)


def padded_empty(shape: tuple[int, ...], like: torch.Tensor) -> tuple[torch.Tensor, Layout]:
    """An admitted matrix with room for one of this shape in its first columns."""
    width = shape[-1] + -shape[-1] % (VECTOR_BYTES // like.itemsize)
    matrix = torch.empty((*shape[:-1], width), dtype=like.dtype, device=like.device)
    layout = _layout(matrix.shape, matrix.stride(), like.itemsize)
    assert layout is not None
    return matrix, layout


def padded_copy(matrix: torch.Tensor, fill: float) -> tuple[torch.Tensor, Layout]:
    (copy, layout), columns = padded_empty(matrix.shape, matrix), matrix.shape[-1]
    if copy.shape[-1] == columns:
        return copy.copy_(matrix), layout
    copy[..., :columns].copy_(matrix)
    copy[..., columns:].fill_(fill)
    return copy, layout


def admit(matrix: torch.Tensor, fill: float) -> tuple[torch.Tensor, Layout]:
    """The input or a copy of it, and its layout."""
    layout = admitted(matrix)
    if layout is not None:
        return matrix, layout
    return padded_copy(matrix[0] if matrix.ndim == 3 and matrix.stride(0) == 0 else matrix, fill)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two axes lead to one address, which needs i·stride = j·other_stride within their sizes."""
    if 0 in tensor.shape:
        return False
    if tensor.ndim == 3 and min(tensor.shape) > 1:
        # Three axes have no simple test, so they must be nested: each stride clears all that the smaller ones reach.
        reach = 0
        for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
            if stride <= reach:
                return True
            reach += (size - 1) * stride
    for (size, stride), (other_size, other_stride) in itertools.combinations(zip(tensor.shape, tensor.stride()), 2):
        common = math.gcd(stride, other_stride)
        if (other_stride // common < size and stride // common < other_size) if common else size * other_size > 1:
            return True
    return False


def may_share_memory(out: torch.Tensor, *inputs: torch.Tensor | None) -> bool:
    start, end = _span(out)
    for tensor in inputs:
        if tensor is not None:
            other_start, other_end = _span(tensor)
            if other_start < end and start < other_end:
                return True
    return False


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start, last = tensor.data_ptr(), 0
    for size, stride in zip(tensor.shape, tensor.stride()):
        last += (size - 1) * stride
    return start, start + (last + 1) * tensor.itemsize
