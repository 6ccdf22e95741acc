"""Which scan cases each suite runs, from a route's `slots`, `admits` and `tile` alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from .. import common
from ..binding import Binder, once, repeated
from ..cases import K_CASES, TAIL_CASES, Cases, Check, Params, Planner, Scope
from ..formats import FLOATS
from ..public.plan import Host, public_checks
from . import checks, schedules
from .calls import (
    ALL_OFF,
    LOOKAHEAD,
    base_call,
    edge_of,
    fitted_sizes,
    markers,
    model_sizes,
    needed_marker,
    packed_if_needed,
    packing,
    swept,
)
from .random_calls import RandomScan
from .random_layer import RandomLayer
from .spec import ANY_DTYPE, BLOCK, PER_TOKEN
from .subject import Scan


def _lengths(scope: Scope) -> Cases:
    """Lengths from 0, round the edge of every block and chunk, are within the bounds of float64."""
    options, edge, marker = scope.options, edge_of(scope), needed_marker(scope)
    given = sorted({*(options.k_cases or ()), *(options.tail_cases or ())})
    if given:
        # A call of length 0 alone would not launch every backward route.
        groups = {"given": [*given, 1] if given == [0] else given}
    elif scope.suite == "sanitizer":
        groups = {"": [7, 5 * BLOCK + 1]}
    elif not scope.roomy:
        groups = {"": [259 if scope.backward and scope.first else 70]}
    else:
        listed = sorted({*K_CASES, *TAIL_CASES}, reverse=True)
        chunks = [edge - 1, edge, edge + 64, 2 * edge - 1, 2 * edge, 2 * edge + 1, 3 * edge + 65]
        groups = {"listed": listed, **({"chunk-edges": chunks} if edge > BLOCK else {})}
    for label, lengths in groups.items():
        if scope.suite == "quick" and not given:
            lengths = lengths[::3]
        variants = [packing(marker, [3, *lengths], rows=1)] if marker else [{"length": length} for length in lengths]
        yield label, {"base": base_call(scope), "variants": variants}
    if scope.full and not given:
        yield from swept(scope, [{"length": 4099, "decay": "slow"}], "long", batch=1)


def _races(scope: Scope) -> Cases:
    """A few programs reuse every buffer, in calls that are small enough for racecheck.

    Every loop turns often enough to reuse its buffers. Only CUDA C++ routes schedule their own work.
    """
    tile, lengths = scope.route["tile"], [5 * BLOCK + 1, 0, 7]
    if scope.route["language"] == "cuda":
        variants = [{"length": lengths[0]}, packing("cu_seqlens", lengths), {"heads": 140, "length": 70, "headdim": 8}]
        yield "", {"base": base_call(scope), "variants": variants[: 3 if tile.get("tokens") == BLOCK else 2]}
    else:
        sizes = fitted_sizes(scope, 8, tile.get("states", 8) + 8)
        heads = 1 if tile.get("tokens") == BLOCK else 4
        variant = packed_if_needed(scope, lengths) or {"length": 4 * BLOCK + 6}
        yield "", {"base": base_call(scope, heads=heads, **sizes), "variants": [variant]}


def _tiles(scope: Scope) -> Cases:
    """One call that fills a tile of tokens, channels and states, and starts the next, is within the bounds of float64.

    A backward call launches every kernel of its dtype, so the sweeps' cases serve the others too.
    """
    tile = scope.route["tile"]
    if "scan.forward" in scope.route["slots"]:
        sizes = fitted_sizes(scope, 72 if scope.backward else tile.get("channels", 64) + 8, tile.get("states", 64) + 8)
        yield "", {"base": base_call(scope, length=BLOCK + 6, heads=2, **sizes), "variants": [{}]}


def _shapes(scope: Scope) -> Cases:
    """Tiny, odd and the widest values of headdim, dstate, heads and groups are within the bounds of float64."""
    tile = scope.route["tile"]
    channels, states = tile.get("channels", 64), tile.get("states", 64)
    pairs = [(channels + 1, states + 1), (1, 1), (7, 9), (128, 256), (channels - 1, states - 1), (channels, states)]
    pairs += [(2 * channels + 8, 17), (33, 255), (200, 129)]
    variants = [fitted_sizes(scope, *pair) for pair in pairs]
    variants += [{"heads": heads, "groups": groups} for heads, groups in ((1, 1), (3, 3), (15, 3), (17, 1))]
    tiny = {"length": 8, "heads": 2, "groups": 1, "chunk_size": 4, **fitted_sizes(scope, 4, 4)}
    odd = {"length": 9, "heads": 3, "groups": 1, "D": "channel", **fitted_sizes(scope, 5, 3)}
    yield from swept(scope, [tiny, *variants, odd] if scope.roomy else [tiny, {**odd, "heads": 1}])


def _options(scope: Scope) -> Cases:
    """Each optional argument alone, none of them, and all together are within the bounds of float64."""
    alone: list[Params] = [{"z": True}, {}, {"D": "head"}, {"D": "channel"}, {"bias": True}, {"softplus": True}]
    alone += [{"initial": "row"}, {"final": True}, {"limit": [0.004, 0.05]}]
    variants = [{"D": "channel", "limit": [0.004, 0.05]}, *({**ALL_OFF, **option} for option in alone)]
    if scope.backward:
        variants += [{"flows": ["final_states"], "decay": "slow"}, {"flows": ["out"], "z": False}]
    yield from swept(scope, variants if scope.roomy else [variants[0], {**ALL_OFF, "length": 9}])


def _dtypes(scope: Scope) -> Cases:
    """Parameters and states in each of the three dtypes are within the bounds of float64."""
    variants: list[Params] = [
        {"dtypes": {name: FLOATS[(at + turn) % 3] for at, name in enumerate(ANY_DTYPE)}} for turn in range(3)
    ]
    if "dtype" not in scope.route["admits"]:
        variants += [{"dtypes": {}, "dtype": dtype} for dtype in FLOATS[1:]]
    yield from swept(scope, variants, **packing("cu_seqlens", [70, 33]), D="channel")


def _steep(scope: Scope) -> Cases:
    """Steep and total decay, at every token or among gentle ones, is within the bounds of float64."""
    variants: list[Params] = [
        {"decay": "mixed", "bias": False, "softplus": False},
        {"decay": "steep"},
        {"decay": "spiked"},
        {"decay": "total"},
    ]
    for variant in variants[: None if scope.full else 1]:
        yield from swept(scope, [variant], str(variant["decay"]), dtypes={"dt": "fp32"})


def _packed(scope: Scope) -> Cases:
    """Packed and empty sequences, on and off the edges of blocks, are within the bounds of float64."""
    edge = edge_of(scope)
    layouts = [[1, edge - 1, 0, edge, edge + 1, 7, 0], [64, 128, 64], [0, 0, 5], [500, 700, 900]]
    if not scope.full:
        layouts = layouts[:1] if scope.suite != "interpreter" else [[3, 0, 66]]
    for marker in markers(scope):
        variants = [packing(marker, lengths, 2 if scope.roomy else 1) for lengths in layouts]
        if scope.full:
            many = packing(marker, [at * 7 % 5 for at in range(2100 if needed_marker(scope) else 300)])
            variants.append({**many, "heads": 2, "groups": 1, "index": "int64", **fitted_sizes(scope, 8, 8)})
        if scope.full and marker == "cu_seqlens":
            plain = {**packing(marker, [30, 0, 70]), "dtypes": {}}
            variants += [{**plain, "initial": "row"}, {**plain, "initial": None, "final": False}]
            variants += [{**plain, "labels": [[[0, 50], [1, 50]]]}, packing(marker, [0, 0])]
            variants += [{**plain, "flows": ["varlen_states"]}] * scope.backward
        yield marker, {"base": base_call(scope), "variants": variants}


def _bad_boundaries(scope: Scope) -> Cases:
    """Negative, decreasing and 64-bit values of seq_idx and cu_seqlens give the documented result."""
    offsets = [[-5, 70, 20, 2**31 - 1, 90], [9, 30, 60], [-(2**40), 2**32 + 7, 2**62], [200, 100, 0]]
    labels = [[[5, 10], [-1, 1], [5, 60], [2**31 - 1, 29]], [[0, 50], [2**32, 1], [-(2**62), 49]]]
    by_marker: dict[str, list[Params]] = {
        "cu_seqlens": [{"offsets": values, "varlen": True, "initial": "sequence"} for values in offsets],
        "seq_idx": [{"labels": [runs]} for runs in labels],
    }
    for marker in markers(scope):
        variants = by_marker[marker][: None if scope.full or needed_marker(scope) else 1]
        for variant in variants:
            values = variant.get("offsets") or [label for label, _ in variant["labels"][0]]
            variant["index"] = "int64" if max(map(abs, values)) >= 2**31 else "int32"
        yield marker, {"base": base_call(scope, batch=1, length=100), "variants": variants}


def _groupings(scope: Scope) -> Iterator[tuple[str, Params]]:
    """Three sequences side by side, in each way that a call can hold them."""
    edge = edge_of(scope)
    lengths = [37, 2 * edge + 9, edge + 3] if scope.roomy else [5, 70, 3]
    for marker in markers(scope)[::-1][: 2 if scope.full else 1]:
        # A sequence alone has one last state, so only one of the two that it has here may carry a gradient.
        flows = ["out", "varlen_states" if marker == "cu_seqlens" else "final_states"]
        yield marker, base_call(scope, **packing(marker, lengths, rows=1), flows=flows)
    if not needed_marker(scope) and scope.full:
        yield "batch", base_call(scope, batch=3)


def _independence(scope: Scope) -> Cases:
    for label, base in _groupings(scope):
        yield label, {"base": base}
    if scope.full and not needed_marker(scope):
        # More work than the GPU takes at once, so that a program goes on from one sequence to the next.
        yield "waves", {"base": base_call(scope, batch=3, heads=96, **model_sizes(scope))}


def _non_finite(scope: Scope) -> Cases:
    """A sequence's first token is within reach of the one before it, and its last of the one after."""
    leaky = [["x", "nan"], ["B", "inf"], ["dt", "nan"], ["C", "nan"]][: 4 if scope.full else 1]
    planted = [[*kind, token] for kind in leaky + [["out", "nan"]] * scope.backward for token in (0, -1)]
    if scope.full:
        planted += [["x", "-inf", 70], ["dt", "inf", 70], ["z", "nan", 64], ["B", "nan", 64]]
    for label, base in _groupings(scope):
        yield label, {"base": base, "victim": 1, "planted": planted}


def _once(scope: Scope, base: Params | None = None, **params: Any) -> Cases:
    if not needed_marker(scope):
        yield "", {"base": base_call(scope, **(base or {})), **params}


def _selection(scope: Scope) -> Cases:
    request = {"dtype": scope.precision, **fitted_sizes(scope, 64, 256)}
    if scope.selectable(request)[:1] == [scope.route["name"]]:
        yield from _once(scope, request)


def _prefix(scope: Scope) -> Cases:
    yield from _once(scope, lengths=[1, 17, 63, 64, 65, 129] if scope.roomy else [17, 65])


def _later_tokens(scope: Scope) -> Cases:
    for label, values in (("small", ["-0", "subnormal", "large"]), ("largest", ["largest"])):
        for _, params in _once(scope, start=101 if scope.roomy else 37, values=values):
            yield label, params


def _cut(scope: Scope) -> Cases:
    length, edges = (470, [64, 192, 448]) if scope.roomy else (70, [64])
    yield from _once(scope, {"batch": 1, "length": length, "decay": "slow"}, edges=edges)


def _chunk_size(scope: Scope) -> Cases:
    yield from _once(scope, sizes=[1, 64, 100, 4096] if scope.roomy else [4])


def _strides(scope: Scope) -> Cases:
    layouts = ["projection", "sequence_major", "offset", "aligned", "padded", "transposed"]
    base = base_call(scope, **packed_if_needed(scope, [30, 70]), D="channel")
    if not scope.roomy:
        base.update(batch=2, length=9)
    layouts, broadcast = (layouts, [0, 1, 2, 3]) if scope.full else (layouts[:3], [1])
    yield "", {"base": base, "layouts": layouts, "broadcast": broadcast}


def _poison(scope: Scope) -> Cases:
    variants = [packing(markers(scope)[0], [5, 0, 70]), {}, fitted_sizes(scope, 13, 21)]
    yield "", {"base": base_call(scope), "variants": variants[: 3 if scope.full else 1]}


def _repeat(scope: Scope) -> Params:
    large = {"heads": 72, **model_sizes(scope)} if scope.full and not needed_marker(scope) else {}
    return base_call(scope, **large, **packed_if_needed(scope, [30, 70]))


def _large_state(scope: Scope) -> Cases:
    """With fp16 inputs, a float32 state above 65504 still gives results within the bounds of float64.

    Only for routes that say they scale the state. Those of earlier bundles round it to fp16 as it is.
    """
    scaling = [route for route in scope.table if route.get("scales_state")]
    whole_pass = not scope.backward or any("scan_backward.projections" in route["slots"] for route in scaling)
    if scope.precision == "fp16" and scope.route in scaling and whole_pass:
        variants = [{"initial": None}, {"initial": "row"}]
        gated = "scan_backward.gate" in scope.slots
        yield "", {"base": base_call(scope, length=582, z=gated, bias=False, large=True), "variants": variants}


def _graph(scope: Scope) -> Cases:
    for marker in markers(scope)[: 1 if scope.suite == "quick" else 2]:
        yield marker, {"base": base_call(scope, **packing(marker, [70, edge_of(scope) + 9]))}


def _model(scope: Scope) -> Params:
    sizes = {"batch": 8, "length": 576, "heads": 80, "groups": 1, **model_sizes(scope)}
    packed = packed_if_needed(scope, [60 + at * 37 % 60 for at in range(24)])
    return base_call(scope, **{**sizes, **packed, "dtypes": {}})


def _far_strides(scope: Scope) -> Cases:
    # The last leaves whole tiles of dstate empty, and has few tokens, so that no address before the first is mapped.
    variants = [{"batch": 3}, {"batch": 2}, {}, {"heads": 3, "groups": 3}, {"length": 3, **fitted_sizes(scope, 8, 8)}]
    axes = [0, 0, 1, 2, 1]
    chosen = slice(None) if scope.roomy else slice(2, 3)
    yield from _once(scope, {"length": 70}, variants=variants[chosen], axes=axes[chosen])


def _far_views(scan: Scan, axes: Sequence[int]) -> list[tuple[Sequence[str], int]]:
    return [((*PER_TOKEN, "out"), axes[scan.variant])]


def _huge(scope: Scope) -> Cases:
    base = {"batch": 1, "length": 320, "heads": 16, "groups": 1, "initial": None, **fitted_sizes(scope, 64, 16)}
    base["z"] = "scan_backward.gate" in scope.slots
    if "dtype" not in scope.route["admits"]:
        base["dtype"] = "bf16"
    yield from _once(scope, base, batch=2**31 // (320 * 16 * base["headdim"]) + 3)


_bind = Binder(Scan)
_ANY_CALL = (
    _bind.sweep(_lengths, "full quick sanitizer interpreter"),
    _bind.sweep(_races, "sanitizer"),
    _bind.sweep(_tiles, "emulator"),
    _bind.sweep(_shapes, "full quick first"),
    _bind.sweep(_options, "full quick first"),
    _bind.sweep(_dtypes, "full quick"),
    _bind.sweep(_steep, "full quick first"),
    _bind.sweep(_large_state, "full quick"),
    _bind.sweep(_packed, "full quick sanitizer first"),
    _bind.sweep(_bad_boundaries, "full quick sanitizer first"),
    _bind(checks.independence, _independence, "full quick first"),
    _bind(checks.non_finite, _non_finite, "full quick first"),
    _bind(checks.selection, _selection, "full"),
    _bind(checks.chunk_size, _chunk_size, "full first"),
    _bind(common.layouts, _strides, "full quick first", name="strides", aliases={"layouts": "names"}, recorded=False),
    _bind(common.poison, _poison, "full quick first"),
    _bind(common.repeat, repeated(_repeat), "full quick first"),
    _bind(common.graph, _graph, "full quick"),
    _bind(common.model, once(_model), "full", exclusive=True, layout="projection"),
    _bind(common.far_strides, _far_strides, "full first", exclusive=True, views=_far_views),
    _bind(common.huge, _huge, "full", exclusive=True, aliases={"batch": "rows"}),
)
_HANDOFFS = (
    _bind.sweep(schedules.handoffs, "full quick sanitizer interpreter"),
    _bind(checks.schedules, schedules.schedules, "full"),
    _bind.soak(schedules.soak),
)
# An interpreted backward takes seconds, so the interpreter suite leaves out the checks that make many calls.
_MANY_CALLS = ("bad_boundaries", "non_finite", "chunk_size", "strides")


def _but_for_lookahead(*rows: Check) -> Iterator[Check]:
    def planner(cases: Planner) -> Planner:
        return lambda scope: iter(()) if scope.slots & LOOKAHEAD else cases(scope)

    return (replace(row, cases=planner(row.cases)) for row in rows)


CHECKS = {
    "scan": (
        *_but_for_lookahead(*_ANY_CALL),
        *_HANDOFFS,
        *_but_for_lookahead(
            _bind(checks.prefix, _prefix, "full quick first"),
            _bind(checks.later_tokens, _later_tokens, "full first"),
            _bind(checks.cut, _cut, "full quick first"),
        ),
        *public_checks(RandomScan, Host("scan.forward", {}, turns=1)),
    ),
    "scan_backward": (
        *_but_for_lookahead(
            *(replace(row, suites=row.suites - {"first"}) if row.name in _MANY_CALLS else row for row in _ANY_CALL)
        ),
        *_HANDOFFS,
        *public_checks(RandomScan, Host("scan_backward.states", {}, turns=2)),
        *public_checks(RandomLayer, Host("scan_backward.states", {}, turns=1, needs=("norm.forward",)), "layer"),
    ),
}
