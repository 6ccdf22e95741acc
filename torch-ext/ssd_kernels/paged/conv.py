"""The paged convolution: its checks, its launches and its CPU path."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

from ..conv import cpu as whole
from ..conv.call import Call as ConvCall
from ..conv.call import UpdateCall
from ..conv.passes import Filter, forward, is_aligned
from ..conv.validation import check_update
from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.gradients import Refused
from ..runtime.launcher import launch
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from ..runtime.tape import empty
from ..runtime.tensors import DTYPE_NAMES, ceil_div, check_rank, checked_device, dense
from . import routes
from .arguments import NO_GRADIENT, check_list, check_mask, count_sequences
from .pieces import Pieces, listed

# One launch serves pieces up to this length. Longer ones are first convolved in parallel, as if they had no past.
SHORT = 16

_select = Selector(routes.ROUTES)


class Call(NamedTuple):
    """As `paged_conv` takes them. `is_short` says that no piece is expected to be longer than SHORT."""

    state: torch.Tensor
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    slots: torch.Tensor
    cu_seqlens: torch.Tensor | None
    has_initial_state: torch.Tensor | None
    accepted: torch.Tensor | None
    seq_lens: torch.Tensor | None
    silu: bool
    padding: int
    is_short: bool


def checked(call: Call) -> Call:
    device = checked_device("x", call.x)
    check_rank("x", call.x, 2, "(tokens, dim)")
    sequences = count_sequences(call.cu_seqlens, call.x)
    check_list("slots", call.slots, device, sequences)
    x = call.x if call.cu_seqlens is None else call.x.T[None]
    check_update(UpdateCall(x, call.state, call.weight, call.bias, None, call.slots, call.cu_seqlens, call.silu))
    if call.has_initial_state is not None:
        check_mask("has_initial_state", call.has_initial_state, device, sequences)
    for name, counts in (("accepted", call.accepted), ("seq_lens", call.seq_lens)):
        if counts is not None:
            check_list(name, counts, device, sequences)
    if call.seq_lens is not None and (call.accepted is not None or call.has_initial_state is not None):
        raise ValueError("seq_lens says which tokens a slot keeps, so leave out accepted and has_initial_state")
    return call


def _on_gpu(call: Call) -> torch.Tensor:
    state, x, weight, bias, slots, offsets, has_state, accepted, seq_lens, silu, padding, is_short = call
    (tokens, dim), device, filter = x.shape, device_of(x.device), Filter(x, x.shape[0], weight, bias, state, silu)
    inputs = x.data_ptr(), 0, x.stride(0) * (tokens > 1), x.stride(1)
    past = state.data_ptr(), state.stride(0), state.stride(2), state.stride(1)
    starts = filter.weight.data_ptr() | (0 if filter.bias is None else filter.bias.data_ptr())
    usual = filter.width == 4 and state.dtype == weight.dtype == x.dtype and not starts % 16
    usual, single = usual and is_aligned(dim, inputs, past), offsets is None and accepted is None and has_state is None
    route = _select(device, routes.CONV, dtype=DTYPE_NAMES[x.dtype], usual=usual, single=single)
    if is_short or offsets is None or accepted is not None or tokens <= SHORT:
        out, head = empty((tokens, dim), x.dtype, x.device), tokens
    else:
        out, head = forward(ConvCall(x[None], filter.weight, filter.bias, None, None, silu))[0][0], filter.width - 1
    pieces = Pieces(state, x, slots, offsets, padding, seq_lens if accepted is None else accepted)
    pieces.lists |= routes.IS_CIRCULAR * (seq_lens is not None)
    if tokens:
        values = route.bind(
            x=inputs, state=past, out=out, has_state=dense(has_state),
            pieces=pieces, filter=filter, state_len=state.shape[2], head=head,
        )  # fmt: skip
        launch(route, device, (ceil_div(dim, route.tile["channels"]), pieces.programs, 1), values)
    return out


def _on_cpu(call: Call) -> torch.Tensor:
    x, halo, state_len = call.x, call.weight.shape[1] - 1, call.state.shape[2]
    out = x.new_zeros(x.shape)
    lists = (itertools.repeat(None) if each is None else each.tolist() for each in call[6:9])
    for piece, slot, has_state, accepted, seq_len in zip(listed(x, call.cu_seqlens), call.slots.tolist(), *lists):
        count = piece.stop - piece.start
        if slot < 0 or slot == call.padding or not count:
            continue
        # The places of the past, and then those of the past and the new tokens. conv_kernel.py has the table.
        order = torch.arange(-halo, count, device=x.device)
        if seq_len is not None:
            fits, known = 0 <= seq_len - count < 2**31, order[:halo] >= count - seq_len
            reads = writes = (order + (seq_len - count) % max(state_len, 1)) % max(state_len, 1)
            kept = order >= max(count - state_len, 0)
        else:
            fits = accepted is None or max(accepted, count) + halo - 1 <= state_len
            reads = order + halo + (max(accepted, 1) - 1 if fits and accepted is not None else 0)
            writes = order + halo - (count if accepted is None else 1)
            known, kept = torch.full_like(order[:halo], has_state is not False, dtype=torch.bool), writes >= 0
        if slot >= len(call.state) or not fits:
            out[piece] = torch.nan
            continue
        history = call.state[slot].T
        past = torch.where(known[:, None], history[reads[:halo]], 0)
        out[piece] = whole.forward(ConvCall(x[None, piece], call.weight, call.bias, None, past[None], call.silu))[0][0]
        history[writes[kept]] = torch.cat((past, x[piece].to(past.dtype)))[kept]
    return out


paged_conv = Operation(
    "paged_conv",
    Signature(Call, writes=("state",)),
    "Tensor",
    fake=lambda call: call.x.new_empty(call.x.shape),
    gpu=_on_gpu,
    cpu=_on_cpu,
    gradient=Refused(NO_GRADIENT),
    replays=True,
)
