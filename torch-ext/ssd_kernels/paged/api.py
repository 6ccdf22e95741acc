"""The public paged functions. Tokens have no axis of the batch, and nothing waits for the device.

Piece i of `cu_seqlens` continues `slots[i]`, and without offsets each token is a piece. A negative slot, `padding_slot`
and tokens outside every piece give zeros. A slot past the pool's end gives NaN. None of them touches the pool.
"""

from __future__ import annotations

import math

import torch

from ..conv.validation import is_silu
from ..runtime.tensors import checked_flag, checked_integer
from ..scan.validation import checked_limits
from . import conv, decode, prefill
from .arguments import checked_padding, result_like


def paged_conv(
    conv_state: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    slots: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    has_initial_state: torch.Tensor | None = None,
    accepted: torch.Tensor | None = None,
    seq_lens: torch.Tensor | None = None,
    padding_slot: int | None = None,
    max_seqlen: int | None = None,
) -> torch.Tensor:
    """Continues `causal_conv1d_fn` with its bits. A slot's first width - 1 places hold its last tokens.

    Args:
        conv_state: (slots, dim, state length), with any strides.
        x: (tokens, dim).
        has_initial_state: (sequences,) bools. Where it is false, the slot's contents are ignored. A piece with no
            tokens leaves them as they are.
        accepted: (sequences,), how many tokens of the slot's last call stand, at least 1. All but a piece's first token
            are then drafts, and each needs one more place in the state.
        seq_lens: (sequences,), in place of those two, as for `PagedStreamCache.scan`. Token n then lies at
            n % state length, and a call may drop as many tokens as the state has places beyond width - 1.
        max_seqlen: the longest piece that is expected. 16 or less saves a launch. It changes no result.
    """
    is_short = max_seqlen is not None and checked_integer("max_seqlen", max_seqlen, 1) <= conv.SHORT
    tensors = conv_state, x, weight, bias, slots, cu_seqlens, has_initial_state, accepted, seq_lens
    call = conv.Call(*tensors, is_silu(activation), checked_padding(padding_slot), is_short)
    out: torch.Tensor = conv.paged_conv.check_and_call(conv.checked, call)
    return out


def paged_prefill(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    slots: torch.Tensor,
    cu_seqlens: torch.Tensor,
    *,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    has_initial_state: torch.Tensor | None = None,
    checkpoint_positions: torch.Tensor | None = None,
    checkpoint_slots: torch.Tensor | None = None,
    padding_slot: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`mamba_chunk_scan_combined` of each piece, with its bits, from its slot's state to its slot's state.

    Args:
        state: (slots, heads, headdim, dstate), in any float dtype. Each slot is contiguous.
        has_initial_state: (sequences,) bools. Where it is false, the piece starts from zero.
        checkpoint_positions, checkpoint_slots: (sequences,) or (sequences, columns). Each of these slots gets the state
            after that many tokens of its piece, unless it is padding. Positions are clamped to rise within the piece.
    """
    out = result_like(x, out)
    lists = slots, cu_seqlens, has_initial_state, checkpoint_positions, checkpoint_slots
    options = checked_padding(padding_slot), checked_flag("dt_softplus", dt_softplus), *checked_limits(dt_limit)
    call = prefill.Call(out, state, x, dt, A, B, C, D, z, dt_bias, *lists, *options)
    prefill.paged_prefill.check_and_call(prefill.checked, call)
    return out


def paged_decode(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    slots: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    *,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    accepted: torch.Tensor | None = None,
    destinations: torch.Tensor | None = None,
    seed: torch.Tensor | None = None,
    padding_slot: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`selective_state_update` for each token of each piece in turn, with its bits.

    Args:
        state: (slots, heads, headdim, dstate), with any strides.
        dt, A, D, dt_bias: as the scan takes them, or as `selective_state_update` does.
        slots: (sequences,), or (sequences, columns), of which column `accepted` - 1 is read.
        destinations: (sequences,) for each piece's last state, or (sequences, columns) for the state after each token.
            The default is `slots`. A piece with too few columns gives NaN.
        seed: int64 on the device, one or one for each sequence. A 16-bit state is then rounded stochastically. The
            noise follows from the seed, the element and the token's place in its piece, so draw a new seed each call.
    """
    out = result_like(x, out)
    lists = slots, cu_seqlens, accepted, destinations, seed
    options = checked_flag("dt_softplus", dt_softplus), checked_padding(padding_slot)
    call = decode.Call(out, state, x, dt, A, B, C, D, z, dt_bias, *lists, *options)
    decode.paged_decode.check_and_call(decode.checked, call)
    return out
