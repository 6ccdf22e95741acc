"""How a launch tells a kernel of its pieces. pieces_kernels.py reads this."""

from __future__ import annotations

import torch

from ..runtime.tensors import dense, words
from . import routes


class Pieces:
    def __init__(
        self,
        state: torch.Tensor,
        x: torch.Tensor,
        slots: torch.Tensor,
        offsets: torch.Tensor | None,
        padding: int,
        counts: torch.Tensor | None = None,
        targets: torch.Tensor | None = None,
    ) -> None:
        self.offsets, self.slots, self.counts, self.targets = dense(offsets), slots, dense(counts), targets
        self.sequences, self.tokens, self.pool, self.padding = slots.shape[0], x.shape[0], state.shape[0], padding
        self.slots_row, self.slots_column, self.slot_columns = _table(slots)
        self.targets_row, self.targets_column, self.target_columns = _table(targets)
        self.lists = words(offsets) << routes.OFFSET_WORDS | words(slots) << routes.SLOT_WORDS
        self.lists |= words(counts) << routes.COUNT_WORDS | words(targets) << routes.TARGET_WORDS

    @property
    def programs(self) -> int:
        return self.sequences + 2 * (self.offsets is not None)


def _table(values: torch.Tensor | None) -> tuple[int, int, int]:
    """Its two strides, and its columns. A list has none."""
    if values is None:
        return 0, 0, 0
    return (values.stride(0), 0, 0) if values.dim() == 1 else (values.stride(0), values.stride(1), values.shape[1])


def listed(x: torch.Tensor, offsets: torch.Tensor | None) -> list[slice]:
    """The tokens of each piece, for the CPU."""
    tokens = x.shape[0]
    ends = range(tokens + 1) if offsets is None else offsets.clamp(0, tokens).cummax(0).values.tolist()
    return [slice(start, end) for start, end in zip(ends, ends[1:])]
