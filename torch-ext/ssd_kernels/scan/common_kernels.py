"""Device helpers of the scan's Triton kernels: step sizes, decays and spans."""

import triton
import triton.language as tl

from ..common import routes as shared
from ..runtime.triton_math import LOG2_E, code_at, given, load_any, softplus
from . import routes

BLOCK, CHUNK, TILES, BLOCK_P = map(tl.constexpr, (shared.BLOCK, shared.CHUNK, routes.TILES, shared.BLOCK_P))
MIN_LOG2_DECAY, MIN_RATE, FP16_MAX = map(tl.constexpr, (shared.MIN_LOG2_DECAY, shared.MIN_RATE, routes.FP16_MAX))
DT_DTYPE, A_DTYPE = tl.constexpr(shared.DT_DTYPE), tl.constexpr(shared.A_DTYPE)
D_DTYPE, BIAS_DTYPE = tl.constexpr(shared.D_DTYPE), tl.constexpr(shared.BIAS_DTYPE)
SOFTPLUS, D_PER_CHANNEL, REVERSE = map(tl.constexpr, (shared.SOFTPLUS, shared.D_PER_CHANNEL, shared.REVERSE))

Pair = tuple[tl.tensor, tl.tensor]
Span = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]


@triton.jit
def padded(width: tl.tensor) -> tl.tensor:
    """The width of an operand's rows in memory: the host pads them with zeros to whole vectors."""
    return tl.multiple_of((width + 7) // 8 * 8, 8)


@triton.jit
def activated(value: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return tl.where((flags & SOFTPLUS) != 0, softplus(value), value)


@triton.jit
def read_rate(A: tl.tensor, flags: tl.tensor, head: tl.tensor) -> tl.tensor:
    rate = load_any(A, code_at(flags, A_DTYPE), head, True)
    return tl.where(rate < MIN_RATE, MIN_RATE, rate)


@triton.jit
def log2_decays(step: tl.tensor, rate: tl.tensor) -> tl.tensor:
    log2_decay = step * (rate * LOG2_E)
    return tl.where(log2_decay < MIN_LOG2_DECAY, MIN_LOG2_DECAY, log2_decay)


@triton.jit
def log2_decay_between(
    sums: tl.tensor, plane: tl.tensor, later: tl.tensor, earlier: tl.tensor, end: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """c[later] - c[earlier] from one head's plane 1 of `decays`. Tokens from `end` on read as the last one."""
    later, earlier = tl.minimum(later, end - 1), tl.minimum(earlier, end - 1)
    difference = tl.load(sums + later) - tl.load(sums + earlier)
    if dtype == tl.float32:
        difference += tl.load(sums + plane + later) - tl.load(sums + plane + earlier)
    return difference


@triton.jit
def log2_decay_through(
    sums: tl.tensor, plane: tl.tensor, token: tl.tensor, end: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """c[token], read likewise."""
    value = tl.load(sums + tl.minimum(token, end - 1))
    if dtype == tl.float32:
        value += tl.load(sums + plane + tl.minimum(token, end - 1))
    return value


@triton.jit
def span_count(spans: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return tl.load(spans, given(spans), other=batch)


@triton.jit
def read_span(spans: tl.tensor, index: tl.tensor, length: tl.tensor) -> "Span":
    """(start, end, initial slot, final slot), as in common/spans_kernels.py. With no table, span i is row i."""
    entry, listed = spans + 4 * (index.to(tl.int64) + 1), given(spans)
    return (
        tl.load(entry, listed, other=index * length),
        tl.load(entry + 1, listed, other=(index + 1) * length),
        tl.load(entry + 2, listed, other=index),
        tl.load(entry + 3, listed, other=index),
    )


@triton.jit
def span_index(spans: tl.tensor, token: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The last span that starts no later than a token, or else 0."""
    low = token // length
    if given(spans):
        low, high = low * 0, tl.load(spans)
        while high - low > 1:
            middle = low + (high - low) // 2
            before = tl.load(spans + 4 * (middle.to(tl.int64) + 1)) <= token
            low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low


@triton.jit
def span_at(spans: tl.tensor, token: tl.tensor, length: tl.tensor) -> "Span":
    """The span that holds a token."""
    return read_span(spans, span_index(spans, token, length), length)


@triton.jit
def chunks_in(chunk: tl.tensor, spans: tl.tensor, batch: tl.tensor, length: tl.tensor) -> "Pair":
    """(first, limit) for walking the spans' chunks that begin inside this chunk of the whole batch.

    A span's chunks are counted from its own start and tile the tokens, so each begins where the last ends.
    Giving them to programs by the batch's chunks keeps the grid independent of the spans, which only the GPU knows.
    """
    token = chunk * CHUNK
    start, end, _, _ = span_at(spans, token, length)
    return tl.minimum(start + tl.cdiv(token - start, CHUNK) * CHUNK, end), tl.minimum(token + CHUNK, batch * length)


@triton.jit
def checkpoint_slot(token: tl.tensor) -> tl.tensor:
    """Where the state before a token is kept. Boundaries inside spans are at least CHUNK apart."""
    return token // CHUNK - 1


@triton.jit
def overlap_row(first: tl.tensor, start: tl.tensor, opening: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`overlaps` has a row for each chunk of the batch, and then one for each initial state."""
    return tl.where(first == start, tl.cdiv(tokens, CHUNK) + opening, checkpoint_slot(first))


@triton.jit
def state_at(
    boundary: tl.tensor,
    edge: tl.tensor,
    slot: tl.tensor,
    checkpoints: tl.tensor,
    edge_states: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
) -> "Pair":
    """The state at a chunk's boundary, and whether there is one. At its span's `edge` it is edge_states[slot]."""
    size = heads.to(tl.int64) * width * depth
    if boundary == edge:
        state, exists = edge_states + slot * size, given(edge_states) & (slot >= 0)
    else:
        state, exists = checkpoints + checkpoint_slot(boundary) * size, boundary != edge
    return state, exists


@triton.jit
def scale_at(
    boundary: tl.tensor,
    edge: tl.tensor,
    slot: tl.tensor,
    checkpoint_scales: tl.tensor,
    edge_scales: tl.tensor,
    heads: tl.tensor,
    head: tl.tensor,
) -> tl.tensor:
    """What one head of `state_at`'s fp16 state stands for a multiple of. See rescale_kernel.py."""
    scales, exists = state_at(boundary, edge, slot, checkpoint_scales, edge_scales, heads, 1, 1)
    return tl.load(scales + head, exists, other=1.0)


@triton.jit
def fp16_scale(top: tl.tensor) -> "Pair":
    """A power of two, and its inverse. It is 1, or else brings a magnitude beyond fp16's range into [2**14, 2**15)."""
    exponent = tl.where(top > FP16_MAX, (top.to(tl.int32, bitcast=True) >> 23) - (127 + 14), 0)
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True), ((127 - exponent) << 23).to(tl.float32, bitcast=True)
