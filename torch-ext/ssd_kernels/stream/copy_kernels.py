"""Fills the workspace of plan_kernel.py before the sweeps, and empties it after. A program takes one piece and head.

work_x, work_z, work_out: (tokens, heads, width). work_B, work_C: (tokens, groups, depth). work_dt: (tokens, heads).
All but dt are moved as 32-bit words. A group's first head moves its B and C.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import given, load_any, program_id
from . import routes
from .plan_kernel import BLOCK, PIECE_WORDS, REFUSED, cuts

IS_ROUNDED_AT = tl.constexpr(routes.IS_ROUNDED_AT)


@triton.jit
def ssd_stream_gather(
    x: tl.tensor, x_row: tl.tensor, x_token: tl.tensor, x_head: tl.tensor,
    B: tl.tensor, B_row: tl.tensor, B_token: tl.tensor, B_head: tl.tensor,
    C: tl.tensor, C_row: tl.tensor, C_token: tl.tensor, C_head: tl.tensor,
    z: tl.tensor, z_row: tl.tensor, z_token: tl.tensor, z_head: tl.tensor,
    dt: tl.tensor, dt_row: tl.tensor, dt_token: tl.tensor, dt_head: tl.tensor, dt_code: tl.tensor, length: tl.tensor,
    work_C: tl.tensor, work_z: tl.tensor,
    kept_x: tl.tensor, kept_B: tl.tensor, work_x: tl.tensor, work_B: tl.tensor, kept_dt: tl.tensor, work_dt: tl.tensor,
    kept_x_slot: tl.tensor, kept_B_slot: tl.tensor, kept_dt_slot: tl.tensor,
    pieces: tl.tensor, rows: tl.tensor, window: tl.tensor, heads: tl.tensor, groups: tl.tensor,
    width: tl.tensor, depth: tl.tensor, first_program: tl.tensor, ROWS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    program = program_id(first_program)
    head, entry = program % heads, pieces + PIECE_WORDS * (program // heads).to(tl.int64)
    group, leads = head // (heads // groups), head % (heads // groups) == 0
    start, count, slot, base = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2).to(tl.int64), tl.load(entry + 3)
    first_row, held = tl.load(entry + 4), tl.load(entry + 5)
    filled, closed, end = cuts(held, tl.load(entry + 6), count, window)
    # The last piece has no rows, and before it the next one's first row says whether this one has any.
    size = tl.load(entry + PIECE_WORDS + 3, slot >= 0, other=base) - base
    row = start // length
    kept_x, kept_B, kept_dt = kept_x + slot * kept_x_slot, kept_B + slot * kept_B_slot, kept_dt + slot * kept_dt_slot
    for first in range(0, size, ROWS):
        i = first + tl.arange(0, ROWS)
        offset, live, to = tl.where(i < filled, i, i - filled + closed), i < size, (base + i).to(tl.int64)
        is_held, is_new = offset < held, (offset >= held) & (offset < end)
        ring, token = (first_row + offset) % rows, start - row * length + offset - held

        at, kept_at = to * heads + head, (head * rows + ring).to(tl.int64)
        step = load_any(dt, dt_code, row * dt_row + token * dt_token + head * dt_head, is_new)
        tl.store(work_dt + at, tl.where(is_held, tl.load(kept_dt + kept_at, is_held), step), live)
        new = x + row * x_row + head * x_head + token * x_token
        _merge(work_x + at * width, live, new, is_new, kept_x + kept_at * width, is_held, width, WORDS)
        if given(z):
            _copy(work_z + at * width, live, z + row * z_row + head * z_head + token * z_token, is_new, width, WORDS)
        if leads:
            place, kept_place = (to * groups + group) * depth, (group * rows + ring).to(tl.int64) * depth
            keys = B + row * B_row + group * B_head + token * B_token
            _merge(work_B + place, live, keys, is_new, kept_B + kept_place, is_held, depth, WORDS)
            _copy(work_C + place, live, C + row * C_row + group * C_head + token * C_token, is_new, depth, WORDS)


@triton.jit
def ssd_stream_scatter(
    out: tl.tensor, work_out: tl.tensor, marks: tl.tensor, marks_slot: tl.tensor, record_words: tl.tensor,
    parts: tl.tensor, shortest: tl.tensor,
    kept_x: tl.tensor, kept_B: tl.tensor, work_x: tl.tensor, work_B: tl.tensor, kept_dt: tl.tensor, work_dt: tl.tensor,
    kept_x_slot: tl.tensor, kept_B_slot: tl.tensor, kept_dt_slot: tl.tensor,
    pieces: tl.tensor, rows: tl.tensor, window: tl.tensor, heads: tl.tensor, groups: tl.tensor,
    width: tl.tensor, depth: tl.tensor, first_program: tl.tensor, ROWS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    program = program_id(first_program)
    head, entry = program % heads, pieces + PIECE_WORDS * (program // heads).to(tl.int64)
    group, leads = head // (heads // groups), head % (heads // groups) == 0
    start, count, slot, base = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2).to(tl.int64), tl.load(entry + 3)
    if count < shortest:
        return
    if slot < 0:
        filler = tl.where(slot == REFUSED, -1, 0)  # NaN or zero, in every dtype
        for first in range(0, count, ROWS):
            token = first + tl.arange(0, ROWS)
            row = out + ((start + token).to(tl.int64) * heads + head) * width
            for column in range(0, width, WORDS):
                word = column + tl.arange(0, WORDS)
                tl.store(row[:, None] + word[None, :], filler, (token < count)[:, None] & (word < width)[None, :])
        return

    first_row, held, reach = tl.load(entry + 4), tl.load(entry + 5), tl.load(entry + 6)
    filled, closed, end = cuts(held, reach, count, window)
    blocks = tl.load(entry + 7) + closed // BLOCK
    mark = (first_row + closed) % rows, end - closed, tl.maximum(reach, end) - closed, blocks
    for part in range(parts):
        record = marks + slot * marks_slot + (head * parts + part).to(tl.int64) * record_words
        for field in tl.static_range(4):
            tl.store(record + field, mark[field])
        tl.store(record + IS_ROUNDED_AT, 0)

    kept_x, kept_B, kept_dt = kept_x + slot * kept_x_slot, kept_B + slot * kept_B_slot, kept_dt + slot * kept_dt_slot
    for first in range(0, filled + end - closed, ROWS):
        i = first + tl.arange(0, ROWS)
        offset, source = tl.where(i < filled, i, i - filled + closed), (base + i).to(tl.int64)
        is_new = (offset >= held) & (offset < end)
        stays, ring = is_new & (offset >= closed), (first_row + offset) % rows

        at, kept_at = source * heads + head, (head * rows + ring).to(tl.int64)
        to = out + ((start + offset - held).to(tl.int64) * heads + head) * width
        _copy(to, is_new, work_out + at * width, is_new, width, WORDS)
        tl.store(kept_dt + kept_at, tl.load(work_dt + at, stays), stays)
        _copy(kept_x + kept_at * width, stays, work_x + at * width, stays, width, WORDS)
        if leads:
            keys = kept_B + (group * rows + ring).to(tl.int64) * depth
            _copy(keys, stays, work_B + (source * groups + group) * depth, stays, depth, WORDS)


@triton.jit
def _load(rows: tl.tensor, present: tl.tensor, word: tl.tensor, words: tl.tensor) -> tl.tensor:
    return tl.load(rows[:, None] + word[None, :], present[:, None] & (word < words)[None, :], other=0)


@triton.jit
def _copy(
    to: tl.tensor, wanted: tl.tensor, source: tl.tensor, present: tl.tensor, words: tl.tensor, WORDS: tl.constexpr
) -> None:
    """Writes the wanted rows, with zeros where the source has none."""
    for column in range(0, words, WORDS):
        word = column + tl.arange(0, WORDS)
        value = _load(source, present, word, words)
        tl.store(to[:, None] + word[None, :], value, wanted[:, None] & (word < words)[None, :])


@triton.jit
def _merge(
    to: tl.tensor, wanted: tl.tensor, one: tl.tensor, in_one: tl.tensor, other: tl.tensor, in_other: tl.tensor,
    words: tl.tensor, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """The same from two sources, which have no row in common."""
    for column in range(0, words, WORDS):
        word = column + tl.arange(0, WORDS)
        value = _load(one, in_one, word, words) | _load(other, in_other, word, words)
        tl.store(to[:, None] + word[None, :], value, wanted[:, None] & (word < words)[None, :])
