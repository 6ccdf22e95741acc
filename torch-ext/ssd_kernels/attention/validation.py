"""Refuses a bad call of attention before anything is launched."""

from __future__ import annotations

import torch

from ..runtime.tensors import (
    check_integers,
    check_offsets,
    check_rank,
    check_shape,
    check_tensor,
    check_writable,
    checked_device,
    checked_integer,
    is_real,
)
from .call import MAX_TOKENS, Call
from .routes import MAX_HEADDIM

MAX_ROWS = 2**30  # batch·queries·heads, and the same for keys that are not paged


def checked_scale(scale: float | None) -> float | None:
    if scale is not None and not (is_real(scale) and 1e-30 <= scale <= 1e30):
        raise ValueError(f"scale is {scale!r}, but must be None or a positive number, from 1e-30 to 1e30")
    return None if scale is None else float(scale)


def checked_window(window: int | None) -> int | None:
    return None if window is None else min(checked_integer("window", window, 1), MAX_TOKENS)


def checked(call: Call) -> Call:
    device = checked_device("q", call.q)
    _check_operands(call, device)
    _check_sequences(call, device)
    if call.block_table is not None:
        _check_pages(call, device)
    elif call.k.shape[0] != call.q.shape[0]:
        raise ValueError(f"k has a batch of {call.k.shape[0]}, but must have q's, {call.q.shape[0]}, or a block_table")
    _check_limits(call)
    return call


def _check_operands(call: Call, device: torch.device) -> None:
    q, k, v, out = call.q, call.k, call.v, call.out
    check_rank("q", q, 4, "(batch, queries, heads, headdim)")
    for name, tensor in (("k", k), ("v", v), ("out", q if out is None else out)):
        check_tensor(name, tensor, device)
        if tensor.dtype != q.dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but must have q's dtype, {q.dtype}")
    check_rank("k", k, 4, "(batch, keys, key_heads, headdim)")
    heads, headdim = q.shape[2:]
    if not 1 <= headdim <= MAX_HEADDIM:
        raise ValueError(f"q has a headdim of {headdim}, but it must be from 1 to {MAX_HEADDIM}")
    check_shape("k", k, "(batch, keys, key_heads, headdim)", (*k.shape[:3], headdim))
    check_shape("v", v, "that of k", k.shape)
    if not k.shape[2] or heads % k.shape[2]:
        raise ValueError(f"k has {k.shape[2]} heads, but that must divide q's {heads}; heads are the third axis")
    if out is not None:
        check_shape("out", out, "that of q", q.shape)
        check_writable("out", out)


def _check_sequences(call: Call, device: torch.device) -> None:
    if call.cu_seqlens is not None:
        check_offsets("cu_seqlens", call.cu_seqlens, device)
        if call.q.shape[0] != 1:
            raise ValueError(f"q has a batch of {call.q.shape[0]}, but with cu_seqlens it must be 1; pack the rows")
    if call.cu_seqlens_k is not None:
        if call.cu_seqlens is None or call.block_table is not None:
            raise ValueError("cu_seqlens_k is given, but it must come with cu_seqlens, and with no block_table")
        check_integers("cu_seqlens_k", call.cu_seqlens_k, device)
        check_shape("cu_seqlens_k", call.cu_seqlens_k, "that of cu_seqlens", call.cu_seqlens.shape)
    elif call.key_offsets() is not None and call.k.shape[1] != call.q.shape[1]:
        raise ValueError(f"k has {call.k.shape[1]} tokens and q has {call.q.shape[1]}, so cu_seqlens_k must be given")
    for name, edges in (("key_starts", call.key_starts), ("key_ends", call.key_ends)):
        if edges is not None:
            if call.key_offsets() is not None:
                raise ValueError(f"{name} is given, but packed keys must be cut by cu_seqlens_k")
            check_integers(name, edges, device)
            check_shape(name, edges, "(sequences,)", (call.sequences(),))


def _check_pages(call: Call, device: torch.device) -> None:
    table = call.block_table
    assert table is not None
    check_integers("block_table", table, device)
    check_rank("block_table", table, 2, "(sequences, pages of a sequence)")
    check_shape("block_table", table, "(sequences, pages of a sequence)", (call.sequences(), table.shape[1]))
    if call.key_ends is None or call.key_starts is not None:
        raise ValueError("block_table is given, so key_ends must give the sequences' lengths, with no key_starts")
    if not call.k.shape[0] or not call.k.shape[1]:
        raise ValueError(f"k has shape {tuple(call.k.shape)}, but with a block_table it must hold a page of keys")


def _check_limits(call: Call) -> None:
    for name, count in (("q", call.q.shape[1]), ("k", call.capacity())):
        if count > MAX_TOKENS:
            raise ValueError(f"{name} has room for {count} tokens in a sequence, but it must be at most {MAX_TOKENS}")
    rows = {"q": (call.q.shape[0] * call.q.shape[1] + call.sequences()) * call.q.shape[2]}
    rows["k"] = call.k.shape[0] * (call.k.shape[1] * call.k.shape[2] if call.block_table is None else 1)
    for name, count in rows.items():
        if count > MAX_ROWS:
            raise ValueError(f"{name} has {count} vectors of headdim, but must have at most {MAX_ROWS}; split the call")
