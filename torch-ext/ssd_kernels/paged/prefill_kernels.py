"""Lists the spans of a prefill's sweeps, and moves states between the pool and a float32 workspace.

Each column of checkpoints cuts a piece at the last block's end before its position. A *main* sweep goes from one cut
to the next, so the outputs have the bits of a scan with no cuts. A *side* sweep goes on from the cut to the position.

spans: (1 + 2·columns, sequences + 1, 4): main and side tables in turn, as in common/spans_kernels.py. If `staged`,
       their slots are the workspace's, which has one for each sequence.
moves: (2 + columns, sequences): the slots to start from, to end in, and of each column of checkpoints. -1 is none.
"""

import triton
import triton.language as tl

from ..common import routes as recurrence
from ..common.spans_kernels import start_table
from ..runtime.triton_math import load_any, store_any
from . import pieces_kernels as pieces

BLOCK = tl.constexpr(recurrence.BLOCK)


@triton.jit
def ssd_prefill_plan(
    spans: tl.tensor, moves: tl.tensor, out: tl.tensor, has_state: tl.tensor,
    offsets: tl.tensor, slots: tl.tensor, counts: tl.tensor, targets: tl.tensor,
    slots_row: tl.tensor, slots_column: tl.tensor,
    lists: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, pool: tl.tensor, padding: tl.tensor,
    targets_row: tl.tensor, targets_column: tl.tensor, target_columns: tl.tensor,
    token_words: tl.tensor, staged: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    piece, lane = tl.program_id(0), tl.arange(0, TILE)
    listed = piece < sequences
    start, count = pieces.bounds(offsets, lists, piece, sequences, tokens)
    end = start + count
    for first in range(0, tl.where(piece > sequences, 0, piece), TILE):  # spans must be in order
        start = tl.maximum(start, tl.max(pieces.offset_at(offsets, lists, first + lane, first + lane < piece, tokens)))
    end = tl.maximum(tl.where(count > 0, end, 0), start)

    slot = pieces.slot_at(slots, lists, pieces.SLOT_WORDS, piece * slots_row, listed, padding)
    served = (slot >= 0) & (slot < pool) & (end > start)
    for column in range(target_columns):
        served &= _checkpoint(targets, lists, piece * targets_row + column * targets_column, listed, padding) < pool
    if not served:
        filler = tl.where(slot < 0, 0, -1)  # zero or NaN, in every dtype
        for token in range(start, end):
            for first in range(0, token_words, TILE):
                tl.store(
                    out + tl.cast(token, tl.int64) * token_words + first + lane, filler, first + lane < token_words
                )
        end = start
    if not listed:
        return

    goes_on = served & ~pieces.is_fresh(has_state, piece, listed)
    tl.store(moves + piece, tl.where(goes_on, slot, -1).to(tl.int32))
    tl.store(moves + sequences + piece, tl.where(served, slot, -1).to(tl.int32))
    own = tl.where(served, tl.where(staged != 0, piece, slot), -1).to(tl.int32)
    source, cut, position, table = tl.where(goes_on, own, -1), start, start, 4 * (sequences.to(tl.int64) + 1)
    for column in range(target_columns):
        target = _checkpoint(targets, lists, piece * targets_row + column * targets_column, served, padding)
        wanted = pieces.count_at(counts, lists, piece.to(tl.int64) * target_columns + column, target >= 0)
        position = tl.maximum(position, start + tl.minimum(tl.maximum(wanted, 0), end - start).to(tl.int32))
        following, side = start + (position - start) // BLOCK * BLOCK, tl.where(target >= 0, own, -1)
        _span(spans + 2 * column * table, piece, sequences, cut, following, source, own)
        stop = tl.where(target >= 0, position, following)
        _span(spans + (2 * column + 1) * table, piece, sequences, following, stop, side, side)
        tl.store(moves + (2 + column) * sequences.to(tl.int64) + piece, tl.maximum(target, -1).to(tl.int32))
        source, cut = own, following
    _span(spans + 2 * target_columns * table, piece, sequences, cut, end, source, own)


@triton.jit
def _checkpoint(
    targets: tl.tensor, lists: tl.tensor, entry: tl.tensor, mask: tl.tensor, padding: tl.tensor
) -> tl.tensor:
    return pieces.slot_at(targets, lists, pieces.TARGET_WORDS, entry, mask, padding)


@triton.jit
def _span(
    table: tl.tensor, piece: tl.tensor, sequences: tl.tensor, start: tl.tensor, end: tl.tensor, source: tl.tensor,
    sink: tl.tensor,
) -> None:  # fmt: skip
    fields = start, end, source, sink
    for field in tl.static_range(4):
        tl.store(table + 4 * (piece + 1) + field, fields[field])
    if piece == 0:
        start_table(table, sequences)


@triton.jit
def ssd_prefill_move(
    state: tl.tensor, work: tl.tensor, slots: tl.tensor, state_slot: tl.tensor, size: tl.tensor, code: tl.tensor,
    stores: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of a slot's `size` elements, sequences)."""
    at, sequence = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1)
    slot = tl.load(slots + sequence)
    mask, own = (at < size) & (slot >= 0), work + sequence.to(tl.int64) * size + at
    if stores != 0:
        store_any(state, code, slot * state_slot + at, tl.load(own, mask), mask)
    else:
        tl.store(own, load_any(state, code, slot * state_slot + at, mask), mask)
