"""The convolution in plain PyTorch, for CPU tensors."""

from __future__ import annotations

import itertools

import torch

from ..common.silu import silu_
from ..runtime.torch_compat import needs_gradient
from .call import Call, UpdateCall

_BLOCK = 1 << 17  # elements that stay in a core's cache from one pass to the next


def _convolve(
    joined: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, silu: bool, dilation: int, runs: torch.Tensor | None
) -> torch.Tensor:
    """`joined` is the halo and then the tokens, and `weight` (width, dim). `runs` numbers each token's sequence."""
    halo, total = (len(weight) - 1) * dilation, bias
    length = joined.shape[1] - halo
    for index, tap in enumerate(weight.unbind()):
        tokens = joined.narrow(1, index * dilation, length)
        if runs is not None:
            tokens = torch.where(runs.narrow(1, index * dilation, length) == runs[:, halo:].abs(), tokens, 0)
        total = total.addcmul_(tokens, tap) if index else total.addcmul(tokens, tap)
    if runs is not None:
        total = torch.where(runs[:, halo:] > 0, total, 0)
    return silu_(total) if silu else total


def forward(call: Call) -> list[torch.Tensor]:
    x, weight, bias, seq_idx, initial, silu, dilation, return_final = call
    (batch, length, dim), halo = x.shape, (weight.shape[1] - 1) * dilation
    past = x.new_zeros((batch, halo, dim), dtype=torch.float32) if initial is None else initial.float().contiguous()
    weight, runs = weight.T.float().contiguous(), None
    bias = weight.new_zeros(()) if bias is None else bias.float() + 0.0  # never -0, as in the kernels
    if seq_idx is not None and length:
        labels = torch.cat((seq_idx[:, :1].expand(-1, halo), seq_idx), 1)[..., None]
        runs = (labels.diff(dim=1, prepend=labels[:, :1]) != 0).cumsum(1) + 1
        runs = torch.where(labels < 0, -runs, runs)  # padding is not even in its own sequence

    step, blocks = length, []
    if not (torch.compiler.is_compiling() or needs_gradient((x, weight, bias, initial))):
        step = max(_BLOCK * torch.get_num_threads() // max(batch * dim, 1), 4 * halo, 1)
    for index, tokens in enumerate([x] if length <= step else x.split(step, 1)):
        joined = torch.cat((past, tokens.float()), 1)
        marks = None if runs is None else runs.narrow(1, index * step, joined.shape[1])
        blocks.append(_convolve(joined, weight, bias, silu, dilation, marks).to(x.dtype))
        past = joined[:, tokens.shape[1] :]
    out = (torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]).contiguous()
    if not return_final:
        return [out]
    final = past if runs is None else torch.where(runs[:, length:] == runs[:, -1:].abs(), past, 0)
    return [out, final.to(x.dtype, copy=True, memory_format=torch.contiguous_format)]


def _advance(call: UpdateCall, x: torch.Tensor, state: torch.Tensor, seen: int | None) -> torch.Tensor:
    """x and state are (rows, tokens, dim). `seen` is the count of earlier tokens of a circular state."""
    length, state_len, halo = x.shape[1], state.shape[1], call.weight.shape[1] - 1
    turn = seen % state_len if seen and state_len else 0
    past = state.roll(-turn, 1) if turn else state
    out = forward(Call(x, call.weight, call.bias, None, past[:, state_len - halo :], call.silu))[0]
    newest = torch.cat((past[:, length:], x[:, max(length - state_len, 0) :].to(state.dtype)), 1)
    state.copy_(newest if seen is None else newest.roll(turn + length, 1))
    return out


@torch.no_grad()
def update(call: UpdateCall) -> torch.Tensor:
    x, state, _, _, cursors, slots, offsets, _ = call
    tokens, pool = x[:, None] if x.dim() == 2 else x.mT, state.mT
    if cursors is None and slots is None and offsets is None:
        out = _advance(call, tokens, pool, None)
    else:
        out = tokens.new_zeros(tokens.shape)
        if offsets is None:
            pieces = [(slice(row, row + 1), slice(None)) for row in range(len(tokens))]
        else:
            ends = list(itertools.accumulate(offsets.clamp(0, tokens.shape[1]).tolist(), max))
            pieces = [(slice(None), slice(start, end)) for start, end in zip(ends, ends[1:])]
        counts = itertools.repeat(None) if cursors is None else cursors.tolist()
        for piece, slot, seen in zip(pieces, itertools.count() if slots is None else slots.tolist(), counts):
            if slot >= len(pool):
                out[piece] = torch.nan
            elif slot >= 0:
                out[piece] = _advance(call, tokens[piece], pool[slot : slot + 1], seen)
    return out[:, 0] if x.dim() == 2 else out
