"""The one matrix layout that the product's kernels take, and what is known of a tensor without its address.

A matrix is admitted when its rows are contiguous, aligned and made of whole 16-byte vectors. Rows, and the
matrices of a batch, may be any whole number of vectors apart. A kernel touches a row up to the end of its last vector,
so a copy has padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .routes import VECTOR_BYTES

# A call's addresses come in this order, and those of its workspaces follow.
A, B, BIAS, RESIDUAL, ROW_COUNTS, OUT, NULL, WORKSPACES = range(8)


class Layout(NamedTuple):
    """An admitted matrix, or a batch of them. `step` leads from one to the next, and is 0 if there is only one."""

    place: int
    batches: int
    rows: int
    columns: int
    stride: int
    step: int


ABSENT = Layout(NULL, 1, 0, 0, 0, 0)


class Matrix(NamedTuple):
    """A tensor as (batches, rows, columns). `place` is the index of its address."""

    place: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    aligned: bool = True

    def transposed(self) -> Matrix:
        (batches, rows, columns), (step, stride, unit) = self.shape, self.strides
        return Matrix(self.place, (batches, columns, rows), (step, unit, stride), self.itemsize, self.aligned)

    def admitted(self) -> Layout | None:
        """The layout to give a kernel, or None if the matrix must be copied first."""
        (batches, rows, columns), (step, stride, unit) = self.shape, self.strides
        stride, step = stride if rows > 1 else 0, step if batches > 1 else 0
        if unit != 1 or not self.aligned or (columns | stride | step) * self.itemsize % VECTOR_BYTES:
            return None
        return Layout(self.place, batches if step else 1, rows, columns, stride, step)


def matrix_of(place: int, tensor: torch.Tensor) -> Matrix:
    missing = 3 - tensor.ndim
    shape, strides = (1,) * missing + tuple(tensor.shape), (0,) * missing + tensor.stride()
    return Matrix(place, shape, strides, tensor.itemsize, tensor.data_ptr() % VECTOR_BYTES == 0)


def dense(place: int, shape: Sequence[int], itemsize: int) -> Matrix:
    batches, rows, columns = shape
    return Matrix(place, (batches, rows, columns), (rows * columns, columns, 1), itemsize)


def extents(a: torch.Tensor, b: torch.Tensor, op: str) -> tuple[int, int, int]:
    """(m, n, k), with k as `a` has it."""
    shape, n = a.shape, b.shape[-2 if op == "nt" else -1]
    return (shape[-1], n, shape[-2]) if op == "tn" else (shape[-2], n, shape[-1])


def check_distinct(out: torch.Tensor | None) -> None:
    if out is not None and _overlaps_itself(out):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory; pass a tensor of its own")


def _overlaps_itself(tensor: torch.Tensor) -> bool:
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


def span(tensor: torch.Tensor) -> int:
    """The bytes from its address to the end of its last element."""
    return (1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))) * tensor.itemsize


def overlaps(out: torch.Tensor, inputs: Sequence[torch.Tensor | None]) -> bool:
    start, end = out.data_ptr(), out.data_ptr() + span(out)
    return any(each is not None and start - span(each) < each.data_ptr() < end for each in inputs)


def is_aliased(addresses: Sequence[int], spans: Sequence[tuple[int, int]]) -> bool:
    """Whether `out` may share memory with an input. `spans` holds (place, span) of `out`, then of the inputs."""
    start = addresses[OUT]
    end = start + spans[0][1]
    for place, size in spans[1:]:  # noqa: SIM110, since a generator costs a microsecond
        if start - size < addresses[place] < end:
            return True
    return False
