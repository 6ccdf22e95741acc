"""The checks of `paged_decode`. `sizes` are heads, headdim, groups and dstate, and `dtype` is the state's."""

import math
import random
from typing import Any

import torch

from ..cases import Params
from ..draws import Draws, integers
from ..formats import DTYPES
from ..memory import FarApart, Guard
from ..soak import Call
from ..trial import Tensors, Trial
from .pool import PADDING, Batch, Pool, cut, layer

_COLUMNS = 3


def _inputs(draws: Draws, tokens: int, base: Params) -> Tensors:
    """A float32 `out` shows every bit of the sum. With `matrix`, the step and the decay vary within a head."""
    heads, headdim, _, dstate = sizes = base["sizes"]
    inputs = layer(draws, tokens, sizes, DTYPES[base.get("x", "fp32")], base.get("gated", True))
    if "x" not in base:  # some routes take B and C only in 16 bits
        inputs.update(B=inputs["B"].bfloat16().contiguous(), C=inputs["C"].half().contiguous())
    if base.get("matrix"):
        inputs.update(
            A=draws.uniform([heads, headdim, dstate], -9, -1), dt=draws.normal(inputs["x"].shape, torch.float16)
        )
        inputs.update(D=draws.normal([heads, headdim], torch.bfloat16), dt_bias=draws.uniform([heads, headdim], -3, 0))
    return inputs


def _states(draws: Draws, slots: int, base: Params) -> torch.Tensor:
    heads, headdim, _, dstate = base["sizes"]
    return draws.normal([slots, heads, headdim, dstate], DTYPES[base["dtype"]])


def _update(trial: Trial, state: torch.Tensor, inputs: Tensors) -> torch.Tensor:
    """`selective_state_update`, whose inputs have every axis."""
    shapes = {"dt": inputs["x"].shape, "A": state.shape[1:], "D": state.shape[1:3], "dt_bias": state.shape[1:3]}
    full = {name: inputs[name][(..., *[None] * (len(s) - inputs[name].dim()))].expand(s) for name, s in shapes.items()}
    return trial.bundle.selective_state_update(state, **{**inputs, **full}, dt_softplus=True)


def _decode(trial: Trial, state: torch.Tensor, inputs: Tensors, **lists: Any) -> torch.Tensor:
    with trial.forced():
        return trial.bundle.paged_decode(state, **inputs, **lists, dt_softplus=True)


def pieces(trial: Trial, base: Params, modes: list[str], sequences: int, strays: bool = True) -> None:
    """Single tokens, moved states and drafts give the bits of `selective_state_update`, and change no other slot."""
    for mode in modes:
        trial.subject, guard = f"{base} with {mode}", Guard(trial)
        draws, draw = Draws(trial.subject, trial.device), random.Random(trial.subject)
        count = 1 + sequences * _COLUMNS
        pool = Pool(guard, _states(draws, count, base), base.get("flipped", False))
        firsts = range(PADDING + 1, count, _COLUMNS)
        sizes = {slot: 1 if mode == "single" else (_COLUMNS - at) % (_COLUMNS + 1) for at, slot in enumerate(firsts)}
        batch = Batch(trial, draw, sizes, count, mode != "single", strays)
        rows = {slot: [slot + at * (slot in firsts) for at in range(_COLUMNS)] for slot, _ in batch.pieces}
        accepted = {slot: draw.randint(0, _COLUMNS) * (mode == "drafts") for slot in rows}
        lists: dict[str, Any] = {"slots": batch.slots, "cu_seqlens": batch.offsets, "padding_slot": PADDING}
        if mode == "drafts":
            lists.update(slots=batch.listed([*rows.values()]), accepted=batch.listed([*accepted.values()]))
        elif mode == "moved":
            lists["destinations"] = batch.listed([*rows.values()])[:, -1]
        inputs = _inputs(draws, batch.tokens, base)
        if mode != "single":
            lists["out"] = guard.place("out", torch.full_like(inputs["x"], torch.nan), "padded", written=True)
        with guard.watching():
            out = _decode(trial, pool.states, inputs, **lists)

        parts = []
        for piece in batch.served():
            row, outputs = rows[piece.slot], []
            state = pool.expected[row[max(accepted[piece.slot], 1) - 1]][None].clone(
                memory_format=torch.contiguous_format
            )
            for at, token in enumerate(range(piece.tokens.start, piece.tokens.stop)):
                outputs.append(_update(trial, state, cut(inputs, slice(token, token + 1))))
                pool.expected[row[{"single": 0, "moved": -1, "drafts": at}[mode]]] = state[0]
            parts.append(torch.cat(outputs))
        batch.verify(lists.get("out", out), parts)
        pool.verify(trial)


def rounding(trial: Trial, base: Params, seeds: int) -> None:
    """Stochastic rounding picks a neighbour of the float32 state without bias, by its seed and not by its slot.

    The states reach from fp16's subnormal numbers up. By Hoeffding's bound, chance fails the mean once in 10^13.
    """
    trial.subject, draws = str(base), Draws(str(base), trial.device)
    one, first = _inputs(draws, 1, base), _states(draws, 1, base)
    scale = 2.0 ** -(torch.arange(first.shape[2], device=trial.device) % 3 * 9)
    one["x"], first = one["x"] * scale, (first * scale[:, None]).to(first.dtype)
    exact = first.float()
    expected = _update(trial, exact, one)
    inputs = cut(one, integers([0] * (seeds + 1), "int64", trial.device))
    states, slots = first.repeat(seeds + 1, 1, 1, 1), torch.arange(seeds + 1, device=trial.device)
    out = _decode(trial, states, inputs, slots=slots, seed=slots % seeds << 31)
    trial.record({"state": states})
    trial.expect_same("depends on the rounding", {"out": out}, {"out": expected.expand_as(out)})
    trial.expect_same("depends on its slot", {"state": states[-1]}, {"state": states[0]})

    nearest = exact.to(first.dtype)
    other = nearest.nextafter(torch.where(exact > nearest, math.inf, -math.inf).to(first.dtype))
    trial.expect_none((states != nearest) & (states != other), "state is no neighbour of the float32 state")
    trial.expect_none((states[0] == states[1]).all()[None], "state does not depend on the seed")
    chance = (exact.double() - nearest.double()) / (other.double() - nearest.double())
    surplus = (states[:seeds] == other).double() - chance
    for name, terms in (("the nearest", surplus), ("zero", surplus * (other.abs() - nearest.abs()).sign())):
        trial.expect_none((terms.mean().abs() > 4 / math.sqrt(terms.numel()))[None], f"state is biased, as to {name}")


def far_slots(trial: Trial, base: Params) -> None:
    """Slots that lie more than 2^31 elements apart give the bits of a dense pool."""
    trial.subject, draws = str(base), Draws(str(base), trial.device)
    inputs, dense, slots = _inputs(draws, 2, base), _states(draws, 2, base), integers([1, 0], "int32", trial.device)
    far = FarApart(dense.dtype, trial.device).spread({"state": dense}, 0)["state"]
    results = [{"out": _decode(trial, state, inputs, slots=slots), "state": state} for state in (far, dense)]
    trial.expect_same("depends on the strides", *results)
    trial.record(results[1])


def soaked(trial: Trial, base: Params) -> tuple[Tensors, Call]:
    draws, batch, base = (
        Draws("soak", trial.device),
        base["batch"],
        {**base, "sizes": [base["heads"], 64, 1, base["dstate"]]},
    )
    slots, offsets = torch.arange(batch, device=trial.device), 2 * torch.arange(batch + 1, device=trial.device)

    def again(given: Tensors) -> Tensors:
        inputs = dict(given)
        state = inputs.pop("state").clone()
        return {
            "out": _decode(trial, state, inputs, slots=slots, cu_seqlens=None if base["single"] else offsets),
            "state": state,
        }

    return {**_inputs(draws, (1 if base["single"] else 2) * batch, base), "state": _states(draws, batch, base)}, again
