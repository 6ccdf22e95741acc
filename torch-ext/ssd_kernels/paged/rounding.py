"""Stochastic rounding on the CPU, with the arithmetic of rounding_kernels.py."""

from __future__ import annotations

from typing import Any

import torch

_WORD = 2**32 - 1


def _mix(bits: Any) -> Any:
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _WORD
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _WORD
    return bits ^ bits >> 16


def rounded(state: torch.Tensor, dtype: torch.dtype, seed: int, token: int) -> torch.Tensor:
    """One slot's float32 `state` in `dtype`."""
    key = _mix(_mix(seed & _WORD ^ _mix(seed >> 32 & _WORD)) + token & _WORD)
    elements = torch.arange(state.numel(), device=state.device).view(state.shape)
    noise, size = (_mix(elements * 0x9E3779B9 + key & _WORD) >> 16).int(), state.abs()
    if dtype == torch.bfloat16:
        size = (size.view(torch.int32) + noise >> 16 << 16).view(torch.float32)
    else:
        lift = (size < 2.0**-14) * 2.0**-14
        size = ((size + lift).view(torch.int32) + (noise >> 3) >> 13 << 13).view(torch.float32) - lift
    return torch.where(state.isnan(), state, size.copysign(state)).to(dtype)
