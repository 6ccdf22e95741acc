"""Copies each packed sequence's last tokens into its state, or their gradients back. A program has one token.

`states` is (sequences, state_len, dim), the newest token last, with zeros before a shorter sequence.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import load_integers
from . import common_kernels as common
from . import routes

_OFFSETS = tl.constexpr(routes.OFFSETS)


@triton.jit
def ssd_conv_varlen_states(
    tokens: tl.tensor, tokens_token: tl.tensor, tokens_channel: tl.tensor,
    states: tl.tensor, states_row: tl.tensor, states_token: tl.tensor, states_channel: tl.tensor,
    offsets: tl.tensor, words: tl.tensor, length: tl.tensor, dim: tl.tensor, state_len: tl.tensor,
    is_backward: tl.tensor, first_program: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    channels, live, part = common.channels_of(first_program, dim, CHANNELS)
    sequence, place = part // state_len, part % state_len
    # An offset counts as the largest so far, within the row. The host has seen to that in a longer list.
    index = sequence + 1 - tl.arange(0, _OFFSETS)
    bounds = tl.minimum(tl.maximum(load_integers(offsets, index, index >= 0, words), 0), length).to(tl.int32)
    token = tl.max(bounds) - state_len + place
    inside = live & (token >= tl.max(tl.where(index <= sequence, bounds, 0)))

    in_row = tokens + token * tokens_token + channels * tokens_channel
    in_state = states + sequence * states_row + place * states_token + channels * states_channel
    if is_backward != 0:
        tl.store(in_row, tl.load(in_state, inside), inside)
    else:
        tl.store(in_state, tl.load(in_row, inside, other=0.0), live)
