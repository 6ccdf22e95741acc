"""What attention's Triton kernels share. csrc/attention/sequences.cuh finds sequences in the same way."""

import triton
import triton.language as tl

from ..runtime.triton_math import dot, load_integers
from . import routes

PIECE = tl.constexpr(routes.PIECE)
LOWEST = tl.constexpr(routes.LOWEST)


@triton.jit
def clamped(integers: tl.tensor, words: tl.tensor, index: tl.tensor, mask: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Masked elements are 0, as are all of an absent tensor."""
    return tl.minimum(tl.maximum(load_integers(integers, index, mask, words), 0), high).to(tl.int32)


@triton.jit
def queries_of(
    sequence: tl.tensor, offsets: tl.tensor, words: tl.tensor, sequences: tl.tensor, queries: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Their start and count. Those before the packed sequences are sequence -1, and those after are one more."""
    start = clamped(offsets, words, sequence, sequence >= 0, queries)
    has_end = (sequence < sequences) & (words != 0)
    end = tl.where(has_end, clamped(offsets, words, sequence + 1, has_end, queries), queries)
    return start, tl.maximum(end - start, 0)


@triton.jit
def keys_of(
    sequence: tl.tensor, starts: tl.tensor, ends: tl.tensor, start_words: tl.tensor, end_words: tl.tensor,
    sequences: tl.tensor, capacity: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    exists = (sequence >= 0) & (sequence < sequences)
    start = clamped(starts, start_words, sequence, exists, capacity)
    end = tl.where(end_words != 0, clamped(ends, end_words, sequence, exists, capacity), capacity)
    return start, tl.where(exists, tl.maximum(end - start, 0), 0)


@triton.jit
def find(
    slot: tl.tensor, row: tl.tensor, cuts: tl.tensor, words: tl.tensor, sequences: tl.tensor, limit: tl.tensor,
    size: tl.tensor, SPARE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The sequence that has this slot, and the slot's number in it. With no `words`, sequences are rows.

    The tiles of packed sequence s start at slot cuts[s] // size + s + 1, which leaves room for all of them. With a size
    of 1 and no SPARE slot for each sequence, slots are tokens.
    """
    low, high, first = tl.where(words != 0, -1, row), tl.where(words != 0, sequences, row), slot * 0
    while low < high:
        middle = (low + high + 1) >> 1
        start = clamped(cuts, words, middle, middle >= 0, limit) // size + SPARE * (middle + 1)
        low, first = tl.where(start <= slot, middle, low), tl.where(start <= slot, start, first)
        high = tl.where(start <= slot, high, middle - 1)
    return low, slot - first


@triton.jit
def inner_products(
    left: tl.tensor, has_left: tl.tensor, right: tl.tensor, has_right: tl.tensor, width: tl.tensor,
    TERMS: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of every pair of the rows that `left` and `right` point to."""
    products = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    for first in tl.range(0, width, TERMS, num_stages=1):
        channel = (first + tl.arange(0, TERMS))[None, :]
        a = tl.load(left[:, None] + channel, has_left[:, None] & (channel < width), other=0.0)
        b = tl.load(right[:, None] + channel, has_right[:, None] & (channel < width), other=0.0)
        products = dot(a, tl.trans(b), products, PRECISION)
    return products


@triton.jit
def joined(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, new_peak: tl.tensor, new_total: tl.tensor, new_sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a piece to those before it."""
    joint = tl.maximum(peak, new_peak)
    kept, share = tl.exp2(peak - joint), tl.exp2(new_peak - joint)
    return joint, tl.fma(new_total, share, total * kept), tl.fma(new_sums, share[:, None], sums * kept[:, None])


@triton.jit
def finished(peak: tl.tensor, total: tl.tensor, sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The output and the lse. Hidden keys may have changed the sign of a zero, or an Inf to NaN, so neither is kept."""
    total = tl.where(total == 0, 1.0, total)
    out = tl.fma(sums, (1.0 / total)[:, None], 0.0)
    return tl.where(exceeds(out, float("inf"))[:, None], float("nan"), out), peak + tl.log2(total)


@triton.jit
def exceeds(rows: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Whether each row has a NaN, or a magnitude of at least LIMIT."""
    return tl.max(tl.where(tl.abs(rows) < LIMIT, 0, 1), 1) != 0
