"""Cuts each piece of a call into three spans for the sweep, on the GPU, so that the host never waits.

Counted from a slot's last closed block, its tokens are the held ones and then the piece's:

    0 ─────── head ─────── filled ─────── body ─────── closed ─────── tail ─────── end
      held tokens, and new ones           whole new blocks,           those that will
      up to a block's end                 scanned where they lie      be held next

Heads and tails are copied together into a workspace. Any of the three may be empty.

spans:  (3, sequences + 1, 4): a table for each kind, as in common/spans_kernels.py, without the empty spans.
pieces: (sequences + 2, PIECE_WORDS): start, count, slot, first workspace row, and the slot's mark before the call.
        The first and the last are the tokens before and after all offsets. Pieces under `shortest` get no spans,
        and those over `longest` are refused. With `seq_lens`, the mark is first moved to where the piece starts.
"""

import triton
import triton.language as tl

from ..common.spans_kernels import start_table
from ..runtime.triton_math import given, load_integers
from . import routes

BLOCK = tl.constexpr(routes.BLOCK)
PIECE_WORDS = tl.constexpr(routes.PIECE_WORDS)
SKIPPED = tl.constexpr(routes.SKIPPED)
REFUSED = tl.constexpr(routes.REFUSED)


@triton.jit
def cuts(
    held: tl.tensor, reach: tl.tensor, count: tl.tensor, window: tl.tensor
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """(filled, closed, end)"""
    end = held + count
    closed = tl.maximum(tl.maximum(reach, end) - window, 0) // BLOCK * BLOCK
    return tl.minimum(tl.cdiv(held, BLOCK) * BLOCK, closed), closed, end


@triton.jit
def ssd_stream_plan(
    slots: tl.tensor, offsets: tl.tensor, seq_lens: tl.tensor, pieces: tl.tensor, spans: tl.tensor,
    marks: tl.tensor, marks_slot: tl.tensor, rows: tl.tensor, window: tl.tensor,
    slot_words: tl.tensor, offset_words: tl.tensor, seq_len_words: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    slot_count: tl.tensor, padding: tl.tensor, shortest: tl.tensor, longest: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.where(given(offsets), length, sequences * length)
    table = 4 * (sequences.to(tl.int64) + 1)
    reached, used, heads, bodies, tails = length * 0, length * 0, length * 0, length * 0, length * 0
    for first in range(0, sequences + 2, TILE):
        piece = first + tl.arange(0, TILE)
        start = _boundary(offsets, offset_words, piece - 1, sequences, length, tokens, reached)
        stop = _boundary(offsets, offset_words, piece, sequences, length, tokens, tl.min(start))
        reached, count = tl.max(stop), stop - start

        named = (piece > 0) & (piece <= sequences)
        slot = load_integers(slots, piece - 1, named, slot_words)
        admitted = tl.where((slot < slot_count) & (count <= longest), slot, REFUSED)
        slot = tl.where(named & (slot >= 0) & (slot != padding), admitted, SKIPPED).to(tl.int32)
        served = (slot >= 0) & (count >= shortest)
        mark = marks + slot * marks_slot
        first_row, held = tl.load(mark, served, other=0), tl.load(mark + 1, served, other=0)
        reach, blocks = tl.load(mark + 2, served, other=0), tl.load(mark + 3, served, other=0)
        if given(seq_lens):  # as `Mark.moved_to` of pool.py
            position = load_integers(seq_lens, piece - 1, served, seq_len_words) - count
            kept = position - blocks.to(tl.int64) * BLOCK
            is_sound = (first_row >= 0) & (first_row < rows) & (held <= reach) & (reach < BLOCK + window)
            goes_on = served & (position != 0) & is_sound & (kept >= tl.maximum(reach - window, 0)) & (kept <= held)
            slot = tl.where(served & (position != 0) & ~goes_on, REFUSED, slot)
            served &= slot >= 0
            first_row, held = tl.where(goes_on, first_row, 0), tl.where(goes_on, kept, 0).to(tl.int32)
            reach, blocks = tl.where(goes_on, reach, 0), tl.where(goes_on, blocks, 0)
        filled, closed, end = cuts(held, reach, tl.where(served, count, 0), window)
        size = filled + end - closed
        row = used + tl.cumsum(size, 0) - size
        used += tl.sum(size)

        entry, fields = (
            pieces + PIECE_WORDS * piece.to(tl.int64),
            (start, count, slot, row, first_row, held, reach, blocks),
        )
        for field in tl.static_range(PIECE_WORDS):
            tl.store(entry + field, fields[field], piece < sequences + 2)
        heads = _append(spans, heads, row, row + filled, blocks > 0, slot, True)
        origin = start - held
        bodies = _append(spans + table, bodies, origin + filled, origin + closed, blocks + filled > 0, slot, True)
        tails = _append(spans + 2 * table, tails, row + filled, row + size, blocks + closed > 0, slot, False)
    start_table(spans, heads)
    start_table(spans + table, bodies)
    start_table(spans + 2 * table, tails)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _boundary(
    offsets: tl.tensor, words: tl.tensor, index: tl.tensor, sequences: tl.tensor, length: tl.tensor, tokens: tl.tensor,
    least: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """offsets[index], or the start of that row, made to rise from `least` to `tokens` whatever they hold."""
    offset = load_integers(offsets, index, (index >= 0) & (index <= sequences), words)
    offset = tl.where(index > sequences, tokens, tl.where(given(offsets), offset, index.to(tl.int64) * length))
    return tl.associative_scan(tl.minimum(tl.maximum(offset, least), tokens).to(tl.int32), 0, _larger)


@triton.jit
def _append(
    table: tl.tensor, count: tl.tensor, start: tl.tensor, end: tl.tensor, has_state: tl.tensor, slot: tl.tensor,
    CLOSES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the spans that are not empty to a table of `count`, and returns how many it then has."""
    wanted = end > start
    place = count + tl.cumsum(wanted.to(tl.int32), 0)
    entry = table + 4 * place.to(tl.int64)
    tl.store(entry, start, wanted)
    tl.store(entry + 1, end, wanted)
    tl.store(entry + 2, tl.where(has_state, slot, -1), wanted)
    tl.store(entry + 3, slot if CLOSES else -1, wanted)
    return tl.max(place)
