"""Tensors of shape (batch, length, heads or groups, width), as kernels take them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..runtime.tape import empty
from ..runtime.tensors import VECTOR, padded


class Operand(NamedTuple):
    """Its rows are aligned, whole vectors. `tensor` keeps the memory alive."""

    address: int
    row: int
    token: int
    head: int
    shape: tuple[int, ...]
    tensor: torch.Tensor | None


ABSENT = Operand(0, 0, 0, 0, (0, 0, 0, 0), None)


def operand(tensor: torch.Tensor | None) -> Operand:
    """A tensor in another layout is copied, and padded with zeros."""
    if tensor is None:
        return ABSENT
    batch, length, heads, width = shape = tensor.shape
    row, token, head, channel = tensor.stride()
    address, row, token, head = tensor.data_ptr(), row * (batch > 1), token * (length > 1), head * (heads > 1)
    if channel == 1 and not (row | token | head | width) % VECTOR and not address % 16:
        return Operand(address, row, token, head, shape, tensor)
    copy = empty((batch, length, heads, padded(width)), tensor.dtype, tensor.device)
    copy[..., :width] = tensor
    if width % VECTOR:
        copy[..., width:] = 0
    row, token, head, _ = copy.stride()
    return Operand(copy.data_ptr(), row, token, head, copy.shape, copy)


def unpadded(tensor: torch.Tensor, width: int) -> torch.Tensor:
    return tensor if tensor.shape[-1] == width else tensor[..., :width].clone(memory_format=torch.contiguous_format)
