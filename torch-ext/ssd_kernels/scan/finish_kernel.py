"""Backward, last step: the gradients of dt, A, dt_bias and a per-head D.

A token t decays every pair of tokens j < t ≤ i, so the gradient of its log decay is the sum of those pairs:

    both in the chunk       Σ_{i ≥ t} (row sum[i] - Δ[i] · column sum[i])     from pairs_kernel.py
    j before the chunk      Σ_{i ≥ t} crossings[0, i]                         from projections_kernel.py
    i after the chunk       Σ_{j < t} Δ[j] · crossings[1, j]
    both outside            exp(c[last]) · ⟨h, dh⟩                            from pairs_kernel.py

Only the first has terms that cancel, and they come from the same float32 products.
totals: (3, heads, chunks) receives each chunk's share of dA, d(dt_bias) and dD, for totals_kernel.py to add up.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import code_at, given, load_any, program_id, sigmoid, store_any
from . import common_kernels as common
from .common_kernels import BLOCK, BLOCK_P, CHUNK, TILES


@triton.jit
def ssd_finish(
    dt: tl.tensor, A: tl.tensor, bias: tl.tensor, dt_row: tl.tensor, dt_token: tl.tensor, dt_head: tl.tensor,
    dt_min: tl.tensor, dt_max: tl.tensor,
    initial: tl.tensor, d_final: tl.tensor,
    states_scale: tl.tensor, initial_scale: tl.tensor, d_states_scale: tl.tensor, d_final_scale: tl.tensor,
    decays: tl.tensor, self_scores: tl.tensor, sums: tl.tensor, crossings: tl.tensor, overlaps: tl.tensor,
    totals: tl.tensor, d_dt: tl.tensor,
    spans: tl.tensor, batch: tl.tensor, length: tl.tensor, heads: tl.tensor, groups: tl.tensor,
    headdim: tl.tensor, dstate: tl.tensor, slices: tl.tensor, flags: tl.tensor, first_program: tl.tensor,
) -> None:  # fmt: skip
    program = program_id(first_program)
    head, chunk = program % heads, program // heads
    tokens = (batch * length).to(tl.int64)
    parts = tl.cdiv(headdim, BLOCK_P)
    rate = common.read_rate(A, flags, head)
    shift = load_any(bias, code_at(flags, common.BIAS_DTYPE), head, True)
    t = tl.arange(0, CHUNK)
    d_rate, d_shift, d_skip = (
        tl.zeros((CHUNK,), tl.float32),
        tl.zeros((CHUNK,), tl.float32),
        tl.zeros((CHUNK,), tl.float32),
    )

    first, limit = common.chunks_in(chunk, spans, batch, length)
    while first < limit:
        start, span_end, opening, closing = common.span_at(spans, first, length)
        end = tl.minimum(span_end, first + CHUNK)
        row, token = first // length, first + t
        live = token < end
        follows = live & (t > 0)
        steps, plane = decays + head * tokens, heads * tokens
        step = tl.load(steps + token, live, other=0.0)
        dt_at = row * dt_row + (token - row * length) * dt_token + head * dt_head
        raw = load_any(dt, code_at(flags, common.DT_DTYPE), dt_at, live) + shift

        has_before = (first != start) | (given(initial) & (opening >= 0))
        has_after = (end != span_end) | (given(d_final) & (closing >= 0))
        overlap_at = overlaps + common.overlap_row(first, start, opening, tokens) * heads + head
        overlap = tl.load(overlap_at, has_before & has_after, other=0.0)
        whole = tl.exp2(common.log2_decay_through(steps + plane, plane, end - 1, end, initial.dtype.element_ty))
        if initial.dtype.element_ty == tl.float16:
            whole *= common.scale_at(first, start, opening, states_scale, initial_scale, heads, head)
            overlap *= common.scale_at(end, span_end, closing, d_states_scale, d_final_scale, heads, head)

        rows, columns, diagonal = tl.zeros_like(step), tl.zeros_like(step), tl.zeros_like(step)
        entering, leaving, left_before = tl.zeros_like(step), tl.zeros_like(step), tl.zeros_like(step)
        for head_part in range(head * parts, (head + 1) * parts):
            sums_at = sums + head_part * tokens * (TILES + 2) + token
            for tile in tl.static_range(TILES + 1):
                partial = tl.load(sums_at + tokens * tile, live & (first + (tile - 1) * BLOCK < end), other=0.0)
                rows += tl.where(t >= tile * BLOCK, partial, 0.0)
                columns += tl.where(t >= tile * BLOCK, 0.0, partial)
            diagonal += tl.load(sums_at + tokens * (TILES + 1), live, other=0.0)
            for part in range(head_part * slices, (head_part + 1) * slices):
                entering += tl.load(crossings + part * tokens + token, live & has_before, other=0.0)
                leaving_at = crossings + (heads * parts * slices + part) * tokens + token
                leaving += tl.load(leaving_at, live & has_after, other=0.0)
                left_before += tl.load(leaving_at - 1, follows & has_after, other=0.0)

        d_log_decay = (
            tl.cumsum((rows - step * columns) + entering, 0, reverse=True)
            + tl.cumsum(left_before * tl.load(steps + token - 1, follows, other=0.0), 0)
            + whole * overlap
        )
        # Where the decay is 0, so is this gradient. What was computed is rounding, which A·Δ would magnify.
        d_log_decay = tl.where(live & (common.log2_decays(step, rate) != common.MIN_LOG2_DECAY), d_log_decay, 0.0)
        self_score = tl.load(self_scores + head // (heads // groups) * tokens + token, live, other=0.0)
        unclamped = common.activated(raw, flags)
        slope = tl.where((flags & common.SOFTPLUS) != 0, sigmoid(raw), 1.0)
        # The slope meets A first: where it is 0, a steep A times the decay's gradient may overflow.
        d_raw = (columns + diagonal * self_score + leaving) * slope + (rate * slope) * d_log_decay
        d_raw = tl.where(~live | (unclamped < dt_min) | (unclamped > dt_max), 0.0, d_raw)
        store_any(d_dt, code_at(flags, common.DT_DTYPE), token.to(tl.int64) * heads + head, d_raw, live)
        d_rate += step * d_log_decay
        d_shift += d_raw
        d_skip += diagonal
        first = end

    chunks = tl.cdiv(tokens, CHUNK)
    tl.store(totals + head * chunks + chunk, tl.sum(d_rate))
    tl.store(totals + (heads + head) * chunks + chunk, tl.sum(d_shift))
    tl.store(totals + (2 * heads + head) * chunks + chunk, tl.sum(d_skip))
