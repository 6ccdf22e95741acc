"""Checks of the arguments that all paged functions share."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..runtime.tensors import (
    check_floats,
    check_integers,
    check_rank,
    check_shape,
    check_tensor,
    check_writable,
    checked_integer,
)
from .routes import MAX_DSTATE

MAX_SEQUENCES = 2**16 - 3  # with the two pieces outside the offsets, they lie along one axis of a grid
_MAX_COUNT = 2**30
NO_GRADIENT = "an input requires a gradient, but the paged functions have none; call them under torch.no_grad()"


def checked_padding(slot: int | None) -> int:
    return -1 if slot is None else checked_integer("padding_slot", slot, -(2**31), 2**31 - 1)


def result_like(x: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is not None:
        if out is x:
            raise ValueError("out is x, but the kernels read x after they begin to write; give out memory of its own")
        return out
    check_tensor("x", x)
    return torch.empty(size=x.shape, dtype=x.dtype, device=x.device)


def check_out(out: torch.Tensor, x: torch.Tensor) -> None:
    check_tensor("out", out, x.device)
    check_shape("out", out, "that of x", tuple(x.shape))
    if out.dtype != x.dtype:
        raise ValueError(f"out is {out.dtype}, but must have x's dtype, {x.dtype}")
    check_writable("out", out)


def check_list(name: str, values: Any, device: torch.device, sequences: int) -> None:
    check_integers(name, values, device)
    check_shape(name, values, "one entry for each sequence", (sequences,))


def check_table(name: str, values: Any, device: torch.device, sequences: int) -> None:
    """A list, or a row of entries for each sequence."""
    check_integers(name, values, device)
    if values.dim() not in (1, 2) or values.shape[0] != sequences or 0 in values.shape[1:]:
        shapes = f"({sequences},) or ({sequences}, columns)"
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but must have a row for each sequence: {shapes}")


def check_mask(name: str, mask: torch.Tensor, device: torch.device, sequences: int) -> None:
    check_tensor(name, mask, device)
    if mask.dtype != torch.bool:
        raise ValueError(f"{name} is {mask.dtype}, but must be torch.bool")
    check_shape(name, mask, "one entry for each sequence", (sequences,))


def count_sequences(cu_seqlens: torch.Tensor | None, x: torch.Tensor) -> int:
    """Without offsets, each token is a sequence."""
    sequences = x.shape[0]
    if cu_seqlens is not None:
        check_integers("cu_seqlens", cu_seqlens, x.device)
        if cu_seqlens.dim() != 1 or not cu_seqlens.shape[0]:
            raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}, but must be (sequences + 1,)")
        sequences = cu_seqlens.shape[0] - 1
    if sequences > MAX_SEQUENCES:
        raise ValueError(f"the call has {sequences} sequences, above {MAX_SEQUENCES}; split it")
    return sequences


def check_pool(state: torch.Tensor, x: torch.Tensor, B: torch.Tensor) -> None:
    """Of the scan's states, beside an `x` and a `B` that are known to be tensors."""
    check_floats(x.device, {"state": state}, {})
    check_rank("x", x, 3, "(tokens, heads, headdim)")
    check_rank("B", B, 3, "(tokens, groups, dstate)")
    check_rank("state", state, 4, "(slots, heads, headdim, dstate)")
    slot = *x.shape[1:], B.shape[2]
    check_shape("state", state, "(slots, heads, headdim, dstate)", (state.shape[0], *slot))
    if not 1 <= slot[2] <= MAX_DSTATE:
        raise ValueError(f"B has dstate {slot[2]}, but it must be from 1 to {MAX_DSTATE}")
    if max(state.shape[0], x.shape[0], math.prod(slot)) > _MAX_COUNT:
        raise ValueError(f"the tokens, the slots and a slot's elements must each be at most {_MAX_COUNT}")
    check_writable("state", state)
