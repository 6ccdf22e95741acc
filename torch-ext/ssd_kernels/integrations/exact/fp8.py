"""The projections of an exact model with precision="fp8". A row's bits ignore its batch on a CPU too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from ...fp8 import api
from .memory import Memory

_filling: ContextVar[Memory | None] = ContextVar("filling", default=None)


@contextlib.contextmanager
def filling(memory: Memory) -> Iterator[None]:
    """For a pass that fills a cache. That serves one set of weights, so they are quantised only once."""
    token = _filling.set(memory)
    try:
        yield
    finally:
        _filling.reset(token)


def project(
    x: torch.Tensor, weight: torch.Tensor, row_counts: torch.Tensor | None = None, bias: torch.Tensor | None = None
) -> torch.Tensor:
    memory = None if torch.is_grad_enabled() else _filling.get()
    if memory is None:
        return api.project(x, weight, bias, None, row_counts)
    values, scales = memory.quantized(weight, lambda: api.quantize(weight, (128, 128)))
    return api.project(x, values, bias, scales, row_counts)


def linear(self: Any, input: torch.Tensor) -> torch.Tensor:
    return project(input, self.weight, bias=self.bias)
