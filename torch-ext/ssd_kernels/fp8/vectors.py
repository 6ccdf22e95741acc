"""Kernels take matrices whose rows are contiguous, aligned and made of whole vectors. Any other is copied."""

from __future__ import annotations

import torch

from ..gemm.routes import VECTOR_BYTES
from ..runtime.tape import empty


def strides_of(tensor: torch.Tensor) -> tuple[int, int]:
    """From matrix to matrix and from row to row, or 0 where there is only one."""
    step = tensor.stride(0) if tensor.dim() == 3 and tensor.shape[0] > 1 else 0
    return step, tensor.stride(-2) if tensor.shape[-2] > 1 else 0


def is_in_vectors(tensor: torch.Tensor, vector: int) -> bool:
    step, stride = strides_of(tensor)
    return tensor.stride(-1) == 1 and not (
        tensor.data_ptr() % VECTOR_BYTES or (tensor.shape[-1] | step | stride) % vector
    )


def in_vectors(tensor: torch.Tensor, vector: int) -> torch.Tensor:
    """The tensor, or a copy whose rows are padded with zeros."""
    if is_in_vectors(tensor, vector):
        return tensor
    width = tensor.shape[-1]
    copy = empty((*tensor.shape[:-1], width + -width % vector), tensor.dtype, tensor.device)
    if width % vector:
        copy.zero_()
    copy[..., :width].copy_(tensor)
    return copy
