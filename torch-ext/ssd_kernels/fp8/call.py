"""The checked arguments of the FP8 operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..runtime.tensors import ceil_div
from .routes import BLOCK, MX_BLOCK

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FORMATS = {E4M3: "e4m3", E5M2: "e5m2"}

# The rows and columns of each kind of block. 0 is the whole axis.
BLOCKS = {"lines": (1, BLOCK), "squares": (BLOCK, BLOCK), "mx": (1, MX_BLOCK), "row": (1, 0), "tensor": (0, 0)}


def scale_shape(shape: Sequence[int], block: str) -> tuple[int, ...]:
    rows, terms = BLOCKS[block]
    return *shape[:-2], ceil_div(shape[-2], rows) if rows else 1, ceil_div(shape[-1], terms) if terms else 1


class Quantization(NamedTuple):
    x: torch.Tensor
    block: str  # a key of BLOCKS
    dtype: torch.dtype

    def is_scale_transposed(self) -> bool:
        """Whether the operator gives the scales' transpose. A tile of a product then finds its own side by side."""
        return self.block in ("lines", "mx")

    def scale_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        """As the operator gives them."""
        *stack, down, across = scale_shape(self.x.shape, self.block)
        counts = (across, down) if self.is_scale_transposed() else (down, across)
        return (*stack, *counts), E8M0 if self.block == "mx" else torch.float32


class Product(NamedTuple):
    """a (M, K) by b (N, K), or groups of a's rows by b (G, N, K). An open end of `clamp` is infinite."""

    a: torch.Tensor
    b: torch.Tensor
    a_scale: torch.Tensor
    b_scale: torch.Tensor
    bias: torch.Tensor | None
    residual: torch.Tensor | None
    row_counts: torch.Tensor | None
    out: torch.Tensor | None
    out_dtype: torch.dtype
    alpha: float = 1.0
    beta: float = 0.0
    activation: str | None = None
    clamp: Sequence[float] | None = None
    residual_op: str = "add"


class Projection(NamedTuple):
    """x is (..., K). `weight` is FP8 already if it has a scale. With `row_counts`, it is (G, N, K) and x is 2-D."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    weight_scale: torch.Tensor | None
    row_counts: torch.Tensor | None
    dtype: torch.dtype  # of the result and the bias
