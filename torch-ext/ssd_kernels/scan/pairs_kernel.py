"""Backward, within a chunk: everything that a pair of tokens j ≤ i of one chunk contributes.

With c the chunk's running sum of A·Δ, for each head:

    P[i, j] = (dy[i] · x[j]) · exp(c[i] - c[j])
    W[i, j] = P[i, j] · (C[i] · B[j])                     for j < i

    d_scores[i, j] = Σ_heads P[i, j] · Δ[j]               the gradient of C·Bᵀ
    row sums Σ_j W[i, j]·Δ[j], column sums Σ_i W[i, j], and dy[i] · x[i]     for finish_kernel.py

A program owns one BLOCK × BLOCK square of a chunk and adds a group's heads in order, so nothing is atomic.
All of it is linear in the channels, so a head is cut into *head parts* of BLOCK_P channels.

decays: from decay_kernel.py. d_scores: (groups, tokens, CHUNK). self_scores, C[i] · B[i]:
(groups, tokens). sums: (head parts, TILES + 2, tokens). Square (r, c) puts its row sums in sums[:, c] and
its column sums in sums[:, r + 1], which cannot collide since c ≤ r. dy · x goes last.

The pairs that straddle a whole chunk need ⟨h, dh⟩, of the state before it and the state's gradient after it. That goes
to `overlaps` for each head, where both exist.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import dot, narrow, program_id, widen
from . import common_kernels as common
from .common_kernels import BLOCK, BLOCK_P, CHUNK, TILES


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, size: tl.tensor) -> tl.tensor:
    STEP: tl.constexpr = 4096
    terms = tl.zeros((STEP,), tl.float32)
    for offset in tl.range(0, size, STEP, num_stages=1):
        at = offset + tl.arange(0, STEP)
        a, b = tl.load(left + at, at < size, other=0.0), tl.load(right + at, at < size, other=0.0)
        terms = tl.fma(widen(a), widen(b), terms)
    return tl.sum(terms)


@triton.jit
def ssd_pairs(
    x: tl.tensor, x_row: tl.tensor, x_token: tl.tensor, x_head: tl.tensor,
    dy: tl.tensor, dy_row: tl.tensor, dy_token: tl.tensor, dy_head: tl.tensor,
    B: tl.tensor, B_row: tl.tensor, B_token: tl.tensor, B_head: tl.tensor,
    C: tl.tensor, C_row: tl.tensor, C_token: tl.tensor, C_head: tl.tensor,
    states: tl.tensor, initial: tl.tensor, d_states: tl.tensor, d_final: tl.tensor,
    decays: tl.tensor, d_scores: tl.tensor, self_scores: tl.tensor, sums: tl.tensor, overlaps: tl.tensor,
    spans: tl.tensor, batch: tl.tensor, length: tl.tensor, heads: tl.tensor, groups: tl.tensor,
    headdim: tl.tensor, dstate: tl.tensor, first_program: tl.tensor,
    TERMS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    SQUARES: tl.constexpr = TILES * (TILES + 1) // 2
    dtype: tl.constexpr = x.dtype.element_ty
    program = program_id(first_program)
    r, c = program * 0, program % SQUARES
    square = c
    while c > r:
        r, c = r + 1, c - r - 1
    group, chunk = program // SQUARES % groups, program // SQUARES // groups
    tokens = (batch * length).to(tl.int64)
    width, depth, parts = common.padded(headdim), common.padded(dstate), tl.cdiv(headdim, BLOCK_P)
    per_group = heads // groups * parts
    k = tl.arange(0, TERMS)

    # In one loop with the squares, AMD's code would reach the sum's barrier with an LDS read in flight.
    first, limit = common.chunks_in(chunk, spans, batch, length)
    while first < limit:
        start, span_end, opening, closing = common.span_at(spans, first, length)
        end = tl.minimum(span_end, first + CHUNK)
        h, has_h = common.state_at(first, start, opening, states, initial, heads, width, depth)
        dh, has_dh = common.state_at(end, span_end, closing, d_states, d_final, heads, width, depth)
        sharers, size = heads // groups, (width * depth).to(tl.int64)
        for own in range(group * sharers + square, (group + (has_h & has_dh).to(tl.int32)) * sharers, SQUARES):
            overlap = _dot(h + own * size, dh + own * size, width * depth)
            tl.store(overlaps + common.overlap_row(first, start, opening, tokens) * heads + own, overlap)
        first = end

    first, limit = common.chunks_in(chunk, spans, batch, length)
    while first < limit:
        _, end, _, _ = common.span_at(spans, first, length)
        end = tl.minimum(end, first + CHUNK)
        if first + r * BLOCK < end:
            row = first // length
            i, j = first + r * BLOCK + tl.arange(0, BLOCK), first + c * BLOCK + tl.arange(0, BLOCK)
            live_i, live_j = i < end, j < end
            in_row_i, in_row_j = (i - row * length)[:, None], (j - row * length)[:, None]

            scores = tl.zeros((BLOCK, BLOCK), tl.float32)
            C_at = C + row * C_row + group * C_head + in_row_i * C_token + k[None, :]
            B_at = B + row * B_row + group * B_head + in_row_j * B_token + k[None, :]
            for n in tl.range(0, depth, TERMS, num_stages=1):
                C_tile = tl.load(C_at + n, live_i[:, None] & (n + k < depth)[None, :], other=0.0)
                B_tile = tl.load(B_at + n, live_j[:, None] & (n + k < depth)[None, :], other=0.0)
                scores = dot(C_tile, tl.trans(B_tile), scores, PRECISION)
            same = i[:, None] == j[None, :]
            if r == c:
                tl.store(self_scores + group * tokens + i, tl.sum(tl.where(same, scores, 0.0), 1), live_i)
            # Left in, a token's pair with itself would cancel between the two sums and leave its rounding.
            scores = tl.where(i[:, None] > j[None, :], scores, 0.0)

            total = tl.zeros((BLOCK, BLOCK), tl.float32)
            dy_at = dy + row * dy_row + in_row_i * dy_token + k[None, :]
            x_at = x + row * x_row + in_row_j * x_token + k[None, :]
            for head_part in tl.range(group * per_group, (group + 1) * per_group, disable_licm=True):
                head = head_part // parts
                pair = tl.zeros((BLOCK, BLOCK), tl.float32)
                for piece in tl.range(0, BLOCK_P, TERMS, num_stages=1):
                    p = head_part % parts * BLOCK_P + piece
                    inside = (p + k < width)[None, :]
                    dy_tile = tl.load(dy_at + (head * dy_head + p), live_i[:, None] & inside, other=0.0)
                    x_tile = tl.load(x_at + (head * x_head + p), live_j[:, None] & inside, other=0.0)
                    pair = dot(dy_tile, tl.trans(x_tile), pair, PRECISION)

                steps, plane = decays + head * tokens, heads * tokens
                step = tl.load(steps + j, live_j, other=0.0)
                gap = common.log2_decay_between(steps + plane, plane, i[:, None], j[None, :], end, dtype)
                sums_at = sums + head_part * tokens * (TILES + 2)
                if r == c:
                    tl.store(sums_at + tokens * (TILES + 1) + i, tl.sum(tl.where(same, pair, 0.0), 1), live_i)
                pair = tl.where(i[:, None] >= j[None, :], pair * tl.exp2(gap), 0.0)
                total = tl.fma(pair, step[None, :], total)
                pair *= scores
                tl.store(sums_at + c * tokens + i, tl.sum(pair * step[None, :], 1), live_i)
                tl.store(sums_at + (r + 1) * tokens + j, tl.sum(pair, 0), live_j)

            at = (group * tokens + i)[:, None] * CHUNK + (c * BLOCK + tl.arange(0, BLOCK))[None, :]
            tl.store(d_scores + at, narrow(total, dtype), live_i[:, None])
        first = end
