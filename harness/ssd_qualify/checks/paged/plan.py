"""Which cases of the paged functions each suite runs, from a route's `slots`, `admits` and `tile` alone."""

from ..cases import Cases, Check, Params, Scope, check
from ..formats import FLOATS
from ..public.plan import Host, rows
from ..soak import Workloads, soak_check
from . import conv, decode, prefill, random_calls


def _is_general(scope: Scope) -> bool:
    return "dtype" not in scope.route["admits"]


def _is_single(scope: Scope) -> bool:
    """The route takes only single tokens, with no offsets."""
    return bool(scope.route["admits"].get("single"))


def _sessions(scope: Scope) -> Cases:
    base: Params = {
        "dtype": scope.precision,
        "dim": scope.route["tile"]["channels"] + 8 if scope.roomy else 8,
        "width": 4,
    }
    variants: list[Params] = [{}]
    if _is_general(scope):
        variants = [{"dim": base["dim"] - 3, "width": 8, "state": "fp32", "flipped": False}]
        variants += [{"dtype": dtype, "width": width} for dtype, width in zip(FLOATS, (1, 2, 4), strict=True)]
    modes, base = ["accepted", "seq_lens"], {**base, "single": _is_single(scope)}
    for at, variant in enumerate(variants[: None if scope.full else 1]):
        turns = 12 if scope.full else 5 if scope.roomy else 2 if _is_single(scope) else 4
        yield (
            str(at),
            {"base": {**base, **variant}, "modes": modes, "turns": turns, "strays": scope.roomy or scope.first},
        )


def _conv_soak(scope: Scope) -> Workloads:
    yield (
        "",
        {"dtype": scope.precision, "batch": 256, "dim": 16 * scope.route["tile"]["channels"], "width": 4},
        ["batch"],
    )


def _decode_base(scope: Scope, **changes: object) -> Params:
    """A ragged last program and last lanes."""
    sizes = [4, 67, 2, 120] if scope.roomy else [1, 3, 1, 16]
    general = {"sizes": [*sizes[:3], sizes[3] - 3], "matrix": True, "flipped": True} if _is_general(scope) else {}
    return {"dtype": scope.precision, "sizes": sizes, **general, **changes}


def _pieces(scope: Scope) -> Cases:
    modes = ["single"] if _is_single(scope) else ["drafts", "single", "moved"][: None if scope.roomy else 1]
    yield (
        "",
        {
            "base": _decode_base(scope),
            "modes": modes,
            "sequences": 5 if scope.roomy else 1,
            "strays": scope.roomy or scope.first,
        },
    )
    for at, dstate in enumerate((8, 64, 136, 256) if scope.full else ()):  # each size of team
        dtype = FLOATS[at % 3] if _is_general(scope) else scope.precision
        base = _decode_base(scope, dtype=dtype, x=FLOATS[1 + at % 2], gated=False, sizes=[3, 64, 1, dstate])
        yield str(dstate), {"base": base, "modes": modes, "sequences": 3}


def _waves(scope: Scope) -> Cases:
    """Every lane holds a part of a state that is updated in place, so that waves which shared one would show."""
    base = _decode_base(scope, sizes=[1, 35, 1, 120])
    yield "", {"base": base, "modes": ["single" if _is_single(scope) else "drafts"], "sequences": 1, "strays": False}


def _rounding(scope: Scope) -> Cases:
    for dtype in ("bf16", "fp16"):
        if not _is_single(scope) and (dtype == scope.precision or (_is_general(scope) and scope.roomy)):
            yield dtype, {"base": _decode_base(scope, dtype=dtype), "seeds": 64 if scope.roomy else 2}


def _far_slots(scope: Scope) -> Cases:
    if scope.first or _is_general(scope):  # the routes of one form differ in no address
        yield "", {"base": _decode_base(scope)}


def _decode_soak(scope: Scope) -> Workloads:
    sizes = {"batch": 2 if _is_general(scope) else 16, "heads": 64, "dstate": 128, "single": _is_single(scope)}
    yield "", {"dtype": scope.precision, "x": "bf16", **sizes}, ["heads"]


def _prefills(scope: Scope) -> Cases:
    """Only a call with checkpoints is sure to move states, so the plan's route takes those without."""
    moves = "paged_prefill.move" in scope.slots
    if not scope.roomy:
        base = {"dtype": scope.precision, "state": "fp16" if moves else "fp32", "sizes": [1, 8, 1, 8]}
        yield "", {"base": base, "counts": [66] if moves else [3, 2], "columns": int(moves), "strays": not moves}
        return
    counts, dtypes = [130, 64, 1, 0, 333, 200], scope.options.precisions or FLOATS
    pairs = [(dtype, state) for dtype in FLOATS if dtype in dtypes for state in FLOATS][: None if scope.full else 1]
    for at, (dtype, state) in enumerate(pairs):
        base = {"dtype": dtype, "state": state, "sizes": [4, 72, 2, (56, 128, 248)[(at + at // 3) % 3]]}
        yield f"{dtype}-{state}", {"base": base, "counts": counts, "columns": moves * (1 + at % 3)}
    if scope.full:
        base = {"dtype": scope.precision, "state": "fp32"}
        yield (
            "odd",
            {"base": {**base, "sizes": [3, 13, 3, 21], "out": "padded"}, "counts": counts, "columns": 2 * moves},
        )
        yield "long", {"base": {**base, "sizes": [8, 64, 1, 64]}, "counts": [3000], "columns": int(moves)}
        twins = [
            route for route in scope.table if "scan.forward" in route["slots"] and scope.target in route["twin_on"]
        ]
        dtype = scope.precision if scope.options.precisions else "bf16"
        for twin in (twin for twin in twins if twin["admits"] == {"dtype": dtype, "max_dstate": 128}):
            sizes = {**base, "dtype": dtype, "sizes": [4, 72, 2, 56]}
            yield twin["name"], {"base": sizes, "counts": counts, "columns": int(moves), "sweep": twin["name"]}


def _prefill_soak(scope: Scope) -> Workloads:
    """The two routes run together, so one case soaks both."""
    if "paged_prefill.move" in scope.slots:
        yield "", {"heads": 64}, ["heads"]


def _public(host: Host) -> tuple[Check, ...]:
    return rows(random_calls.stories, random_calls.compiled, host, "public", "have the bits of the unpaged function")


_EVERY = "full quick sanitizer interpreter"

CHECKS = {
    "paged_conv": (
        check(conv.sessions, _sessions, _EVERY),
        soak_check(conv.soaked, _conv_soak),
        *_public(Host("paged_conv.pieces", {"usual": True, "single": False}, 1)),
    ),
    "paged_decode": (
        check(decode.pieces, _pieces, _EVERY),
        check(decode.pieces, _waves, "sanitizer emulator", name="races"),
        check(decode.rounding, _rounding, "full quick interpreter"),
        check(decode.far_slots, _far_slots, "full", exclusive=True),
        soak_check(decode.soaked, _decode_soak),
        *_public(Host("paged_decode.pieces", {"vectors": True, "single": False}, 1)),
    ),
    "paged_prefill": (
        check(prefill.pieces, _prefills, _EVERY),
        soak_check(prefill.soaked, _prefill_soak),
        *_public(Host("paged_prefill.plan", {}, 1, stand_ins={})),
    ),
}
