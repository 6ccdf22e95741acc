"""Turns `cu_seqlens` or `seq_idx` into the span table, on the GPU, so that the host never waits.

The table is int32, four to a row. Row 0 starts with the number of spans, and then two counters from which Hopper's
sweeps draw their work, which are 0 between launches. Each further row is

    start, end    a range of tokens, counted through the whole batch
    initial slot  the entry of `initial_states` that the span starts from, or -1 for zero
    final slot    the entry that receives its last state, or -1

Spans are in order and cover every token once, whatever the input held, so no other kernel checks them.
`marks` is the input, read as `words` int32 an element.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import load_integers


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def start_table(spans: tl.tensor, count: tl.tensor) -> None:
    tl.store(spans, count)
    tl.store(spans + 1 + tl.arange(0, 2), 0)


@triton.jit
def ssd_spans_from_offsets(
    marks: tl.tensor,
    spans: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    initials: tl.tensor,
    finals: tl.tensor,
    words: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """One span a sequence, between one for the tokens before the first offset and one for those after the last.

    The first `initials` sequences have an initial slot, and the last `finals` a final one.
    """
    reached = length * 0
    for first in range(0, sequences + 1, TILE):
        index = first + tl.arange(0, TILE)
        live = index <= sequences
        offset = tl.minimum(tl.maximum(load_integers(marks, index, live, words), reached), length).to(tl.int32)
        offset = tl.associative_scan(offset, 0, _larger)
        reached = tl.max(offset)
        entry = spans + 4 * (index.to(tl.int64) + 2)
        tl.store(entry - 3, offset, live)  # the end of the span before
        tl.store(entry, offset, live)
        tl.store(entry + 2, tl.where(index < initials, index, -1), live)
        tl.store(entry + 3, tl.where(index < sequences, tl.maximum(index - (sequences - finals), -1), -1), live)
    start_table(spans, sequences + 2)
    tl.store(spans + 4, 0)
    tl.store(spans + 6 + tl.arange(0, 2), -1)
    tl.store(spans + 4 * (sequences.to(tl.int64) + 2) + 1, length)


@triton.jit
def ssd_spans_from_labels(
    marks: tl.tensor, spans: tl.tensor, batch: tl.tensor, length: tl.tensor, words: tl.tensor, TILE: tl.constexpr
) -> None:
    """One span for each run of equal labels in a row."""
    count = length * 0
    for first in range(0, batch * length, TILE):
        token = first + tl.arange(0, TILE)
        live = token < batch * length
        row = token // length
        opens_row, closes_row = token == row * length, token + 1 == (row + 1) * length
        label = load_integers(marks, token, live, words)
        opens = live & (opens_row | (label != load_integers(marks, token - 1, live & ~opens_row, words)))
        closes = live & (closes_row | (label != load_integers(marks, token + 1, live & ~closes_row, words)))
        opened = count + tl.cumsum(opens.to(tl.int32), 0)
        count = tl.max(opened)
        entry = spans + 4 * opened.to(tl.int64)
        tl.store(entry, token, opens)
        tl.store(entry + 1, token + 1, closes)
        tl.store(entry + 2, tl.where(opens_row, row, -1), opens)
        tl.store(entry + 3, tl.where(closes_row, row, -1), closes)
    start_table(spans, count)
