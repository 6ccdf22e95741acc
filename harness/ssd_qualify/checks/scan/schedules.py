"""The scan's cases that reach each way of sharing a sweep among SMs, and those that fill the GPU for a soak."""

from ..cases import Cases, Params, Scope
from ..soak import Workloads
from .calls import ALL_OFF, LOOKAHEAD, base_call, needed_marker, packing


def _wraps(scope: Scope) -> bool:
    """Whether this is a sweep that hands states on when its last round would leave SMs idle."""
    is_sweep = bool(scope.slots & {"scan.forward", "scan_backward.reverse"})
    has_handoffs = any(LOOKAHEAD & set(route["slots"]) for route in scope.table)
    return is_sweep and has_handoffs and scope.route.get("family") == "sm90"


def _recomputes(scope: Scope) -> bool:
    """Whether this is a sweep that gives idle SMs later segments, and hands no state on."""
    is_cut = any(argument["name"] in ("room", "segments") for argument in scope.route.get("args", ()))
    return is_cut and bool(scope.slots & {"scan.forward", "scan_backward.reverse"})


def _segmented(scope: Scope) -> list[Params]:
    """From the most segments, of which some are empty, to a few, and then a few rounds of which the last is cut."""
    sizes = ((1, 1, 260, 32), (1, 3, 1100, 72), (1, 21, 700, 64), (3, 97, 300, 8))[: None if scope.full else 1]
    shared = {"groups": 1, "decay": "slow"}
    return [{**shared, **dict(zip(("batch", "heads", "length", "headdim"), each, strict=True))} for each in sizes]


def _wrapped(scope: Scope) -> Params:
    """A little more than one round of pairs, and just enough blocks."""
    dstate = scope.route["admits"]["max_dstate"]
    return base_call(scope, batch=5, heads=56, groups=8, length=8 * dstate + 6, headdim=64, dstate=dstate)


def _few_chains(scope: Scope) -> list[Params]:
    plain = {"batch": 1, "heads": 2, "groups": 1, "headdim": 64, "decay": "slow"}
    return [
        {**plain, "length": 3080, "heads": 3, "dstate": 72},
        {**plain, "length": 4096, "dstate": 256, "dtypes": {"initial_states": "bf16"}},
        {**plain, "length": 3199, "batch": 2, "groups": 2, "dstate": 13},
        {**plain, "length": 3073, "heads": 1, "headdim": 192, "dstate": 136, **ALL_OFF},
    ][: None if scope.full else 1]


def handoffs(scope: Scope) -> Cases:
    """Calls whose sequences are shared between thread blocks are within the bounds of float64."""
    if scope.slots & LOOKAHEAD:
        yield "", {"base": base_call(scope), "variants": _few_chains(scope)}
    elif _recomputes(scope):
        yield "", {"base": base_call(scope), "variants": _segmented(scope)}
    elif _wraps(scope) and (scope.precision, scope.fit("dstate", 256), scope.backward) == ("bf16", 64, False):
        yield "", {"base": _wrapped(scope), "variants": [{"decay": "slow"}]}


def schedules(scope: Scope) -> Cases:
    if scope.slots & LOOKAHEAD:
        yield "", {"base": base_call(scope), "variants": [*_few_chains(scope), {**_few_chains(scope)[0], "heads": 21}]}
    elif _recomputes(scope) and scope.route["language"] == "triton":  # which cuts no table of spans
        yield "", {"base": base_call(scope), "variants": _segmented(scope)[:2]}
    elif _wraps(scope):
        whole, rounds = (
            {"length": 12 * scope.fit("dstate", 256)},
            {"batch": 3, "heads": 97, "groups": 1, "headdim": 128},
        )
        yield "", {"base": {**_wrapped(scope), "decay": "slow"}, "variants": [{}, whole, rounds]}


def soak(scope: Scope) -> Workloads:
    """A backward call launches every kernel of its dtype and dstate, so the sweeps' cases soak the others too.

    7 rows of 64 heads make three rounds of a resident sweep, and a fourth that is cut into segments.
    """
    route, marker = scope.route, needed_marker(scope)
    in_cuda, widest = route["language"] == "cuda", route["admits"].get("max_dstate", 128)
    base = base_call(scope, heads=64, groups=8, batch=7, length=390 if in_cuda else 134, headdim=64, dstate=widest)
    bare = {"z": False, "dstate": scope.fit("dstate", widest // 2 + 8)}  # at 256, a tile of dstate stays empty
    lengths, scaled = [700, 0, 65, 390, 7, 256, 900], ["heads", "groups"]
    if not in_cuda and route["tile"].get("channels", 64) < 64:
        base["batch"] = 4
    packed = {**base, **bare, **packing("cu_seqlens", lengths)}
    if scope.slots & LOOKAHEAD:
        yield "", {**base, "batch": 1, "length": 3100, "heads": 16, "groups": 8, "dstate": 128, "z": False}, scaled
        return
    if _wraps(scope) and (not scope.backward or (scope.precision, widest) in (("bf16", 128), ("fp16", 64))):
        yield "wrapped", {**_wrapped(scope), "z": False}, scaled
    if marker:
        yield "", {**base, **packing(marker, lengths, rows=1), "dtype": "bf16", "z": False}, scaled
    elif not scope.backward:
        yield "", {**base, **(bare if in_cuda else {})}, scaled
    elif "scan_backward.reverse" in scope.slots or scope.is_twin:
        yield "gated", base, scaled
        if in_cuda and "scan_backward.states" in scope.slots:
            yield "packed", packed, scaled
    elif "scan_backward.states" in scope.slots:
        yield "packed", packed, scaled
    elif "scan_backward.projections" in scope.slots and in_cuda and (scope.precision, widest) == ("bf16", 256):
        yield "long", {**base, "batch": 2, "length": 4096, "dstate": 128, "z": False}, scaled
