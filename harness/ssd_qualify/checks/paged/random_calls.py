"""The stories of the paged functions at random sizes, with no route forced."""

from collections.abc import Callable
from functools import partial

import torch

from ..cases import Params
from ..draws import Draws, integers
from ..formats import DTYPES, FLOATS
from ..public.call import Dice
from ..public.promises import compile_whole, drawn
from ..trial import Trial
from . import conv, decode, prefill
from .pool import PADDING, layer


def _sizes(dice: Dice) -> list[int]:
    if dice.anchor:
        return [1, 8, 1, 16]
    groups, dstate = dice.randint(1, 3), 8 * dice.extent(dice.sized(2, 32, 16))
    return [groups * dice.sized(1, dice.randint(1, 3), 16), 8 * dice.extent(dice.sized(1, 17, 8)), groups, dstate]


def _conv(dice: Dice) -> Params:
    base = {"dtype": dice.dtype, "dim": 8, "width": 4}
    if not dice.anchor:
        base.update(dim=dice.extent(dice.sized(8, 1100, 40000)), flipped=dice.flip(0.7))
        base.update(width=dice.choice((4, dice.randint(2, 8))))
    return {"base": base, "modes": [dice.choice(("accepted", "seq_lens"))], "turns": dice.sized(1, 6, 4)}


def _decode(dice: Dice) -> Params:
    base = {"dtype": dice.dtype, "sizes": _sizes(dice)}
    if not dice.anchor:
        base.update(x=dice.choice(("bf16", "fp16")), gated=dice.flip(), matrix=dice.flip(0.2))
    mode = "drafts" if dice.anchor else dice.choice(("drafts", "single", "moved"))
    return {"base": base, "modes": [mode], "sequences": dice.sized(1, dice.randint(1, 5), 24)}


def _prefill(dice: Dice) -> Params:
    base = {"dtype": dice.dtype, "sizes": _sizes(dice), "state": "fp32" if dice.anchor else dice.choice(FLOATS)}
    counts = [dice.extent(dice.sized(3, 400, 1500)) for _ in range(dice.sized(1, dice.randint(1, 4), 6))]
    return {"base": base, "counts": counts, "columns": 0 if dice.anchor else dice.choice((0, 0, 1, 2))}


_STORIES: dict[str, tuple[Callable[..., None], Callable[[Dice], Params]]] = {
    "paged_conv": (conv.sessions, _conv),
    "paged_decode": (decode.pieces, _decode),
    "paged_prefill": (prefill.pieces, _prefill),
}


def stories(trial: Trial, subject: str, base: Params, seeds: list[str]) -> None:
    story, draw = _STORIES[subject]
    for seed in seeds:
        dice = Dice(subject, base, seed)
        spec = draw(dice)
        with drawn(trial, seed, spec):
            story(trial, **spec, strays=not dice.anchor)


def compiled(trial: Trial, subject: str, base: Params, seeds: list[str], backend: str) -> None:
    for seed in seeds:
        dice, draws, dtype = Dice(subject, base, seed), Draws(seed, trial.device), DTYPES[base["dtype"]]
        sizes, listed = _sizes(dice), partial(integers, dtype=dice.index(), device=trial.device)
        edges = [0, 1, 3, 3 + dice.extent(dice.sized(3, 90, 90))]
        lists = {"slots": listed([2, PADDING, 1]), "cu_seqlens": listed(edges), "padding_slot": PADDING}
        if subject == "paged_conv":
            dim = sizes[0] * sizes[1]
            state, shapes = draws.normal([3, 3, dim], dtype).mT, {"x": [edges[-1], dim], "weight": [dim, 4]}
            inputs: Params = {"bias": None, **{name: draws.normal(shape, dtype) for name, shape in shapes.items()}}
        else:
            state = draws.normal([3, sizes[0], sizes[1], sizes[3]], dtype)
            inputs = {name: each.contiguous() for name, each in layer(draws, edges[-1], sizes, dtype, True).items()}
            inputs["dt_softplus"] = True
        function, results = getattr(trial.bundle, subject), []
        with drawn(trial, seed, f"{sizes} cut at {edges}"):
            torch.compiler.reset()
            for call in (function, compile_whole(function, backend)):
                own = state.clone()
                results.append({"out": call(own, **inputs, **lists), "state": own})
            trial.record(results[0])
            trial.expect_same(f"differs between eager and {backend}", results[1], results[0])
