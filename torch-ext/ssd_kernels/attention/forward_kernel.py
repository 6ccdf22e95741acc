"""Attention's forward pass. With s[j] = scale·log2(e)·(q · k[j]), over the keys j that a query sees:

    out = Σ 2^(s[j] - peak)·v[j] / total        total = Σ 2^(s[j] - peak)        lse = peak + log2(total)

The order of these sums follows the keys' positions alone. Keys come in blocks, and blocks in pieces of PIECE keys, both
counted from the sequence's first key. Each piece starts its own peak, total and sums, which its blocks update in
ascending order. Pieces are then joined in ascending order, here or by combine_kernel.py. A block or piece that a query
does not see multiplies its sums by 1 and adds 0, so it does not matter which other queries share its tile.

A tile's rows are the `pack` heads of each of its tokens. A program computes CHANNELS of their output.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import dot, given, narrow, program_id, widen
from . import common_kernels as common
from .common_kernels import LOWEST, PIECE

_TF32_INF = tl.constexpr(2.0**128 - 2.0**116)  # the least float32 that TF32 rounds to Inf


@triton.jit
def attention_forward(
    q: tl.tensor, q_row: tl.tensor, q_token: tl.tensor, q_head: tl.tensor,
    k: tl.tensor, k_row: tl.tensor, k_token: tl.tensor, k_head: tl.tensor,
    v: tl.tensor, v_row: tl.tensor, v_token: tl.tensor, v_head: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_token: tl.tensor, out_head: tl.tensor,
    lse: tl.tensor, partial_sums: tl.tensor, partial_totals: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, table_words: tl.tensor, page_size: tl.tensor, page_count: tl.tensor,
    pack: tl.tensor, pieces: tl.tensor, scale: tl.tensor,
    offsets: tl.tensor, key_starts: tl.tensor, key_ends: tl.tensor,
    offset_words: tl.tensor, start_words: tl.tensor, end_words: tl.tensor, sequences: tl.tensor, queries: tl.tensor,
    capacity: tl.tensor, heads: tl.tensor, group: tl.tensor, width: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    tracks: tl.tensor, slots: tl.tensor, first_program: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, TERMS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = q.dtype.element_ty
    program, parts, size, packs = program_id(first_program), tl.cdiv(width, CHANNELS), ROWS // pack, heads // pack
    part, item = program % parts, program // parts
    track, own_piece = item // slots % tracks, item // slots // tracks
    row, first_head = track // packs, track % packs * pack
    sequence, slot = common.find(slots - 1 - item % slots, row, offsets, offset_words, sequences, queries, size, 1)
    start, count = common.queries_of(sequence, offsets, offset_words, sequences, queries)
    key_start, length = common.keys_of(sequence, key_starts, key_ends, start_words, end_words, sequences, capacity)
    tokens, first = tl.minimum(count - slot * size, size), length - count + slot * size
    low, high = tl.maximum(first - behind, 0), tl.minimum(first + tokens + ahead, length)
    if pieces > 1:
        low, high = tl.maximum(low, own_piece * PIECE), tl.minimum(high, (own_piece + 1) * PIECE)
    if (tokens <= 0) | ((pieces > 1) & (low >= high)):
        return

    step, head = tl.arange(0, ROWS) // pack, first_head + tl.arange(0, ROWS) % pack
    token, is_live, channel = start + slot * size + step, step < tokens, part * CHANNELS + tl.arange(0, CHANNELS)
    q += row * q_row + token * q_token + head * q_head
    k += first_head // group * k_head
    v += first_head // group * v_head
    peak, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    for piece in range(low // PIECE * PIECE, high, PIECE):
        new_peak, new_total, new_sums = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros_like(total), tl.zeros_like(sums)
        for block in range(tl.maximum(low // KEYS * KEYS, piece), tl.minimum(high, piece + PIECE), KEYS):
            key = block + tl.arange(0, KEYS)
            is_needed = (key >= low) & (key < high)
            page, place = row + tl.zeros_like(key), key_start + key
            if table_words != 0:
                entry = sequence * table_stride + key // page_size
                page, place = common.clamped(table, table_words, entry, is_needed, page_count - 1), key % page_size
            keys_at, values_at = k + page * k_row + place * k_token, v + page * v_row + place * v_token
            scores = common.inner_products(q, is_live, keys_at, is_needed, width, TERMS, PRECISION)
            is_loaded = is_needed[:, None] & (channel < width)[None, :]
            values = tl.load(values_at[:, None] + channel[None, :], is_loaded, other=0.0)
            if (block < first + tokens - 1 - behind) | (block + KEYS > tl.minimum(first + 1 + ahead, length)):
                # A weight of 0 would not hide an Inf or NaN. In the key's scores, it can be masked.
                is_spoiled = common.exceeds(widen(values), _TF32_INF if PRECISION == "tf32x3" else float("inf"))
                values = tl.where(is_spoiled[:, None], tl.zeros_like(values), values)
                distance = key[None, :] - (first + step)[:, None]
                is_seen = (distance >= -behind) & (distance <= ahead) & (key < length)[None, :]
                scores = tl.where(is_seen, tl.where(is_spoiled[None, :], float("nan"), scores), float("-inf"))
            before, new_peak = new_peak, tl.maximum(new_peak, tl.max(scores, 1) * scale)
            kept, weights = tl.exp2(before - new_peak), tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
            new_total = tl.fma(new_total, kept, tl.sum(weights, 1))
            new_sums = dot(narrow(weights, dtype), values, new_sums * kept[:, None], PRECISION)
        peak, total, sums = common.joined(peak, total, sums, new_peak, new_total, new_sums)

    is_stored = is_live[:, None] & (channel < width)[None, :]
    if pieces > 1:
        at = ((row * queries + token) * heads + head) * pieces + own_piece
        tl.store(partial_sums + (at * width)[:, None] + channel[None, :], sums, is_stored)
        tl.store(partial_totals + 2 * (at * parts + part), peak, is_live)
        tl.store(partial_totals + 2 * (at * parts + part) + 1, total, is_live)
    else:
        result, logarithm = common.finished(peak, total, sums)
        out_at = out + row * out_row + token * out_token + head * out_head
        tl.store(out_at[:, None] + channel[None, :], narrow(result, dtype), is_stored)
        tl.store(lse + (row * heads + head) * queries + token, logarithm, is_live & (given(lse) & (part == 0)))
