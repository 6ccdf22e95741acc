"""The checked arguments of the row-wise functions."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch


class Activation(NamedTuple):
    gate: torch.Tensor
    value: torch.Tensor | None
    activation: str


class Reduction(NamedTuple):
    """Of the last axis. `kind` is "mean", or one of routes.KINDS."""

    x: torch.Tensor
    tokens: torch.Tensor | None
    kind: str
    temperature: float
    dtype: torch.dtype

    def keeps_width(self) -> bool:
        return self.kind in ("softmax", "log_softmax")

    def result_shape(self) -> torch.Size:
        return self.x.shape if self.keeps_width() else self.x.shape[:-1]

    def scale(self) -> float:
        width = self.x.shape[-1]
        return 1 / self.temperature if self.kind != "mean" else 1 / width if width else math.nan


class Combination(NamedTuple):
    outputs: torch.Tensor
    rows: torch.Tensor
    weights: torch.Tensor | None

    def result_shape(self) -> tuple[int, ...]:
        return *self.rows.shape[:-1], self.outputs.shape[1]


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
