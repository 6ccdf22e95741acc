"""The checked arguments of a residual norm that one kernel serves, and of its backward pass."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Call(NamedTuple):
    """`residual` has x's dtype or float32. The width is whole vectors, and fits a tile."""

    x: torch.Tensor
    residual: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    is_rms_norm: bool
    returns_total: bool


class BackwardCall(NamedTuple):
    """`dy` has x's dtype. `total` is the sum that the forward pass returned."""

    dy: torch.Tensor
    total: torch.Tensor
    d_total: torch.Tensor | None
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    is_rms_norm: bool
