"""Attention's gradients. For query i and a key j that it sees, with s and lse as in forward_kernel.py:

    weight[i, j] = 2^(s[i, j] - lse[i])        slope[i, j] = weight[i, j]·(d_out[i] · v[j] - mean[i])

    dq[i] = scale·Σ_j slope[i, j]·k[j]      dk[j] = scale·Σ_i slope[i, j]·q[i]      dv[j] = Σ_i weight[i, j]·d_out[i]

A program owns CHANNELS of one gradient for a tile of tokens, so nothing is atomic. Its own pair of operands is
(q, d_out), or if `dv` is given, (k, v). It meets the other pair in blocks that are counted from the sequence's start,
and a tile of keys meets the heads of its group in order.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import dot, given, narrow, program_id
from . import common_kernels as common


@triton.jit
def attention_backward(
    own_scored: tl.tensor, own_scored_row: tl.tensor, own_scored_token: tl.tensor, own_scored_head: tl.tensor,
    own_paired: tl.tensor, own_paired_row: tl.tensor, own_paired_token: tl.tensor, own_paired_head: tl.tensor,
    other_scored: tl.tensor, other_scored_row: tl.tensor, other_scored_token: tl.tensor, other_scored_head: tl.tensor,
    other_paired: tl.tensor, other_paired_row: tl.tensor, other_paired_token: tl.tensor, other_paired_head: tl.tensor,
    gradient: tl.tensor, dv: tl.tensor, lse: tl.tensor, means: tl.tensor, scale: tl.tensor, gradient_scale: tl.tensor,
    offsets: tl.tensor, key_starts: tl.tensor, key_ends: tl.tensor,
    offset_words: tl.tensor, start_words: tl.tensor, end_words: tl.tensor, sequences: tl.tensor, queries: tl.tensor,
    capacity: tl.tensor, heads: tl.tensor, group: tl.tensor, width: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    tracks: tl.tensor, slots: tl.tensor, first_program: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, TERMS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = gradient.dtype.element_ty
    program, parts, of_keys = program_id(first_program), tl.cdiv(width, CHANNELS), given(dv)
    part, item = program % parts, program // parts
    track, of_values = item // slots % tracks, item // slots >= tracks
    sharers, tokens = tl.where(of_keys, group, 1), tl.where(of_keys, capacity, queries)
    row, head = track // (heads // sharers), track % (heads // sharers)
    if of_keys:
        cuts, words, slot = key_starts, tl.where(offset_words != 0, start_words, 0), item % slots
    else:
        cuts, words, slot = offsets, offset_words, slots - 1 - item % slots
    sequence, slot = common.find(slot, row, cuts, words, sequences, tokens, ROWS, 1)
    start, count = common.queries_of(sequence, offsets, offset_words, sequences, queries)
    other_start, length = common.keys_of(sequence, key_starts, key_ends, start_words, end_words, sequences, capacity)
    blind = tl.maximum(count - length - ahead, 0)  # left padding, which must not shift the blocks
    start, count, first_head = start + blind, count - blind, head // group
    if of_keys:
        start, count, other_start, length = other_start, length, start, count
        behind, ahead, first_head = ahead, behind, head * group
    live, first = tl.minimum(count - slot * ROWS, ROWS), length - count + slot * ROWS
    low, high = tl.maximum(first - behind, 0), tl.minimum(first + live + ahead, length)
    if (live <= 0) | (low >= high):  # the host has zeroed such gradients
        return

    step, channel = tl.arange(0, ROWS), part * CHANNELS + tl.arange(0, CHANNELS)
    token, is_live = start + slot * ROWS + step, step < live
    own_scored += row * own_scored_row + token * own_scored_token + head * own_scored_head
    own_paired += row * own_paired_row + token * own_paired_token + head * own_paired_head
    at, is_query = (row * heads + head) * queries + token, is_live & ~of_keys
    own_lse, own_mean = tl.load(lse + at, is_query, other=0.0), tl.load(means + at, is_query, other=0.0)
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    blocks = tl.cdiv(high, KEYS) - low // KEYS
    for turn in range(sharers * blocks):
        other_head, place = first_head + turn // blocks, (low // KEYS + turn % blocks) * KEYS + tl.arange(0, KEYS)
        other, exists = other_start + place, place < length
        scored = other_scored + row * other_scored_row + other * other_scored_token + other_head * other_scored_head
        paired = other_paired + row * other_paired_row + other * other_paired_token + other_head * other_paired_head
        other_at = (row * heads + other_head) * queries + other
        logarithm = own_lse[:, None] + tl.load(lse + other_at, exists & of_keys, other=0.0)[None, :]
        scores = common.inner_products(own_scored, is_live, scored, exists, width, TERMS, PRECISION)
        distance = place[None, :] - (first + step)[:, None]
        is_seen = (distance >= -behind) & (distance <= ahead) & exists[None, :]
        factors = tl.where(is_seen, tl.exp2(tl.fma(scores, scale, -logarithm)), 0.0)
        if of_values:
            scored = paired
        else:
            mean = own_mean[:, None] + tl.load(means + other_at, exists & of_keys, other=0.0)[None, :]
            factors *= common.inner_products(own_paired, is_live, paired, exists, width, TERMS, PRECISION) - mean
        terms = tl.load(scored[:, None] + channel[None, :], exists[:, None] & (channel < width)[None, :], other=0.0)
        sums = dot(narrow(factors, dtype), terms, sums, PRECISION)

    if of_values:
        gradient, gradient_scale = dv, tl.full((), 1.0, tl.float32)
    gradient += ((row * tokens + token) * (heads // sharers) + head).to(tl.int64) * width
    result = narrow(tl.fma(sums, gradient_scale, 0.0), dtype)
    tl.store(gradient[:, None] + channel[None, :], result, is_live[:, None] & (channel < width)[None, :])
