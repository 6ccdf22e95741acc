"""Joins the pieces that forward_kernel.py has left. A program takes `channels` of one head of one query."""

import triton
import triton.language as tl

from ..runtime.triton_math import given, program_id, store_any
from . import common_kernels as common
from .common_kernels import LOWEST, PIECE


@triton.jit
def attention_combine(
    out: tl.tensor, out_row: tl.tensor, out_token: tl.tensor, out_head: tl.tensor,
    lse: tl.tensor, partial_sums: tl.tensor, partial_totals: tl.tensor,
    pieces: tl.tensor, channels: tl.tensor, code: tl.tensor,
    offsets: tl.tensor, key_starts: tl.tensor, key_ends: tl.tensor,
    offset_words: tl.tensor, start_words: tl.tensor, end_words: tl.tensor, sequences: tl.tensor, queries: tl.tensor,
    capacity: tl.tensor, heads: tl.tensor, group: tl.tensor, width: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    first_program: tl.tensor, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    program, parts = program_id(first_program), tl.cdiv(width, channels)
    part, index = program % parts, program // parts
    head, token, row = index % heads, index // heads % queries, index // heads // queries
    sequence, step = common.find(token, row, offsets, offset_words, sequences, queries, 1, 0)
    _, count = common.queries_of(sequence, offsets, offset_words, sequences, queries)
    _, length = common.keys_of(sequence, key_starts, key_ends, start_words, end_words, sequences, capacity)
    position = length - count + step
    low, high = tl.maximum(position - behind, 0), tl.minimum(position + 1 + ahead, length)

    one, channel = tl.arange(0, 1), part * channels + tl.arange(0, CHANNELS)[None, :]
    is_mine = channel < tl.minimum((part + 1) * channels, width)
    peak, total = tl.full((1,), LOWEST, tl.float32), tl.zeros((1,), tl.float32)
    sums = tl.zeros((1, CHANNELS), tl.float32)
    for piece in range(low // PIECE, tl.where(low < high, tl.cdiv(high, PIECE), 0)):
        at = index * pieces + piece
        totals = partial_totals + 2 * (at * parts + part) + one
        new_sums = tl.load(partial_sums + at * width + channel, is_mine, other=0.0)
        peak, total, sums = common.joined(peak, total, sums, tl.load(totals), tl.load(totals + 1), new_sums)
    result, logarithm = common.finished(peak, total, sums)
    store_any(out, code, row * out_row + token * out_token + head * out_head + channel, result, is_mine)
    tl.store(lse + (row * heads + head) * queries + token + one, logarithm, given(lse) & (part == 0))
