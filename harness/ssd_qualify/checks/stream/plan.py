"""Which streaming cases each suite runs, from a route's `slots` and `admits` alone.

The portable routes always run together, so each takes other dtypes and seeds.
"""

from typing import Any

from ..binding import once
from ..cases import Cases, Params, Scope, check
from ..formats import FLOATS
from ..public.plan import Host, rows
from ..soak import Workloads, soak_check
from . import checks, paged
from .random_calls import sessions

_PORTABLE = ("stream.plan", "stream.gather", "stream.scatter")


def _turn(scope: Scope) -> int | None:
    """Which of the portable routes this is, or None for a step."""
    return next((at for at, slot in enumerate(_PORTABLE) if slot in scope.slots), None)


def _widest(scope: Scope) -> int:
    return int(scope.route["admits"].get("max_dstate", (64, 128, 256)[_turn(scope) or 0]))


def _base(scope: Scope, **changes: Any) -> Params:
    """Ragged, but in whole vectors. Every dstate is above half of the route's limit, where it is selected."""
    turn = _turn(scope)
    dtype = scope.precision if turn is None or scope.options.precisions else FLOATS[turn]
    base = {"dtype": dtype, "headdim": 72, "dstate": _widest(scope) - 8}
    if scope.suite == "sanitizer":
        base.update(heads=2, groups=1, slots=3)
    elif not scope.roomy:
        base.update(heads=1, groups=1, slots=3, headdim=8, dstate=8, window=2, width=2)
    return {**base, **changes}


def _splits(scope: Scope) -> Cases:
    widest, full = _widest(scope), scope.full
    variants: dict[str, Params] = {
        "ragged": {"D": "channel"},
        "odd": {"headdim": 13, "dstate": widest // 2 + 1, "heads": 3, "groups": 3, "window": 64, "width": 3},
        "bare": {"headdim": 64, "dstate": widest, "groups": 1, "window": 0, "D": None, "bare": True},
        "wide": {"headdim": 131, "dstate": widest - 3, "heads": 2, "window": 17, "width": 2, "D": "channel"},
    }
    for label, variant in list(variants.items())[: None if full else 2]:
        yield label, {"base": _base(scope, **variant), "seed": scope.route["name"] + label, "turns": 45 if full else 25}


def _boundaries(scope: Scope) -> Cases:
    if scope.suite == "interpreter":
        yield "", {"base": _base(scope), "calls": [[60, 1], [7]]}
        return
    calls = [[63, 64, 1], [1, 0, 200], [16, 17, 15], [1, 65, 16]]
    yield "", {"base": _base(scope), "calls": calls}
    if scope.suite == "sanitizer":
        yield "odd", {"base": _base(scope, headdim=13, dstate=_widest(scope) - 3, window=0), "calls": calls[:3:2]}
    if scope.full:  # more pieces than the plan takes at once, and more programs than the GPU does
        many = [[(slot * factor) % 41 for slot in range(150)] for factor in (7, 11, 13)]
        yield "many", {"base": _base(scope, slots=150, headdim=8), "calls": many}


def _races(scope: Scope) -> Cases:
    """The second piece closes a block and goes on into the next."""
    yield "", {"base": _base(scope, heads=1, headdim=8, window=0), "calls": [[60], [9], [1]]}


def _rewinds(scope: Scope) -> Cases:
    for window in (5, 64)[: 2 if scope.full else 1] if scope.roomy else (2,):
        yield f"window-{window}", {"base": _base(scope, window=window), "rounds": 5 if scope.full else 1}


def _bad_indices(scope: Scope) -> Cases:
    calls: list[Params] = [
        {"slots": [1, 3, 2, -7], "length": 30, "offsets": [-5, 4, 8, 2, 2**31 - 1]},
        {"slots": [2**32, 0, -(2**32), 2**63 - 1], "length": 1},
        {"slots": [3, 1, -(2**31) + 1], "length": 20},
        {"slots": [2, 0, 1], "length": 90, "offsets": [-(2**40), 9, 2**32 + 7, 12]},
        {"slots": [0, 1], "length": 16, "offsets": [200, 100, 0]},
        {"slots": [3, 2**31 - 1, 0], "length": 70, "offsets": [20, 23, 45, 50]},
    ]
    count = 1 if scope.suite == "interpreter" else None if scope.roomy else 4
    yield "", {"base": _base(scope, slots=3), "calls": calls[:count]}


def _graph(scope: Scope) -> Cases:
    yield "decode", {"base": _base(scope), "replays": 120 if scope.full else 45, "packed": False}
    if scope.full:
        yield "packed", {"base": _base(scope), "replays": 45, "packed": True}


def _other_sweeps(scope: Scope) -> Cases:
    """The portable routes share out the sweeps that other GPUs would put between them."""
    twins = [route for route in scope.table if "scan.forward" in route["slots"] and scope.target in route["twin_on"]]
    for at, twin in enumerate(twins):
        dtype, dstate = twin["admits"]["dtype"], twin["admits"]["max_dstate"] - 8
        if at % len(_PORTABLE) == _turn(scope) and dtype in (scope.options.precisions or (dtype,)):
            base = _base(scope, dtype=dtype, dstate=dstate)
            yield twin["name"], {"base": base, "sweep": twin["name"], "seed": twin["name"], "turns": 12}


def _float64(scope: Scope) -> Cases:
    if scope.roomy:
        yield "", {"base": _base(scope), "pieces": [1, 1, 16, 45, 1, 1, 17, 150, 16, 9, 1]}
    else:
        sizes = {"batch": 1, "heads": 2, "groups": 1, "headdim": 8, "dstate": 8}
        yield "", {"base": {"dtype": _base(scope)["dtype"], **sizes}, "pieces": [60, 9, 1]}


def _far_slots(scope: Scope) -> Cases:
    """The states, and the kept x or B, have more than 2^31 elements. fp16 has the addresses of bf16."""
    if scope.precision != "fp16":
        dstate = 64 if _turn(scope) is not None else _widest(scope)
        base = {"heads": 4, "groups": 4, "headdim": 64, "dstate": dstate, "slots": 2**31 // (4 * 64 * dstate) + 3}
        yield "", {"base": _base(scope, **base, width=2, **({} if scope.options.precisions else {"dtype": "bf16"}))}


def _large_state(scope: Scope) -> Cases:
    """Only for routes that say they scale the state. The portable ones rely on the sweeps between them."""
    sweeps = [route for route in scope.table if "scan.forward" in route["slots"]]
    scaling = any(route.get("scales_state") for route in ([scope.route] if _turn(scope) is None else sweeps))
    if scaling and _base(scope)["dtype"] == "fp16":
        pieces = [300, 1, 16, 16, 1, 45, 1, 1, 16, 150, 16, 16, 1]
        yield "", {"base": _base(scope, z=False, bias=False, large=True), "pieces": pieces}


def _pages(scope: Scope) -> Cases:
    """A bundle from before the paged functions has no such cache."""
    if scope.serves("paged_decode.pieces"):
        yield (
            "",
            {
                "base": _base(scope),
                "seed": scope.route["name"],
                "turns": 30 if scope.full else 12 if scope.roomy else 2,
            },
        )
        if scope.full:
            yield (
                "odd",
                {"base": _base(scope, headdim=13, dstate=_widest(scope) - 3, window=64), "seed": "odd", "turns": 20},
            )


def _soak(scope: Scope) -> Workloads:
    """The portable routes always run together, so one case soaks all three."""
    if _turn(scope) in (None, 0):
        base = _base(scope, heads=64, groups=8, headdim=64, slots=21, dstate=_widest(scope))
        yield "", {**base, **({"dtype": "bf16", "slots": 14} if _turn(scope) == 0 else {})}, ["heads", "groups"]


_RACES = "One head crosses the end of a block, in calls that are small enough for racecheck."

CHECKS = {
    "stream": (
        check(checks.splits, _splits, "full quick"),
        check(checks.boundaries, _boundaries, "full quick sanitizer interpreter"),
        check(checks.boundaries, _races, "sanitizer", _RACES, name="races"),
        check(checks.token_by_token, once(_base, count=140), "full"),
        check(checks.rewinds, _rewinds, "full quick first"),
        check(checks.reuse, once(_base, length=150), "full quick"),
        check(checks.bad_indices, _bad_indices, "full quick sanitizer first"),
        check(paged.pages, _pages, "full quick first"),
        check(checks.graph, _graph, "full quick"),
        check(checks.other_sweeps, _other_sweeps, "full"),
        check(checks.float64, _float64, "full quick emulator"),
        check(checks.far_slots, _far_slots, "full", exclusive=True),
        check(checks.large_state, _large_state, "full quick"),
        soak_check(checks.soaked, _soak),
        *rows(sessions, sessions, Host("stream.plan", {}, turns=1), "public", "have the bits of a prefill"),
    )
}
