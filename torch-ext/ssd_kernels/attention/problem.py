"""A call of attention as its kernels take it, and how it is cut into tiles."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from ..runtime.launcher import address
from ..runtime.tensors import ceil_div, dense, padded, words
from .call import Call

LOG2_E = math.log2(math.e)


class Sequences(NamedTuple):
    """The first three are addresses, or 0. `group` heads share a key head, and `width` is the padded headdim."""

    offsets: int
    key_starts: int
    key_ends: int
    offset_words: int
    start_words: int
    end_words: int
    sequences: int
    queries: int
    capacity: int
    heads: int
    group: int
    width: int
    behind: int
    ahead: int
    batch: int
    tensors: tuple[Any, ...]  # keeps the memory alive

    def slots(self, tokens: int, size: int) -> int:
        """Tiles of `size` in a row of `tokens`. Packed, some stay empty, so that kernels need no table of them."""
        return tokens // size + self.sequences + 2 if self.offset_words else ceil_div(tokens, size)

    def mean_queries(self) -> int:
        return ceil_div(self.batch * self.queries, self.sequences)


class Pages(NamedTuple):
    table: int
    stride: int
    words: int
    size: int
    total: int
    tensor: torch.Tensor | None


class Tiling(NamedTuple):
    """A forward tile holds `pack` heads of `tokens` tokens. A track is a row's pack, and has `slots` tiles.

    With more than one of `pieces`, each of those is a tile's work, and a second kernel joins them.
    """

    pack: int
    tokens: int
    tracks: int
    slots: int
    pieces: int


def sequences_of(call: Call) -> Sequences:
    batch, queries, heads, headdim = call.q.shape
    offsets, cuts = dense(call.cu_seqlens), dense(call.key_offsets())
    starts, ends = (dense(call.key_starts), dense(call.key_ends)) if cuts is None else (cuts, cuts)
    tensors = offsets, starts, ends
    return Sequences(
        address(offsets), address(starts), address(ends) + 4 * words(cuts), words(offsets), words(starts), words(ends),
        call.sequences(), queries, call.capacity(), heads, heads // call.k.shape[2], padded(headdim), *call.reach(),
        batch, tensors,
    )  # fmt: skip


def pages_of(call: Call) -> Pages:
    table = call.block_table
    if table is None:
        return Pages(0, 0, 0, 1, 0, None)
    table = table if table.stride(1) == 1 else table.contiguous()
    return Pages(table.data_ptr(), table.stride(0), words(table), call.k.shape[1], call.k.shape[0], table)


@functools.lru_cache(maxsize=4096)
def pack_of(group: int, queries: int, rows: int) -> int:
    """The most heads of a group that can share a tile, unless that wastes rows which sequences of `queries` need."""
    packs = (pack for pack in range(min(group, rows), 0, -1) if not group % pack)
    return next(pack for pack in packs if pack * queries <= rows or rows % pack <= rows // 16)
