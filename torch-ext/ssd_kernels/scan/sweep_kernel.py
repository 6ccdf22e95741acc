"""The fused scan, for any GPU. One program walks one sequence and head, with the state in registers.

For a block of 64 tokens with step sizes Δ, and c the running sum of A·Δ inside the block:

    out[i] = read[i] · (queries[i] · state) + Σ_j mix[i, j] · (queries[i] · keys[j]) · values[j] + D · values[i]
    state  = exp(c[63]) · state + Σ_j write[j] · keys[j] ⊗ values[j]

              values, keys, queries   read                 write                mix[i, j]
    forward   x, B, C                 exp(c)               Δ·exp(c[63] - c)     Δ[j]·exp(c[i] - c[j]), j ≤ i
    reverse   dy, C, B                Δ·exp(c[63] - c)     exp(c)               Δ[i]·exp(c[j] - c[i]), j ≥ i

The reverse sweep visits the blocks last to first. Its `out` is the gradient of x and its state the gradient
of the state. Either sweep leaves its state in `checkpoints`, if given, every CHUNK tokens.

As an operand or a checkpoint, the state is rounded to the inputs' dtype. In fp16, a channel that would overflow is
divided by a power of two first. Its output is multiplied by that again, and a checkpoint's goes to `row_scales`.

A walk is cut into `segments`, each for a program of its own, and no bit depends on that. A segment computes its first
state again, by visits that leave out the output. A sweep with no `out` has only such visits.

values, gate, out: (batch, length, heads, headdim). keys, queries: (batch, length, groups, dstate).
initial, final: float32 (slots, heads, headdim, dstate).
The program holds CHANNELS of headdim, as SLICES tiles of STATES.
Sums over tokens go TERMS at a time, because a product without tensor cores holds all its terms in registers.
Δ and c come from decay_kernel.py.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import code_at, dot, given, load_any, narrow, sigmoid, widen
from . import common_kernels as common
from .common_kernels import BLOCK, CHUNK

_LOG2_SEGMENT_RATIO = tl.constexpr(-0.5)  # of their lengths, if a visit without output takes 0.3 of one with
_TF32_MAX = tl.constexpr((2 - 2**-10) * 2.0**127)


@triton.jit
def ssd_sweep(
    values: tl.tensor, values_row: tl.tensor, values_token: tl.tensor, values_head: tl.tensor,
    keys: tl.tensor, keys_row: tl.tensor, keys_token: tl.tensor, keys_head: tl.tensor,
    queries: tl.tensor, queries_row: tl.tensor, queries_token: tl.tensor, queries_head: tl.tensor,
    gate: tl.tensor, gate_row: tl.tensor, gate_token: tl.tensor, gate_head: tl.tensor,
    out: tl.tensor, decays: tl.tensor,
    initial: tl.tensor, D: tl.tensor, final: tl.tensor, checkpoints: tl.tensor, row_scales: tl.tensor,
    spans: tl.tensor, batch: tl.tensor, length: tl.tensor, heads: tl.tensor, groups: tl.tensor,
    headdim: tl.tensor, dstate: tl.tensor, first_final: tl.tensor, programs: tl.tensor, flags: tl.tensor,
    slot_gap: tl.tensor, segments: tl.tensor,
    CHANNELS: tl.constexpr, STATES: tl.constexpr, SLICES: tl.constexpr, TERMS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = values.dtype.element_ty
    forward, reverse = (flags & common.REVERSE) == 0, (flags & common.REVERSE) != 0
    width, depth, parts = common.padded(headdim), common.padded(dstate), tl.cdiv(headdim, CHANNELS)
    tokens = (batch * length).to(tl.int64)
    n = tl.arange(0, STATES)

    items = common.span_count(spans, batch).to(tl.int64) * heads * parts * segments
    for index in tl.range(tl.program_id(0).to(tl.int64), items, programs, disable_licm=True):
        item, segment = tl.cast(index, tl.int64) // segments, (tl.cast(index, tl.int64) % segments).to(tl.int32)
        head = (item // parts % heads).to(tl.int32)
        group = head // (heads // groups)
        p = (item % parts).to(tl.int32) * CHANNELS + tl.arange(0, CHANNELS)
        start, end, opening, closing = common.read_span(spans, (item // parts // heads).to(tl.int32), length)
        source, sink = tl.where(reverse, closing, opening), tl.where(reverse, opening, closing)
        sink = tl.where(segment == segments - 1, sink, -1)
        row = start // tl.maximum(length, 1)
        steps, plane = decays + head * tokens, heads * tokens

        # Loops over the slices take the first and put it last. Unrolled, they would spill on small GPUs.
        state = ()
        for _ in tl.static_range(SLICES):
            state += (tl.zeros((STATES, CHANNELS), tl.float32),)
        if given(initial) & (source >= 0):
            for s in tl.range(SLICES, disable_licm=True):
                base, at, mask = _state_tile(source, head, s * STATES + n, p, heads, headdim, dstate)
                state = state[1:] + (tl.load(initial + (base + source * slot_gap) + at, mask, other=0.0),)

        skip_at = tl.where((flags & common.D_PER_CHANNEL) != 0, head * headdim + p, head)
        skip = load_any(D, code_at(flags, common.D_DTYPE), skip_at, p < headdim)
        own_values = values + row * (values_row - length * values_token) + head * values_head
        own_gate = gate + row * (gate_row - length * gate_token) + head * gate_head
        own_keys = keys + row * (keys_row - length * keys_token) + group * keys_head
        own_queries = queries + row * (queries_row - length * queries_token) + group * queries_head

        scale, inverse = _scales(state)
        blocks = tl.cdiv(end - start, BLOCK)
        first_own = _cut(blocks, segment, segments)
        for visit in tl.range(_cut(blocks, segment + 1, segments), disable_licm=True):
            first = start + tl.where(reverse, blocks - 1 - visit, visit) * BLOCK
            i, last = first + tl.arange(0, BLOCK), tl.minimum(first + BLOCK, end) - 1

            y, has_output = tl.zeros((BLOCK, CHANNELS), tl.float32), given(out) & (visit >= first_own)
            if has_output:
                for s in tl.range(SLICES, disable_licm=True):
                    if SLICES == 1 or s * STATES < dstate:
                        query = _tile(own_queries, queries_token, i, end, s * STATES + n, depth)
                        y = dot(query, _rounded(state[0], inverse, dtype), y, PRECISION)
                    state = state[1:] + state[:1]
                y *= _weight(steps, plane, i, last, reverse, dtype)[:, None]
                if dtype == tl.float16:
                    y *= scale[None, :]

                for piece in tl.range(0, BLOCK, TERMS, disable_licm=True):
                    j = first + piece + tl.arange(0, TERMS)
                    scores = tl.zeros((BLOCK, TERMS), tl.float32)
                    for column in tl.range(0, STATES if SLICES == 1 else depth, STATES, disable_licm=True):
                        columns = tl.multiple_of(column, STATES) + n
                        left = _tile(own_queries, queries_token, i, end, columns, depth)
                        right = _tile(own_keys, keys_token, j, end, columns, depth)
                        scores = dot(left, tl.trans(right), scores, PRECISION)
                    gap = common.log2_decay_between(steps + plane, plane, i[:, None], j[None, :], end, dtype)
                    step_i, step_j = tl.load(steps + i, i < end, other=0.0), tl.load(steps + j, j < end, other=0.0)
                    mix = tl.exp2(tl.where(reverse, -gap, gap)) * tl.where(reverse, step_i[:, None], step_j[None, :])
                    causal = tl.where(reverse, -j, j)[None, :] <= tl.where(reverse, -i, i)[:, None]
                    mixed_in = _tile(own_values, values_token, j, end, p, width)
                    # TF32 would round the largest values to Inf, and 0·Inf spoils earlier tokens.
                    if PRECISION == "tf32x3":
                        finite = tl.abs(mixed_in) < float("inf")
                        mixed_in = tl.where(finite, tl.clamp(mixed_in, -_TF32_MAX, _TF32_MAX), mixed_in)
                    y = dot(narrow(tl.where(causal, scores * mix, 0.0), dtype), mixed_in, y, PRECISION)
                y = tl.fma(widen(_tile(own_values, values_token, i, end, p, width)), skip[None, :], y)

            decay = tl.exp2(common.log2_decay_through(steps + plane, plane, last, end, dtype))
            for s in tl.range(SLICES, disable_licm=True):
                tile = state[0] * decay
                if SLICES == 1 or s * STATES < dstate:
                    for piece in tl.range(0, BLOCK, TERMS, disable_licm=True):
                        k = first + piece + tl.arange(0, TERMS)
                        write = _weight(steps, plane, k, last, forward, dtype)
                        written = narrow(
                            widen(_tile(own_values, values_token, k, end, p, width)) * write[:, None], dtype
                        )
                        key = _tile(own_keys, keys_token, k, end, s * STATES + n, depth)
                        tile = dot(tl.trans(key), written, tile, PRECISION)
                state = state[1:] + (tile,)
            if dtype == tl.float16:
                scale, inverse = _scales(state)

            boundary = tl.where(reverse, first, first + BLOCK)
            if given(checkpoints) & ((boundary - start) % CHUNK == 0) & (visit >= first_own) & (visit < blocks - 1):
                slot = common.checkpoint_slot(boundary)
                if dtype == tl.float16:
                    tl.store(row_scales + (slot.to(tl.int64) * heads + head) * width + p, scale, p < width)
                for s in tl.range(SLICES, disable_licm=True):
                    base, at, mask = _state_tile(slot, head, s * STATES + n, p, heads, width, depth)
                    tl.store(checkpoints + base + at, _rounded(state[0], inverse, dtype), mask)
                    state = state[1:] + state[:1]

            if has_output:
                if given(gate):
                    z = widen(_tile(own_gate, gate_token, i, end, p, width))
                    y *= z * sigmoid(z)
                # The sign of a zero could otherwise depend on later tokens, through their masked products.
                y = tl.where(y == 0, 0.0, y)
                out_at = (i.to(tl.int64) * heads + head)[:, None] * width + p[None, :]
                tl.store(out + out_at, narrow(y, dtype), (i < end)[:, None] & (p < width)[None, :])

        if given(final) & (sink >= first_final):
            for s in tl.range(SLICES, disable_licm=True):
                base, at, mask = _state_tile(sink - first_final, head, s * STATES + n, p, heads, headdim, dstate)
                tl.store(final + (base + sink * slot_gap) + at, state[0], mask)
                state = state[1:] + state[:1]


@triton.jit
def _cut(blocks: tl.tensor, segment: tl.tensor, segments: tl.tensor) -> tl.tensor:
    """The visits before a segment's own. Later segments are shorter, so that all end together."""
    share = (1 - tl.exp2(segment * _LOG2_SEGMENT_RATIO)) / (1 - tl.exp2(segments * _LOG2_SEGMENT_RATIO))
    return tl.where(segment == segments, blocks, (blocks * share).to(tl.int32))


@triton.jit
def _tile(
    operand: tl.tensor, stride: tl.tensor, tokens: tl.tensor, end: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    mask = (tokens < end)[:, None] & (columns < width)[None, :]
    return tl.load(operand + tokens[:, None] * stride + columns[None, :], mask, other=0.0)


@triton.jit
def _weight(
    steps: tl.tensor, plane: tl.tensor, tokens: tl.tensor, last: tl.tensor, until_end: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Δ·exp(c[last] - c), or else exp(c): `read` and `write`, in either order."""
    remaining = common.log2_decay_between(steps + plane, plane, last, tokens, last + 1, dtype)
    elapsed = common.log2_decay_through(steps + plane, plane, tokens, last + 1, dtype)
    step = tl.load(steps + tl.minimum(tokens, last))
    return tl.exp2(tl.where(until_end, remaining, elapsed)) * tl.where(until_end, step, 1.0)


@triton.jit
def _state_tile(
    slot: tl.tensor, head: tl.tensor, n: tl.tensor, p: tl.tensor, heads: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """The 64-bit start, 32-bit offsets and mask of states[slot, head, p, n], transposed."""
    start = (slot.to(tl.int64) * heads + head) * rows * columns
    return start, p[None, :] * columns + n[:, None], (n < columns)[:, None] & (p < rows)[None, :]


@triton.jit
def _scales(state: "tuple[tl.tensor, ...]") -> "common.Pair":
    """Of each channel, and their inverses. Only fp16 uses them."""
    top = tl.abs(state[0])
    for s in tl.static_range(1, len(state)):
        top = tl.maximum(top, tl.abs(state[s]))
    return common.fp16_scale(tl.max(top, 0))


@triton.jit
def _rounded(tile: tl.tensor, inverse: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(tile * inverse[None, :] if dtype == tl.float16 else tile, dtype)
