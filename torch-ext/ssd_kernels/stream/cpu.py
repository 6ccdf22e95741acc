"""The cache's scan, a slot at a time through the public scan. It waits for the device.

This serves the CPU, a scan that is overridden, and `StreamCache.state`.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from ..common.routes import BLOCK
from ..scan.api import mamba_chunk_scan_combined
from .call import Call
from .pool import Mark, Pool
from .routes import IS_ROUNDED_AT


def advance(call: Call) -> torch.Tensor:
    x, dt, A, B, C, D, z, dt_bias, _, _, _, softplus, *limit = call.scan()[:14]
    pool, slots, cu_seqlens, longest = call.pool(), call.slots, call.cu_seqlens, call.longest
    parameters = {"A": A, "D": D, "dt_bias": dt_bias, "dt_softplus": softplus, "dt_limit": limit}
    out, length = torch.zeros(x.shape, dtype=x.dtype, device=x.device), x.shape[1]
    if cu_seqlens is None:
        pieces = [(row, slice(0, length)) for row in range(len(slots))]
    else:
        offsets = list(itertools.accumulate((min(max(offset, 0), length) for offset in cu_seqlens.tolist()), max))
        pieces = [(0, slice(start, end)) for start, end in zip(offsets, offsets[1:])]
    seq_lens = itertools.repeat(None) if call.seq_lens is None else call.seq_lens.tolist()
    for slot, piece, seq_len in zip(slots.tolist(), pieces, seq_lens):
        count = piece[1].stop - piece[1].start
        if slot < 0 or slot == call.padding or not count:
            continue
        mark = _mark(pool, slot) if slot < len(pool.marks) and count <= longest else None
        if mark is not None and seq_len is not None:
            mark = mark.moved_to(seq_len - count, pool.rows, pool.window)
        if mark is None:
            out[piece] = math.nan
        else:
            new = {"x": x[piece], "dt": dt[piece].float(), "B": B[piece], "C": C[piece]}
            out[piece] = _continue(pool, slot, mark, new if z is None else {**new, "z": z[piece]}, parameters)
    return out if call.out is None else call.out.copy_(out)


def last_state(pool: Pool, slot: int, dstate: int, parameters: dict[str, Any]) -> torch.Tensor:
    held, state = _recall(pool, slot, _mark(pool, slot), dstate)
    return _scan({**held, "C": held["B"]}, slice(None), state, parameters)[1]


def _mark(pool: Pool, slot: int) -> Mark:
    return Mark(*pool.marks[slot, 0, :4].tolist())


def _continue(
    pool: Pool, slot: int, before: Mark, new: dict[str, torch.Tensor], parameters: dict[str, Any]
) -> torch.Tensor:
    count, dstate = len(new["x"]), new["B"].shape[2]
    held, state = _recall(pool, slot, before, dstate)
    after = before.after(count, pool.rows, pool.window)
    closed = (after.blocks - before.blocks) * BLOCK
    tokens = {
        name: torch.cat((held[name] if name in held else tensor.new_zeros(before.held, *tensor.shape[1:]), tensor))
        for name, tensor in new.items()
    }
    outputs = []
    if closed:
        output, state = _scan(tokens, slice(0, closed), state, parameters)
        outputs.append(output)
    outputs.append(_scan(tokens, slice(closed, None), state, parameters)[0])

    if closed and state is not None:
        _store(pool.states[slot], slice(None), state)
    ring = _ring(pool, after)
    _store(pool.x[slot], ring, tokens["x"][closed:].transpose(0, 1))
    _store(pool.B[slot], ring, tokens["B"][closed:].transpose(0, 1))
    pool.dt[slot][:, ring] = tokens["dt"][closed:].T
    pool.marks[slot, :, : IS_ROUNDED_AT + 1] = pool.marks.new_tensor((*after, False))
    return torch.cat(outputs)[before.held :]


def _store(target: torch.Tensor, rows: Any, value: torch.Tensor) -> None:
    """The kernels count on zeros in the padding."""
    target[:, rows] = torch.nn.functional.pad(value, (0, target.shape[2] - value.shape[2]))


def _ring(pool: Pool, mark: Mark) -> torch.Tensor:
    return torch.arange(mark.first_row, mark.first_row + mark.held, device=pool.x.device) % pool.rows


def _recall(pool: Pool, slot: int, mark: Mark, dstate: int) -> tuple[dict[str, torch.Tensor], torch.Tensor | None]:
    ring, headdim = _ring(pool, mark), pool.states.shape[2]
    held = {"x": pool.x[slot][:, ring, :headdim], "dt": pool.dt[slot][:, ring], "B": pool.B[slot][:, ring, :dstate]}
    state = pool.states[slot, :, :, :dstate] if mark.blocks else None
    return {name: tensor.transpose(0, 1) for name, tensor in held.items()}, state


def _scan(
    tokens: dict[str, torch.Tensor], span: slice, state: torch.Tensor | None, parameters: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = {**{name: tensor[None, span] for name, tensor in tokens.items()}, **parameters}
    initial = None if state is None else state[None]
    out, final = mamba_chunk_scan_combined(**inputs, chunk_size=BLOCK, initial_states=initial, return_final_states=True)
    return out[0], final[0]
