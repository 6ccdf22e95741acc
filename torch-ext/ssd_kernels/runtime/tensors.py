"""Checks and layout changes that operations share."""

from __future__ import annotations

import torch

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}

# Kernels read rows in vectors of this many elements.
VECTOR = 8


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    """A dense tensor, on `device` if one is given."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")
    if value.layout is not torch.strided:
        raise ValueError(f"{name} has layout {value.layout}, but must be a dense tensor")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but must be on the CUDA/HIP GPU of the other inputs, {device}")


def check_float(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in DTYPE_NAMES:
        raise ValueError(f"{name} is {tensor.dtype}, but must be float32, bfloat16 or float16")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
