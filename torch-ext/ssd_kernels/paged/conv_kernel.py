"""Continues the convolution of some channels of one piece. conv/common_kernels.py has the equations.

It gives the outputs of the piece's first `head` tokens. Later ones do not read the state, so the forward kernel has
given theirs. The state is read once, and written from registers. With H = width - 1, and the piece's tokens numbered
from 0, token j of the past is read from, and then token j is written to, these places:

                read                    written, where that is in the state
    usually     H + j                   H + j - count
    drafts      H + j + accepted - 1    H + j - 1
    circular    (position + j) % state_len for both
"""

import triton
import triton.language as tl

from ..conv import common_kernels as common
from ..runtime.triton_math import await_inputs, code_at, given, narrow, widen
from . import pieces_kernels as pieces
from . import routes

IS_CIRCULAR = tl.constexpr(routes.IS_CIRCULAR)


@triton.jit
def ssd_paged_conv(
    x: tl.tensor, x_row: tl.tensor, x_token: tl.tensor, x_channel: tl.tensor,
    state: tl.tensor, state_row: tl.tensor, state_token: tl.tensor, state_channel: tl.tensor,
    out: tl.tensor, has_state: tl.tensor,
    offsets: tl.tensor, slots: tl.tensor, counts: tl.tensor, targets: tl.tensor,
    slots_row: tl.tensor, slots_column: tl.tensor,
    lists: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, pool: tl.tensor, padding: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, dim: tl.tensor, width: tl.tensor, flags: tl.tensor,
    state_len: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, USUAL: tl.constexpr,
) -> None:  # fmt: skip
    channels, piece = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(1)
    live, listed, channels = channels < dim, piece < sequences, channels.to(tl.int64)
    slot = pieces.slot_at(slots, lists, pieces.SLOT_WORDS, piece * slots_row, listed, padding)
    number, fresh = pieces.count_at(counts, lists, piece, listed), pieces.is_fresh(has_state, piece, listed)
    start, count = pieces.bounds(offsets, lists, piece, sequences, tokens)
    code, pitch = code_at(flags, common.X_DTYPE), dim.to(tl.int64)
    inputs = common.view(x, code, start * x_token, x_token, x_channel, channels, USUAL)
    outputs = common.view(out, code, start * pitch, pitch, 1, channels, True)
    coming = common.read(inputs, 0, live & (count > 0))
    if USUAL:
        halo = WIDTH - 1
        packed, shift = tl.load(weight + channels, live), common.load_bias(bias, flags, channels, live)
    else:
        halo = width - 1
        taps = common.load_filter(weight, bias, flags, channels, live, width, WIDTH)

    circular = (lists & IS_CIRCULAR) != 0
    drafts, accepted, position = given(counts) & ~circular, tl.maximum(number, 1), number - count
    fits = tl.where(circular, position >> 31 == 0, ~drafts | (tl.maximum(accepted, count) + halo - 1 <= state_len))
    served = (slot >= 0) & (slot < pool) & fits & (count > 0)
    reads, writes = halo + tl.where(drafts, accepted - 1, 0).to(tl.int32), halo - tl.where(drafts, 1, count)
    known = tl.where(fresh, 0, halo)  # tokens of the past
    if circular:
        reads = tl.maximum(position.to(tl.int32), 0) % tl.maximum(state_len, 1)
        writes, known = reads, tl.minimum(position, known).to(tl.int32)
    state_code = code_at(flags, common.STATE_DTYPE)
    past = common.view(state, state_code, slot * state_row, state_token, state_channel, channels, USUAL)
    behind = ()
    for lag in tl.static_range(1, WIDTH):
        place = tl.where(reads < lag, reads - lag + state_len, reads - lag)
        behind = behind + (common.read(past, place, live & served & (known >= lag)),)
    tl.debug_barrier()  # the thread that overwrites an element need not be the one that read it

    if not served:
        filling = tl.zeros((CHANNELS,), tl.float32) + tl.where(slot < 0, 0.0, float("nan"))
        for token in range(count):
            common.write(outputs, token, filling, live)
        return

    if USUAL:
        taps = _unpacked(packed, shift, x.dtype.element_ty)
    window = ()
    for lag in tl.static_range(1, WIDTH):
        window = window + (tl.where(known >= lag, widen(behind[lag - 1]), 0.0),)
        common.write(past, writes - lag, window[lag - 1], live & ~circular & (writes >= lag))
    window = window + (window[0],)  # the last slides out unused

    stop, first_kept = tl.minimum(count, head), tl.where(circular, count - state_len, -writes)
    for token in range(stop):
        window = common.slide(window, widen(coming), WIDTH)
        _keep(past, writes + token, state_len, coming, live & (token >= first_kept))
        coming = common.read(inputs, token + 1, live & (token + 1 < stop))
        common.write(outputs, token, common.activate(common.convolve(window, taps, halo, 1, WIDTH), flags), live)
    for token in range(tl.maximum(stop, first_kept), count):
        _keep(past, writes + token, state_len, common.read(inputs, token, live), live)


@triton.jit
def ssd_paged_conv_token(
    x: tl.tensor, x_row: tl.tensor, x_token: tl.tensor, x_channel: tl.tensor,
    state: tl.tensor, state_row: tl.tensor, state_token: tl.tensor, state_channel: tl.tensor,
    out: tl.tensor, has_state: tl.tensor,
    offsets: tl.tensor, slots: tl.tensor, counts: tl.tensor, targets: tl.tensor,
    slots_row: tl.tensor, slots_column: tl.tensor,
    lists: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, pool: tl.tensor, padding: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, dim: tl.tensor, width: tl.tensor, flags: tl.tensor,
    state_len: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, USUAL: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A decode step of the USUAL layer, with no offsets, `accepted` or `has_state`. Its time is that of its code."""
    await_inputs(DEPENDENT)
    channels, piece = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(1)
    slot = pieces.slot_at(slots, lists, pieces.SLOT_WORDS, piece * slots_row, piece >= 0, padding)
    live, circular = channels < dim, given(counts)
    position = tl.where(circular, pieces.count_at(counts, lists, piece, True) - 1, WIDTH - 1)
    newest, packed = tl.load(x + piece * x_token + channels, live), tl.load(weight + channels, live)
    shift = common.load_bias(bias, flags, channels, live)

    served = (slot >= 0) & (slot < pool) & (position >> 31 == 0)
    known = position.to(tl.int32)
    cursor, past, behind = known, state + slot * state_row + channels, ()
    if circular:
        cursor = (known.to(tl.uint32) % state_len.to(tl.uint32)).to(tl.int32)
    for lag in tl.static_range(1, WIDTH):
        place = tl.where(cursor < lag, cursor - lag + state_len, cursor - lag)
        behind = behind + (tl.load(past + place * state_token, live & served & (known >= lag), other=0.0),)
    tl.debug_barrier()  # as above

    tl.store(past + tl.where(circular, cursor, WIDTH - 2) * state_token, newest, live & served)
    window = (widen(newest),)
    for lag in tl.static_range(1, WIDTH):
        window = window + (widen(behind[lag - 1]),)
        if lag < WIDTH - 1:
            tl.store(past + (WIDTH - 2 - lag) * state_token, behind[lag - 1], live & served & ~circular)
    y = common.activate(common.convolve_plain(window, _unpacked(packed, shift, x.dtype.element_ty), WIDTH), flags)
    y = tl.where(served, y, tl.where(slot < 0, 0.0, float("nan")))
    tl.store(out + piece.to(tl.int64) * dim + channels, narrow(y, x.dtype.element_ty), live)


@triton.jit
def _unpacked(packed: tl.tensor, bias: tl.tensor, dtype: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """What `load_filter` gives, from a channel's four weights in one integer."""
    taps = ()
    for lag in tl.static_range(4):
        taps = taps + (widen((packed >> 16 * (3 - lag)).to(tl.int16).to(dtype, bitcast=True)),)
    return taps + (bias,)


@triton.jit
def _keep(
    past: "tuple[tl.tensor, ...]", place: tl.tensor, state_len: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    place = tl.cast(place, tl.int32)
    if place >= state_len:  # only in a circular state
        place %= tl.maximum(state_len, 1)
    common.write(past, place, values, mask)
