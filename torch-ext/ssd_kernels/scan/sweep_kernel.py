"""The fused scan, for any GPU. One program walks one sequence and head, with the state in registers.

For a block of 64 tokens with step sizes Δ, and c the running sum of A·Δ inside the block:

    out[i] = read[i] · (queries[i] · state) + Σ_j mix[i, j] · (queries[i] · keys[j]) · values[j] + D · values[i]
    state  = exp(c[63]) · state + Σ_j write[j] · keys[j] ⊗ values[j]

              values, keys, queries   read                 write                mix[i, j]
    forward   x, B, C                 exp(c)               Δ·exp(c[63] - c)     Δ[j]·exp(c[i] - c[j]), j ≤ i
    reverse   dy, C, B                Δ·exp(c[63] - c)     exp(c)               Δ[i]·exp(c[j] - c[i]), j ≥ i

The reverse sweep visits the blocks last to first. Its `out` is the gradient of x and its state the gradient
of the state. Either sweep leaves its state in `checkpoints`, if given, every CHUNK tokens.

values, gate, out: (batch, length, heads, headdim). keys, queries: (batch, length, groups, dstate).
States: (slots, heads, headdim, dstate). The program holds CHANNELS of headdim, as SLICES tiles of STATES.
Δ and c come from decay_kernel.py.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import dot, narrow, widen
from . import common_kernels as common
from .common_kernels import BLOCK, CHUNK, given, kind_of, load_any


@triton.jit
def ssd_sweep(
    values: tl.tensor, values_row: tl.tensor, values_token: tl.tensor, values_head: tl.tensor,
    keys: tl.tensor, keys_row: tl.tensor, keys_token: tl.tensor, keys_head: tl.tensor,
    queries: tl.tensor, queries_row: tl.tensor, queries_token: tl.tensor, queries_head: tl.tensor,
    gate: tl.tensor, gate_row: tl.tensor, gate_token: tl.tensor, gate_head: tl.tensor,
    out: tl.tensor, decays: tl.tensor,
    D: tl.tensor, initial: tl.tensor, varlen: tl.tensor, final: tl.tensor, checkpoints: tl.tensor,
    spans: tl.tensor, batch: tl.tensor, length: tl.tensor, heads: tl.tensor, groups: tl.tensor,
    headdim: tl.tensor, dstate: tl.tensor, first_final: tl.tensor, programs: tl.tensor, flags: tl.tensor,
    CHANNELS: tl.constexpr, STATES: tl.constexpr, SLICES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = values.dtype.element_ty
    reverse = (flags & common.REVERSE) != 0
    width, depth, parts = common.padded(headdim), common.padded(dstate), tl.cdiv(headdim, CHANNELS)
    tokens = (batch * length).to(tl.int64)
    t, n = tl.arange(0, BLOCK), tl.arange(0, STATES)

    items = common.span_count(spans, batch).to(tl.int64) * heads * parts
    for item in tl.range(tl.program_id(0).to(tl.int64), items, programs, disable_licm=True):
        item = tl.cast(item, tl.int64)
        head = (item // parts % heads).to(tl.int32)
        group = head // (heads // groups)
        p = (item % parts).to(tl.int32) * CHANNELS + tl.arange(0, CHANNELS)
        start, end, opening, closing = common.read_span(spans, (item // parts // heads).to(tl.int32), length)
        source, sink = tl.where(reverse, closing, opening), tl.where(reverse, opening, closing)
        row = start // tl.maximum(length, 1)
        steps, plane = decays + head * tokens, heads * tokens

        # Loops over the slices take the first and put it last. Unrolled, they would spill on small GPUs.
        state = ()
        for _ in tl.static_range(SLICES):
            state += (tl.zeros((STATES, CHANNELS), tl.float32),)
        if source >= 0:
            for s in tl.range(SLICES, disable_licm=True):
                first_at, present = _state_tile(source, head, s * STATES + n, p, heads, headdim, dstate)
                state = state[1:] + (load_any(initial, kind_of(flags, common.INITIAL_KIND), first_at, present),)

        blocks = tl.cdiv(end - start, BLOCK)
        for visit in tl.range(blocks, disable_licm=True):
            first = start + tl.where(reverse, blocks - 1 - visit, visit) * BLOCK
            i, last = first + t, tl.minimum(first + BLOCK, end) - 1
            live, token = i < end, (i - row * length)[:, None]
            step = tl.load(steps + i, live, other=0.0)
            since_start = tl.exp2(common.log2_decay_through(steps + plane, plane, i, end, dtype))
            until_end = step * tl.exp2(common.log2_decay_between(steps + plane, plane, last, i, end, dtype))
            decay = tl.exp2(common.log2_decay_through(steps + plane, plane, last, end, dtype))
            read, write = tl.where(reverse, until_end, since_start), tl.where(reverse, since_start, until_end)

            inside = live[:, None] & (p < width)[None, :]
            value_at = values + row * values_row + head * values_head + token * values_token + p[None, :]
            value = tl.load(value_at, inside, other=0.0)
            written = narrow(widen(value) * write[:, None], dtype)
            key_at = keys + row * keys_row + group * keys_head + token * keys_token
            query_at = queries + row * queries_row + group * queries_head + token * queries_token

            y = tl.zeros((BLOCK, CHANNELS), tl.float32)
            scores = tl.zeros((BLOCK, BLOCK), tl.float32)
            boundary = tl.where(reverse, first, first + BLOCK)
            keeps = given(checkpoints) & ((boundary - start) % CHUNK == 0) & (visit < blocks - 1)
            for s in tl.range(SLICES, disable_licm=True):
                tile = state[0]
                if SLICES == 1 or s * STATES < dstate:
                    column = (s * STATES + n)[None, :]
                    key = tl.load(key_at + column, live[:, None] & (column < depth), other=0.0)
                    query = tl.load(query_at + column, live[:, None] & (column < depth), other=0.0)
                    scores = dot(query, tl.trans(key), scores, PRECISION)
                    y = dot(query, narrow(tile, dtype), y, PRECISION)
                    tile = dot(tl.trans(key), written, tile * decay, PRECISION)
                    if keeps:
                        slot = common.checkpoint_slot(boundary)
                        kept_at, kept = _state_tile(slot, head, s * STATES + n, p, heads, width, depth)
                        tl.store(checkpoints + kept_at, narrow(tile, dtype), kept)
                state = state[1:] + (tile,)

            if given(out):
                gap = common.log2_decay_between(steps + plane, plane, i[:, None], i[None, :], end, dtype)
                mix = tl.exp2(tl.where(reverse, -gap, gap)) * tl.where(reverse, step[:, None], step[None, :])
                order = tl.where(reverse, -t, t)
                mixed = tl.where(order[None, :] <= order[:, None], scores * mix, 0.0)
                y = dot(narrow(mixed, dtype), value, y * read[:, None], PRECISION)
                skip_at = tl.where((flags & common.D_PER_CHANNEL) != 0, head * headdim + p, head)
                skip = load_any(D, kind_of(flags, common.D_KIND), skip_at, p < headdim)
                # Adding +0 keeps the sign of a zero from depending on later tokens' masked products.
                y = tl.fma(widen(value), skip[None, :], y) + 0.0
                if given(gate):
                    gate_at = gate + row * gate_row + head * gate_head + token * gate_token + p[None, :]
                    z = widen(tl.load(gate_at, inside, other=0.0))
                    y *= z * common.sigmoid(z)
                tl.store(out + (i.to(tl.int64) * heads + head)[:, None] * width + p[None, :], narrow(y, dtype), inside)

        for s in tl.range(SLICES, disable_licm=True):
            if kind_of(flags, common.VARLEN_KIND) != 0:
                last_at, wanted = _state_tile(sink, head, s * STATES + n, p, heads, headdim, dstate)
                common.store_any(varlen, kind_of(flags, common.VARLEN_KIND), last_at, state[0], wanted)
            if given(final):
                last_at, wanted = _state_tile(sink - first_final, head, s * STATES + n, p, heads, headdim, dstate)
                tl.store(final + last_at, state[0], wanted)
            state = state[1:] + state[:1]


@triton.jit
def _state_tile(
    slot: tl.tensor, head: tl.tensor, n: tl.tensor, p: tl.tensor, heads: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> "common.Pair":
    """Offsets and mask of states[slot, head, p, n], transposed. A negative slot masks everything."""
    offsets = (slot.to(tl.int64) * heads + head) * rows * columns + (p[None, :] * columns + n[:, None])
    return offsets, (slot >= 0) & (n < columns)[:, None] & (p < rows)[None, :]
