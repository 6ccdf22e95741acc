"""The checked arguments of one call of attention."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

# Kernels count tokens in 32 bits, and add a window's reach to them.
MAX_TOKENS = 2**29


class Call(NamedTuple):
    """As `attention` takes them."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    key_starts: torch.Tensor | None
    key_ends: torch.Tensor | None
    cu_seqlens: torch.Tensor | None
    cu_seqlens_k: torch.Tensor | None
    block_table: torch.Tensor | None
    out: torch.Tensor | None
    causal: bool
    scale: float | None
    window: int | None

    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    def key_offsets(self) -> torch.Tensor | None:
        """Where the sequences lie in a packed row of keys."""
        if self.block_table is not None:
            return None
        return self.cu_seqlens if self.cu_seqlens_k is None else self.cu_seqlens_k

    def reach(self) -> tuple[int, int]:
        """How many positions a query sees behind its own, and how many ahead."""
        behind = MAX_TOKENS if self.window is None else self.window - 1
        return behind, 0 if self.causal else behind

    def score_scale(self) -> float:
        return 1 / math.sqrt(self.q.shape[3]) if self.scale is None else self.scale
