"""Attention's launches. There are no routes yet."""

from __future__ import annotations

import torch

from .call import Call


def forward(call: Call) -> list[torch.Tensor]:
    raise NotImplementedError("attention has no GPU routes yet")


def backward(call: Call, d_out: torch.Tensor, result: torch.Tensor, lse: torch.Tensor) -> list[torch.Tensor]:
    raise NotImplementedError("attention has no GPU routes yet")
