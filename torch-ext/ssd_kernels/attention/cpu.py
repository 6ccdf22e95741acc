"""Attention and its gradients in plain PyTorch, for CPU tensors.

A query's bits must not depend on what else is in the call. So a sequence is cut into tiles of queries and blocks of
keys at absolute positions, and every product has the same shapes, with a query in the same row, whatever the tokens.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from .call import Call

TILE, BLOCK = 32, 128  # queries and keys in one product
_LOWEST = torch.finfo(torch.float32).min  # a row's maximum until it has seen a key


class _Sequence(NamedTuple):
    """`queries` and `keys` index the first two axes. Leading queries that see no key are left out."""

    queries: tuple[int, slice]
    keys: tuple[int, slice] | tuple[torch.Tensor, torch.Tensor]
    first: int  # the position of its first query
    length: int  # its keys


def _ranges(starts: torch.Tensor | None, ends: torch.Tensor | None, limit: int, count: int) -> list[tuple[int, int]]:
    lows = [0] * count if starts is None else [min(max(start, 0), limit) for start in starts.tolist()]
    highs = [limit] * count if ends is None else ends.tolist()
    return [(low, min(max(high, low), limit)) for low, high in zip(lows, highs)]


def _sequences(call: Call) -> Iterator[_Sequence]:
    count, offsets, page = call.sequences(), call.key_offsets(), call.k.shape[1]
    starts, ends = (None, None) if call.cu_seqlens is None else (call.cu_seqlens[:-1], call.cu_seqlens[1:])
    key_starts, key_ends = (call.key_starts, call.key_ends) if offsets is None else (offsets[:-1], offsets[1:])
    both = zip(_ranges(starts, ends, call.q.shape[1], count), _ranges(key_starts, key_ends, call.capacity(), count))
    for index, ((start, end), (key_start, key_end)) in enumerate(both):
        length, row = key_end - key_start, index if call.cu_seqlens is None else 0
        start = max(start, end - length - call.reach()[1])
        if start >= end or not length:
            continue
        sequence = _Sequence((row, slice(start, end)), (row, slice(key_start, key_end)), length - end + start, length)
        if call.block_table is not None:
            places = torch.arange(length, device="cpu")
            pages = call.block_table[index, places // page].clamp(0, call.k.shape[0] - 1)
            sequence = sequence._replace(keys=(pages, places % page))
        yield sequence


def _cut(tokens: torch.Tensor, first: int, size: int, key_heads: int) -> torch.Tensor:
    """(tokens, heads, width) from position `first`, as float32 (tiles, key_heads, heads of a group · size, width)."""
    padded = pad(tokens.float(), (0, 0, 0, 0, first % size, -(first + len(tokens)) % size))
    tiles = padded.unflatten(0, (-1, size)).transpose(1, 2)
    return tiles.reshape(len(tiles), key_heads, -1, tokens.shape[2]).clone(memory_format=torch.contiguous_format)


def _joined(tiles: torch.Tensor, first: int, size: int, end: int) -> torch.Tensor:
    """The inverse of `_cut`, for the positions from `first` to before `end`."""
    tokens = tiles.view(len(tiles), -1, size, tiles.shape[3]).transpose(1, 2).flatten(0, 1)
    return tokens[first % size :][: end - first]


def _scores(
    call: Call, sequence: _Sequence, tile: int, q: torch.Tensor, k: torch.Tensor
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor | None]]:
    """For each block that the tile sees: its index, the scaled scores, and which are hidden, if any are."""
    (behind, ahead), start = call.reach(), (sequence.first // TILE + tile) * TILE
    low, high = max(start - behind, 0), min(start + TILE + ahead, sequence.length)
    for block in range(low // BLOCK, (high + BLOCK - 1) // BLOCK):
        scores, hidden, key = torch.bmm(q, k[block].mT).mul_(call.score_scale()), None, block * BLOCK
        if key < start + TILE - 1 - behind or key + BLOCK > min(start + 1 + ahead, sequence.length):
            keys = torch.arange(key, key + BLOCK, device="cpu")
            distance = keys - torch.arange(start, start + TILE, device="cpu")[:, None]
            hidden = ((distance < -behind) | (distance > ahead) | (keys >= sequence.length)).repeat(
                len(q[0]) // TILE, 1
            )
        yield block, scores, hidden


def _attend(call: Call, sequence: _Sequence) -> tuple[torch.Tensor, torch.Tensor]:
    """The sequence's output and the logarithms of its denominators, in tiles."""
    key_heads = call.k.shape[2]
    q = _cut(call.q[sequence.queries], sequence.first, TILE, key_heads)
    k, v = (_cut(each[sequence.keys], 0, BLOCK, key_heads) for each in (call.k, call.v))
    # A weight of 0 would not hide an Inf or NaN in v. Moved into k, it spoils just the scores that can be masked.
    spoiled = ~v.isfinite().all(-1, keepdim=True)
    k.masked_fill_(spoiled, math.nan), v.masked_fill_(spoiled, 0)
    out, lse = torch.zeros_like(q), torch.empty_like(q[..., :1])
    for tile, sums in enumerate(out):
        peak, total = torch.full_like(lse[0], _LOWEST), torch.zeros_like(lse[0])
        for block, scores, hidden in _scores(call, sequence, tile, q[tile], k):
            if hidden is not None:
                scores.masked_fill_(hidden, -math.inf)
            before, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            kept, weights = (before - peak).exp_(), scores.sub_(peak).exp_()
            total.mul_(kept).add_(weights.sum(-1, keepdim=True))
            sums.mul_(kept).add_(torch.bmm(weights, v[block]))
        total.masked_fill_(total == 0, 1)
        sums.div_(total).add_(0.0)  # a hidden block may have turned -0 into +0
        lse[tile] = total.log_().add_(peak).div_(math.log(2))
    return out, lse


def forward(call: Call) -> list[torch.Tensor]:
    batch, queries, heads, _ = call.q.shape
    out, lse = call.q.new_zeros(call.q.shape), call.q.new_zeros((batch, heads, queries), dtype=torch.float32)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for sequence in _sequences(call) if heads else ():
            for whole, tiles in zip((out, lse.mT[..., None]), _attend(call, sequence)):
                whole[sequence.queries] = _joined(tiles, sequence.first, TILE, sequence.length)
        return [out, lse] if call.out is None else [call.out.copy_(out)]


def backward(call: Call, d_out: torch.Tensor, result: torch.Tensor, lse: torch.Tensor) -> list[torch.Tensor]:
    gradients, key_heads = [each.new_zeros(each.shape) for each in call[:3]], call.k.shape[2]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for sequence in _sequences(call) if call.q.shape[2] else ():
            by_query = call.q, d_out, result, lse.mT[..., None] * math.log(2)
            q, dy, y, logs = (_cut(each[sequence.queries], sequence.first, TILE, key_heads) for each in by_query)
            k, v = (_cut(each[sequence.keys], 0, BLOCK, key_heads) for each in (call.k, call.v))
            dq, dk, dv = (torch.zeros_like(each) for each in (q, k, v))
            is_padding = _cut(torch.ones_like(by_query[3][sequence.queries]), sequence.first, TILE, key_heads) == 0
            logs.masked_fill_(is_padding, math.inf)
            for tile in range(len(q)):
                mean = (dy[tile] * y[tile]).sum(-1, keepdim=True)
                for block, scores, hidden in _scores(call, sequence, tile, q[tile], k):
                    weights = scores.sub_(logs[tile]).exp_()
                    d_scores = torch.bmm(dy[tile], v[block].mT).sub_(mean).mul_(weights)
                    if hidden is not None:
                        weights.masked_fill_(hidden, 0), d_scores.masked_fill_(hidden, 0)
                    dq[tile] += torch.bmm(d_scores, k[block])
                    dk[block] += torch.bmm(d_scores.mT, q[tile])
                    dv[block] += torch.bmm(weights.mT, dy[tile])
            gradients[0][sequence.queries] = _joined(dq.mul_(call.score_scale()), sequence.first, TILE, sequence.length)
            gradients[1][sequence.keys] = _joined(dk.mul_(call.score_scale()), 0, BLOCK, sequence.length)
            gradients[2][sequence.keys] = _joined(dv, 0, BLOCK, sequence.length)
    return gradients
