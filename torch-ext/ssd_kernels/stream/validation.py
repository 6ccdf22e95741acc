"""Refuses bad sizes, slots and offsets before the cache changes."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, Union

import torch

from ..common.routes import BLOCK, MAX_DSTATE
from ..paged.arguments import check_list, check_out
from ..runtime.tensors import (
    as_integer,
    check_dtype,
    check_integers,
    check_rank,
    check_shape,
    check_tensor,
    checked_integer,
)
from ..scan import validation as scan
from .call import Call
from .pool import Sizes
from .routes import MAX_SEQUENCES

Integers = Union[torch.Tensor, Iterable[int], int]

MAX_WINDOW = BLOCK
MAX_SIZE = 2**31 - 1


def checked_sizes(heads: int, headdim: int, groups: int, dstate: int, window: int, dtype: torch.dtype) -> Sizes:
    heads = checked_integer("heads", heads, 1, MAX_SIZE)
    headdim = checked_integer("headdim", headdim, 1, scan.MAX_HEADDIM)
    groups, dstate = checked_integer("groups", groups, 1, heads), checked_integer("dstate", dstate, 1, MAX_DSTATE)
    window = checked_integer("window", window, 0, MAX_WINDOW)
    if heads % groups:
        raise ValueError(f"groups is {groups}, which does not divide the {heads} heads")
    check_dtype("dtype", dtype)
    return Sizes(heads, headdim, groups, dstate, window, dtype)


def checked(call: Call, dstate: int) -> Call:
    """Of a call whose slots and offsets are as the user gave them, and whose `longest` is `max_seqlen` or None."""
    tensors = scan.checked(call.scan())[:8]
    x, (count, heads, headdim, _), groups = call.x, call.states.shape, call.kept_B.shape[1]
    check_tokens(x, call.kept_x)
    batch, length, _, _ = x.shape
    check_shape("x", x, "the cache's heads and headdim", (batch, length, heads, headdim))
    check_shape("B", call.B, "the cache's groups and dstate", (batch, length, groups, dstate))
    slots, offsets, longest = checked_pieces(call.slots, call.cu_seqlens, count, x, call.longest, call.padding)
    if call.out is not None:
        check_list("seq_lens", call.seq_lens, x.device, slots.shape[0])
        check_out(call.out, x)
    most = min(MAX_SEQUENCES, scan.MAX_TOKEN_HEADS // (call.marks.shape[1] * 4 * BLOCK))
    if slots.shape[0] > most:
        raise ValueError(f"slots has {slots.shape[0]} entries, above {most} for this cache; split the call")
    fields: tuple[Any, ...] = *call[:5], *tensors, slots, offsets, call.seq_lens, call.out, call.padding, longest
    fields += call[-3:]
    return Call(*fields)


def check_tokens(x: torch.Tensor, kept: torch.Tensor) -> None:
    if x.dtype != kept.dtype or x.device != kept.device:
        raise ValueError(f"x is {x.dtype} on {x.device}, but the cache is {kept.dtype} on {kept.device}")


def as_list(name: str, values: Any) -> list[int]:
    """An integer, or several in any container. A tensor on a GPU makes the host wait."""
    if isinstance(values, torch.Tensor):
        check_tensor(name, values)
        if values.is_meta:
            raise ValueError(f"{name} is on meta, but must hold integers")
    if not isinstance(values, (int, torch.SymInt, list, tuple)) and hasattr(values, "tolist"):
        values = values.tolist()
    integers = []
    for value in values if isinstance(values, Iterable) else [values]:
        integer = None if isinstance(value, bool) else as_integer(value)
        if integer is None:
            raise ValueError(f"{name} holds {value!r}, but must hold integers")
        integers.append(integer)
    return integers


def checked_slots(name: str, values: Any, count: int, *, distinct: bool = False, skips: bool = False) -> list[int]:
    slots = as_list(name, values)
    for slot in slots:
        if slot >= count or (slot < 0 and not skips):
            raise ValueError(f"{name} holds {slot}, but the cache has slots 0 to {count - 1}")
    for slot, times in _tally(slots) if distinct else ():
        if slot >= 0 and times > 1:
            raise ValueError(f"{name} holds {slot} {times} times, but a call may change a slot only once")
    return [max(slot, -1) for slot in slots]


def _tally(slots: list[int]) -> Iterable[tuple[int, int]]:
    if torch.compiler.is_compiling():  # to hash a symbolic integer would tie the graph to its value
        return [(slot, sum(1 for other in slots if other == slot)) for slot in slots]
    return collections.Counter(slots).items()


def checked_pieces(
    slots: Any, cu_seqlens: Any, count: int, x: torch.Tensor, limit: int | None = None, padding: int | None = None
) -> tuple[torch.Tensor, torch.Tensor | None, int]:
    """Slots and offsets on x's device, and a bound on a piece's length. Values are checked unless a tensor there."""
    batch, length = x.shape[:2]
    if _is_resident("slots", slots, x):
        check_rank("slots", slots, 1, "(sequences,)")
    else:
        listed = slots if padding is None else [-1 if slot == padding else slot for slot in as_list("slots", slots)]
        slots = to_device(checked_slots("slots", listed, count, distinct=True, skips=True), x.device, "slots")
    sequences = slots.shape[0]
    if cu_seqlens is None:
        if sequences != batch:
            raise ValueError(f"slots has {sequences} entries, but x has batch {batch}; give one slot for each row")
        return slots, None, _within(length, limit)

    if batch != 1:
        raise ValueError(f"cu_seqlens needs batch 1, but x has batch {batch}; pack the rows into one")
    longest = length if limit is None else min(length, limit)
    if not _is_resident("cu_seqlens", cu_seqlens, x):
        offsets = as_list("cu_seqlens", cu_seqlens)
        gaps = [end - start for start, end in zip([0, *offsets], [*offsets, length])]
        if min(gaps) < 0:
            raise ValueError(
                f"cu_seqlens is {offsets}, but must not decrease, and must stay within x's {length} tokens"
            )
        cu_seqlens, longest = to_device(offsets, x.device, "cu_seqlens"), _within(max([0, *gaps[1:-1]]), limit)
    if cu_seqlens.shape != (sequences + 1,):
        shape = tuple(cu_seqlens.shape)
        raise ValueError(f"cu_seqlens has shape {shape}, but needs {sequences + 1} entries for {sequences} slots")
    return slots, cu_seqlens, longest


def _within(longest: int, limit: int | None) -> int:
    if limit is not None and longest > limit:
        raise ValueError(f"a sequence has {longest} new tokens, above max_seqlen, {limit}")
    return longest


def _is_resident(name: str, value: Any, x: torch.Tensor) -> bool:
    """Whether these are integers on x's device. A tensor on another GPU, or of floats, is refused."""
    if not isinstance(value, torch.Tensor) or (value.is_cpu and not x.is_cpu):
        return False
    check_integers(name, value, x.device)
    return True


def to_device(values: list[int], device: torch.device, name: str) -> torch.Tensor:
    if device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{name} is on the host, which a CUDA graph cannot capture; give a tensor on {device}")
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
