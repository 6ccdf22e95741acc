"""The checks of `paged_conv`."""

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
from .pool import PADDING, Batch, Pool

_SLOTS, _DRAFTS = 4, 3
_COUNTS = (0, 1, 2, 3, 4, 9, 70)


def sessions(trial: Trial, base: Params, modes: list[str], turns: int, strays: bool = True) -> None:
    """Seeded prompts, tokens and rejected drafts in used slots give the bits of one convolution.

    The modes are "accepted" and "seq_lens", which are the two ways to say what a slot keeps.
    """
    for mode in modes:
        trial.subject, guard = f"{base} with {mode}", Guard(trial)
        with guard.watching():
            _session(trial, guard, mode, turns, strays, **base)


def _session(
    trial: Trial, guard: Guard, mode: str, turns: int, strays: bool, dtype: str, dim: int, width: int,
    state: str | None = None, flipped: bool = True, single: bool = False,
) -> None:  # fmt: skip
    draws, draw, kind = Draws(trial.subject, trial.device), random.Random(trial.subject), DTYPES[dtype]
    filter = draws.normal([dim, width], kind), draws.normal([dim], kind)
    pool = Pool(
        guard,
        torch.full((_SLOTS, dim, width - 1 + _DRAFTS), torch.nan, device=trial.device).to(DTYPES[state or dtype]),
        flipped,
    )
    slots = range(PADDING + 1, _SLOTS - 1)  # the last is never named
    histories, accepted = {slot: draws.normal([0, dim], kind) for slot in slots}, dict.fromkeys(slots, 1)
    for turn in range(turns):
        step = ("prompts", "single", "single" if single and mode == "accepted" else "drafts", "single")[turn % 4]
        sizes = {"prompts": _COUNTS[turn == 0 :], "drafts": range(1, _DRAFTS + 2), "single": [1]}[step]
        batch = Batch(trial, draw, {slot: draw.choice(sizes) for slot in slots}, _SLOTS, step != "single", strays)
        if step == "prompts" and turn and batch.served():  # a piece with no tokens leaves its slot as it is
            restarted = draw.choice(batch.served()).slot
            histories = {slot: tokens[: 0 if slot == restarted else None] for slot, tokens in histories.items()}
        seen = [len(histories.get(piece.slot, ())) for piece in batch.pieces]
        options: dict[str, Any] = {"activation": "silu", "padding_slot": PADDING}
        if mode == "seq_lens":
            options["seq_lens"] = batch.listed([n + piece.count for n, piece in zip(seen, batch.pieces, strict=True)])
        elif step == "prompts":
            options["has_initial_state"] = batch.mask([n > 0 for n in seen])
        elif not single:
            options["accepted"] = batch.listed([accepted.get(piece.slot, 1) for piece in batch.pieces])
        x = guard.place("x", draws.normal([batch.tokens, dim], kind), "aligned")
        with trial.instead(None) if single and step != "single" else contextlib.nullcontext(), trial.forced():
            out = trial.bundle.paged_conv(pool.states, x, *filter, batch.slots, batch.offsets, **options)
        parts = []
        for piece in batch.served():
            whole = torch.cat((histories[piece.slot], x[piece.tokens]))
            parts.append(trial.bundle.causal_conv1d_fn(whole.T[None], *filter, activation="silu")[0].T[-piece.count :])
            accepted[piece.slot] = draw.randint(1, piece.count) if step == "drafts" else 1
            histories[piece.slot] = whole[: len(whole) - (piece.count - accepted[piece.slot]) * (step == "drafts")]
        batch.verify(out, parts)
    pool.expected[slots.start : slots.stop] = pool.states[slots.start : slots.stop]
    pool.verify(trial)


def soaked(trial: Trial, base: Params) -> tuple[Tensors, Call]:
    draws, kind, batch, dim = Draws("soak", trial.device), DTYPES[base["dtype"]], base["batch"], base["dim"]
    slots = torch.arange(batch, device=trial.device).flip(0)
    shapes = {"state": [batch, base["width"] - 1, dim], "x": [batch, dim], "weight": [dim, base["width"]]}

    def again(given: Tensors) -> Tensors:
        state = given["state"].clone()
        with trial.forced():
            return {"out": trial.bundle.paged_conv(state.mT, given["x"], given["weight"], None, slots), "state": state}

    return {name: draws.normal(shape, kind) for name, shape in shapes.items()}, again
