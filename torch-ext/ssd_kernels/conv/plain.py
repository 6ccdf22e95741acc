"""The convolution in plain PyTorch, for the torch-cpu variant. Arguments are those of passes.py and update.py."""

from __future__ import annotations

import itertools

import torch
from torch.nn.functional import silu as apply_silu


def _convolve(
    joined: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    silu: bool,
    dilation: int = 1,
    runs: torch.Tensor | None = None,
) -> torch.Tensor:
    """`joined` is the halo and then the tokens, in float32. `runs` numbers the sequence of each."""
    taps = weight.T.float().contiguous().unbind()
    halo = (len(taps) - 1) * dilation
    length, total = joined.shape[1] - halo, None
    for index, tap in enumerate(taps):
        tokens = joined.narrow(1, index * dilation, length)
        if runs is not None:
            tokens = torch.where(runs.narrow(1, index * dilation, length) == runs[:, halo:].abs(), tokens, 0)
        if total is not None:
            total = total.addcmul_(tokens, tap)
        else:
            total = tokens * tap if bias is None else torch.addcmul(bias.float(), tokens, tap)
    assert total is not None
    return apply_silu(total, inplace=not total.requires_grad) if silu else total


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    seq_idx: torch.Tensor | None,
    initial: torch.Tensor | None,
    silu: bool,
    dilation: int,
    return_final: bool,
) -> list[torch.Tensor]:
    (batch, length, dim), halo = x.shape, (weight.shape[1] - 1) * dilation
    before = x.new_zeros((batch, halo, dim), dtype=torch.float32) if initial is None else initial.float().contiguous()
    with torch.autocast("cpu", enabled=False):
        joined = torch.cat((before, x), 1)
    final = joined[:, length:]
    if seq_idx is None or not length:
        out = _convolve(joined, weight, bias, silu, dilation)
    else:
        labels = torch.cat((seq_idx[:, :1].expand(-1, halo), seq_idx), 1)[..., None]
        runs = (labels.diff(dim=1, prepend=labels[:, :1]) != 0).cumsum(1) + 1
        runs = torch.where(labels < 0, -runs, runs)  # padding is not even in its own sequence
        out = torch.where(runs[:, halo:] > 0, _convolve(joined, weight, bias, silu, dilation, runs), 0)
        final = torch.where(runs[:, length:] == runs[:, -1:].abs(), final, 0)
    out = out.to(x.dtype).contiguous()
    return [out, final.to(x.dtype, copy=True, memory_format=torch.contiguous_format)] if return_final else [out]


def _advance(
    x: torch.Tensor,
    state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    seen: int | None,
    silu: bool,
) -> torch.Tensor:
    """x and state are (rows, tokens, dim). `seen` is the count of earlier tokens of a circular state."""
    length, state_len, halo = x.shape[1], state.shape[1], weight.shape[1] - 1
    turn = seen % state_len if seen and state_len else 0
    joined = torch.empty((x.shape[0], state_len + length, x.shape[2]), dtype=torch.float32, device=x.device)
    joined[:, :state_len] = state.roll(-turn, 1) if turn else state
    joined[:, state_len:] = x
    state.copy_(joined[:, length:] if seen is None else joined[:, length:].roll(turn + length, 1))
    return _convolve(joined[:, state_len - halo :], weight, bias, silu)


@torch.no_grad()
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
    tokens, pool = x[:, None] if x.dim() == 2 else x.mT, state.mT
    if cursors is None and slots is None and offsets is None:
        out = _advance(tokens, pool, weight, bias, None, silu).to(x.dtype).contiguous()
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
                out[piece] = _advance(tokens[piece], pool[slot : slot + 1], weight, bias, seen, silu)
    return out[:, 0] if x.dim() == 2 else out
