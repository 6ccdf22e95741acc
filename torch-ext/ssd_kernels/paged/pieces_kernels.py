"""Finds a program's *piece*: the new tokens of one sequence, which are a range of `offsets`, or else one token.

With offsets, two more pieces hold the tokens after the last and before the first. They have no slot.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import code_at, given, load_integers
from . import routes

OFFSET_WORDS, SLOT_WORDS = tl.constexpr(routes.OFFSET_WORDS), tl.constexpr(routes.SLOT_WORDS)
COUNT_WORDS, TARGET_WORDS = tl.constexpr(routes.COUNT_WORDS), tl.constexpr(routes.TARGET_WORDS)


@triton.jit
def offset_at(offsets: tl.tensor, lists: tl.tensor, index: tl.tensor, mask: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    offset = load_integers(offsets, index, mask, code_at(lists, OFFSET_WORDS))
    return tl.minimum(tl.maximum(offset, 0), tokens).to(tl.int32)


@triton.jit
def bounds(
    offsets: tl.tensor, lists: tl.tensor, piece: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> "tuple[tl.tensor, tl.tensor]":
    """The first token and the count. They lie within the call's tokens, whatever the offsets hold."""
    start, count = piece, piece * 0 + 1
    if given(offsets):
        start = offset_at(offsets, lists, piece, piece <= sequences, tokens)
        end = offset_at(offsets, lists, tl.where(piece > sequences, 0, piece + 1), piece != sequences, tokens)
        count = tl.maximum(tl.where(piece == sequences, tokens, end) - start, 0)
    return start, count


@triton.jit
def slot_at(
    table: tl.tensor, lists: tl.tensor, WORDS: tl.constexpr, index: tl.tensor, mask: tl.tensor, padding: tl.tensor
) -> tl.tensor:
    """In 64 bits. It is negative if the entry is masked or names no slot."""
    slot = load_integers(table, index, mask, code_at(lists, WORDS))
    return tl.where(mask & (slot != padding), slot, -1)


@triton.jit
def count_at(counts: tl.tensor, lists: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_integers(counts, index, mask, code_at(lists, COUNT_WORDS))


@triton.jit
def is_fresh(has_state: tl.tensor, piece: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(has_state + piece, given(has_state) & mask, other=1) == 0
