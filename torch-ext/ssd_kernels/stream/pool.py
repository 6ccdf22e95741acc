"""What the cache keeps of each slot's scan.

A slot's tokens are a whole number of *closed* blocks, which only the state remembers, and then the *held* ones,
whose inputs lie in a ring. A block closes once the slot has reached `window` tokens past its end.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch

from ..common.routes import BLOCK
from ..runtime.tensors import ceil_div, padded
from .routes import BARE_RECORD_WORDS, ROUNDED_AT, STEP_TOKENS

_LINE = 128  # bytes of a GPU's cache


class Mark(NamedTuple):
    """Where a slot stands. `held` and `reach`, the furthest that it has been, count from the last closed block."""

    first_row: int  # of the ring
    held: int
    reach: int
    blocks: int  # closed ones. While there are none, the state is zero and its memory is not looked at.

    def after(self, count: int, rows: int, window: int) -> Mark:
        end = self.held + count
        reach = max(self.reach, end)
        closed = max(reach - window, 0) // BLOCK * BLOCK
        return Mark((self.first_row + closed) % rows, end - closed, reach - closed, self.blocks + closed // BLOCK)

    def moved_to(self, position: int, rows: int, window: int) -> Mark | None:
        """The mark after dropping every token from `position` on, or None if it cannot. This one may be any bytes."""
        if position == 0:
            return Mark(0, 0, 0, 0)
        kept = position - self.blocks * BLOCK
        is_sound = 0 <= self.first_row < rows and self.held <= self.reach < BLOCK + window
        return self._replace(held=kept) if is_sound and max(self.reach - window, 0) <= kept <= self.held else None


class Pool(NamedTuple):
    """`width` and `depth` are headdim and dstate, padded to whole vectors. Each slot of a tensor is dense.

    Every 64 channels of a head have a *record*, which routes.py lays out. It starts with a copy of the slot's mark, so
    that no thread block waits for another.
    """

    states: torch.Tensor  # (slots, heads, headdim, depth) in float32
    x: torch.Tensor  # (slots, heads, rows, width)
    B: torch.Tensor  # (slots, groups, rows, depth)
    dt: torch.Tensor  # (slots, heads, rows) in float32, as it was given
    marks: torch.Tensor  # (slots, records, words) in int32

    @property
    def headers(self) -> torch.Tensor:
        """The start of each record. Zeros there make a slot empty."""
        return self.marks[:, :, :BARE_RECORD_WORDS]

    @property
    def has_rounded_states(self) -> bool:
        return self.marks.shape[2] > BARE_RECORD_WORDS

    @property
    def rows(self) -> int:
        return self.dt.shape[2]

    @property
    def window(self) -> int:
        return self.rows - BLOCK - STEP_TOKENS


class Sizes(NamedTuple):
    """What a pool's layout follows from."""

    heads: int
    headdim: int
    groups: int
    dstate: int
    window: int
    dtype: torch.dtype

    def parts(self, may_step: bool = True) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
        """One slot's shape and dtype in each tensor of a Pool. Only the step needs a rounded state."""
        heads, headdim, groups, dstate, window, dtype = self
        rows, record = BLOCK + window + STEP_TOKENS, BARE_RECORD_WORDS
        if may_step and dtype != torch.float32:
            record = ROUNDED_AT + ceil_div(min(headdim, 64), 16) * 16 * ceil_div(dstate, 64) * 32
        return (
            ((heads, headdim, padded(dstate)), torch.float32),
            ((heads, rows, padded(headdim)), dtype),
            ((groups, rows, padded(dstate)), dtype),
            ((heads, rows), torch.float32),
            ((heads * ceil_div(headdim, 64), record), torch.int32),
        )

    def page_offsets(self) -> list[int]:
        """Where each part starts in a page, in bytes, and where the last ends."""
        sizes = (ceil_div(math.prod(shape) * dtype.itemsize, _LINE) * _LINE for shape, dtype in self.parts())
        return list(itertools.accumulate(sizes, initial=0))


def allocate(slots: int, sizes: Sizes, place: torch.device, may_step: bool) -> Pool:
    pool = Pool(*(torch.empty((slots, *shape), dtype=dtype, device=place) for shape, dtype in sizes.parts(may_step)))
    pool.headers.zero_()
    return pool


def lay_over(pages: torch.Tensor, sizes: Sizes) -> Pool:
    """A pool that has one slot in each row of these bytes."""
    return Pool(
        *(
            pages[:, start : start + math.prod(shape) * dtype.itemsize].view(dtype).unflatten(1, shape)
            for start, (shape, dtype) in zip(sizes.page_offsets(), sizes.parts())
        )
    )
