"""The one matrix layout that the kernels take, and copies into it.

A matrix is admitted when its rows are contiguous, aligned and made of whole 16-byte vectors. Rows may be
any whole number of vectors apart. A kernel touches a row up to the end of its last vector, so a copy has padding.
"""

from __future__ import annotations

import math

import torch

from .routes import VECTOR_BYTES


def admitted_stride(matrix: torch.Tensor) -> int | None:
    """The row stride to give a kernel, or None if the matrix must be copied first."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    if rows == 0 or columns == 0:
        return 0
    if rows == 1:
        row_stride = 0
    if column_stride != 1 or ((columns | row_stride) * matrix.itemsize | matrix.data_ptr()) % VECTOR_BYTES:
        return None
    return row_stride


def padded_like(matrix: torch.Tensor) -> torch.Tensor:
    """An admitted matrix with room for this one in its first columns."""
    rows, columns = matrix.shape
    width = columns + -columns % (VECTOR_BYTES // matrix.itemsize)
    return torch.empty((rows, width), dtype=matrix.dtype, device=matrix.device)


def padded_copy(matrix: torch.Tensor, fill: float) -> torch.Tensor:
    copy, columns = padded_like(matrix), matrix.shape[1]
    if copy.shape[1] == columns:
        return copy.copy_(matrix)
    copy[:, :columns].copy_(matrix)
    copy[:, columns:].fill_(fill)
    return copy


def admit(matrix: torch.Tensor, fill: float) -> tuple[torch.Tensor, int]:
    """The matrix or a copy of it, and the row stride."""
    stride = admitted_stride(matrix)
    if stride is not None:
        return matrix, stride
    copy = padded_copy(matrix, fill)
    return copy, copy.shape[1]


def overlaps_itself(matrix: torch.Tensor) -> bool:
    """Whether two elements have one address, which needs i·row_stride = j·column_stride within the shape."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    common = math.gcd(row_stride, column_stride)
    if common == 0 or rows == 0 or columns == 0:
        return rows * columns > 1
    return column_stride // common < rows and row_stride // common < columns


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
