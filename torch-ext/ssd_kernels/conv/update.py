"""The launches of an update, for checked arguments in the public shapes."""

from __future__ import annotations

import torch

from ..runtime.device import device_of
from ..runtime.launcher import launch
from ..runtime.tensors import DTYPE_NAMES
from . import routes
from .passes import flags_of, forward, is_aligned, select

# One launch serves rows up to this length. Longer ones are first convolved in parallel, as if they had no past.
_SHORT = 8


def update(
    x: torch.Tensor,
    state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    cursors: torch.Tensor | None,
    slots: torch.Tensor | None,
    offsets: torch.Tensor | None,
    silu: bool,
) -> torch.Tensor:
    """The output, dense: (batch, length, dim), or (batch, dim) if x has no axis of tokens."""
    dtype, place, shape = x.dtype, x.device, x.shape
    if len(shape) == 2:
        (batch, dim), length, (row, channel), token = shape, 1, x.stride(), 0
    else:
        (batch, dim, length), (row, channel, token) = shape, x.stride()
        shape = batch, length, dim  # type: ignore[assignment]
    (pool, _, state_len), (state_row, state_channel, state_token) = state.shape, state.stride()
    inputs = x.data_ptr(), row * (batch > 1), token * (length > 1), channel
    past = state.data_ptr(), state_row * (pool > 1), state_token * (state_len > 1), state_channel
    width, device = weight.shape[1], device_of(place)
    name = DTYPE_NAMES[dtype] if state.dtype is dtype else "mixed"
    route = select(device, routes.UPDATE, dtype=name, width=width, aligned=is_aligned(dim, past, inputs))

    weight, flags, bias_address = weight.contiguous(), flags_of(x, weight, bias, state, silu), 0
    if bias is not None:
        bias = bias.contiguous()
        bias_address = bias.data_ptr()
    pieces = parts = batch
    lists = [0, 0, 0]
    if slots is not None:
        slots = slots.contiguous()
        lists[0], flags = slots.data_ptr(), flags | slots.element_size() // 4 << routes.SLOT_WORDS
    if cursors is not None:
        cursors = cursors.contiguous()
        lists[1], flags = cursors.data_ptr(), flags | cursors.element_size() // 4 << routes.CURSOR_WORDS
    if offsets is not None:
        pieces = offsets.shape[0] - 1
        parts, offsets = pieces + 2, offsets.contiguous() if pieces < routes.OFFSETS else offsets.cummax(0).values
        lists[2], flags = offsets.data_ptr(), flags | offsets.element_size() // 4 << routes.OFFSET_WORDS

    if length > _SHORT:
        out, head = forward(x.mT, weight, bias, None, None, silu)[0], width - 1
    else:
        out, head = torch.empty(shape, dtype=dtype, device=place), length
    if batch and length and dim:
        launch(
            *(route, device, (-(-dim // route.tile["channels"]) * parts, 1, 1)),
            *(*inputs, *past, out.data_ptr(), *lists, weight.data_ptr(), bias_address),
            *(dim, length, width, flags, pieces, pool, state_len, head),
        )
    return out
