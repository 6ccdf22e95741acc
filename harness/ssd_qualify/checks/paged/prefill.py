"""The checks of `paged_prefill`. `sizes` are heads, headdim, groups and dstate."""

import contextlib
import random
from typing import Any

import torch

from ..cases import Params
from ..draws import Draws
from ..formats import DTYPES
from ..memory import Guard
from ..soak import Call
from ..trial import Tensors, Trial
from .pool import PADDING, Batch, Pool, cut, layer


def _scan(trial: Trial, inputs: Tensors, tokens: slice, initial: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    options = {"chunk_size": 256, "dt_softplus": True, "return_final_states": True, "initial_states": initial}
    out, final = trial.bundle.mamba_chunk_scan_combined(**cut(inputs, None, tokens), **options)
    return out[0], final[0]


def pieces(
    trial: Trial, base: Params, counts: list[int], columns: int, sweep: str | None = None, strays: bool = True
) -> None:
    """Fresh and continued pieces and their checkpoints have the bits of a scan of each, and change no other slot.

    `sweep` names a twin, which is then forced for the scan too.
    """
    trial.subject, guard = f"{base} with {counts} and {columns} checkpoints", Guard(trial)
    draws, draw = Draws(trial.subject, trial.device), random.Random(trial.subject)
    (heads, headdim, _, dstate), slots = base["sizes"], 1 + len(counts) * (1 + columns)
    pool = Pool(guard, draws.normal([slots, heads, headdim, dstate], DTYPES[base["state"]]))
    batch = Batch(trial, draw, dict(enumerate(counts, PADDING + 1)), slots, strays=strays)
    inputs = layer(draws, batch.tokens, base["sizes"], DTYPES[base["dtype"]], gated=bool(columns))
    lists: dict[str, Any] = {"slots": batch.slots, "cu_seqlens": batch.offsets, "padding_slot": PADDING}
    lists["has_initial_state"] = batch.mask([piece.slot % 2 == 1 for piece in batch.pieces])
    for slot in range(2, len(counts) + 1, 2):
        pool.spoil(slot)
    positions = {
        piece.slot: sorted(draw.choice((64, piece.count, draw.randint(0, piece.count))) for _ in range(columns))
        for piece in batch.pieces
    }
    targets = {
        slot: [(slot + len(counts) * (1 + at)) * (0 < slot < slots and (slot + at) % 3 > 0) for at in range(columns)]
        for slot in positions
    }
    if columns:
        lists["checkpoint_positions"] = batch.listed([*positions.values()])
        lists["checkpoint_slots"] = batch.listed([*targets.values()])
    lists["out"] = guard.place("out", torch.full_like(inputs["x"], torch.nan), base.get("out", "dense"), written=True)

    with trial.bundle.force_route(sweep) if sweep else contextlib.nullcontext():
        with guard.watching(), trial.forced():
            trial.bundle.paged_prefill(pool.states, **inputs, **lists, dt_softplus=True)
        parts = []
        for piece in batch.served():
            initial = pool.expected[piece.slot][None].clone() if piece.slot % 2 else None
            for position, target in zip(positions[piece.slot], targets[piece.slot], strict=True):
                if target != PADDING:
                    prefix = slice(piece.tokens.start, piece.tokens.start + min(position, piece.count))
                    pool.expected[target] = _scan(trial, inputs, prefix, initial)[1]
            out, pool.expected[piece.slot] = _scan(trial, inputs, piece.tokens, initial)
            parts.append(out)
    batch.verify(lists["out"], parts)
    pool.verify(trial)


def soaked(trial: Trial, base: Params) -> tuple[Tensors, Call]:
    """One call takes the pool itself, and one goes through the workspace."""
    draws, heads, batch, length = Draws("soak", trial.device), base["heads"], 8, 100
    slots, offsets = torch.arange(batch, device=trial.device), length * torch.arange(batch + 1, device=trial.device)
    checkpoints = {"checkpoint_positions": 10 * slots, "checkpoint_slots": slots + batch}

    def again(given: Tensors) -> Tensors:
        inputs = {**given, "slots": slots, "cu_seqlens": offsets}
        pages = inputs.pop("pages").clone()
        with trial.forced():
            outs = [
                trial.bundle.paged_prefill(pages[:, 1:], **inputs, **more, dt_softplus=True)
                for more in ({}, checkpoints)
            ]
        return {"direct": outs[0], "staged": outs[1], "pages": pages}

    pages = draws.normal([2 * batch, heads + 1, 64, 64], torch.bfloat16)
    return {**layer(draws, batch * length, [heads, 64, 1, 64], torch.bfloat16, False), "pages": pages}, again
