"""Which convolution cases each suite runs, from a route's slots, `admits` and `tile` alone."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from .. import common
from ..binding import Binder, once, repeated
from ..cases import Cases, Params, Scope, check
from ..formats import FLOATS
from ..memory import LARGE_POISON, NAN_POISON
from ..public.plan import Host, public_checks
from ..soak import Workloads
from . import checks
from .random_calls import RandomConv, RandomUpdate
from .subject import Conv

_RUNS = [[3, 2], [5, 1], [3, 5], [-1, 2], [0, 1], [1, 13], [-2, 1], [-1, 1], [7, 3]]
_LONG_RUNS = [[0, 45], [1, 19], [-1, 2], [2, 300], [-1, 20], [3, 35]]


def _updates(scope: Scope) -> bool:
    return scope.operation == "conv_update"


def _walks(scope: Scope) -> bool:
    """It is one of the three main kernels, and not a small one beside them."""
    return "max_width" in scope.route["admits"]


def _dim(scope: Scope, dim: int) -> int:
    return dim + -dim % 4 if scope.route["admits"].get("aligned") else dim


def _base(scope: Scope, **changes: Any) -> Params:
    """Ragged last channels and tokens, and every input that the route needs in order to run."""
    base: Params = {"dtype": scope.precision, "dim": _dim(scope, 13), "batch": 1, "length": 5}
    if scope.roomy:
        base.update(dim=_dim(scope, scope.route["tile"].get("channels", 0) + 13), batch=3, length=37)
    if _updates(scope):
        base.update(state_len=9, length=5 if scope.roomy else 2)
    else:
        states = scope.suite != "interpreter" or not scope.backward or "conv_backward.states" in scope.slots
        base.update(initial=states, final=states, backward=scope.backward)
    if "conv.ages" in scope.slots:
        base.update(runs=_RUNS)
    return {**base, **changes}


def _sweep(scope: Scope, variants: Sequence[Params], few: int) -> Cases:
    """The quick and sanitizer suites take only the first `few`, and the interpreter one."""
    count = {"full": None, "interpreter": 1}.get(scope.suite, few)
    yield "", {"base": _base(scope), "variants": list(variants[:count])}


def _state_len(scope: Scope, state_len: int) -> Params:
    return {"state_len": state_len} if _updates(scope) else {}


def _boundaries(scope: Scope) -> Cases:
    """Lengths, channels and widths round every edge of a tile are within the bounds of float64."""
    channels, widths = scope.route["tile"].get("channels", 32), range(scope.fit("width", 8), 0, -1)
    lengths = (9, 2, 14, 0, 1, 3, 4, 7, 8, 12, 13, 16, 17, 26, 27, 65, 129)
    dims = itertools.cycle((channels + 1, 1, channels - 1, channels, 7))
    variants = [
        {"length": length, "dim": _dim(scope, dim), "width": width, **_state_len(scope, width - 1 + length % 3)}
        for length, dim, width in zip(lengths, dims, itertools.cycle(widths))
    ]
    if scope.suite == "interpreter":  # it takes as long over one channel as over a program's
        variants = [{"length": 2, "width": scope.fit("width", 5) if _walks(scope) else 2}]
    yield from _sweep(scope, [*variants, {"batch": 0}, {"dim": 0}, {"batch": 70, "length": 3, "dim": 8}], 4)


def _options(scope: Scope) -> Cases:
    """Each optional input left out, and weight, bias and state in every dtype, are within the bounds of float64."""
    any_state = not _updates(scope) or "dtype" not in scope.route["admits"]
    variants: list[Params] = [
        {"dtypes": [FLOATS[turn], FLOATS[turn - 1], FLOATS[turn - 2] if any_state else scope.precision]}
        for turn in range(3)
    ]
    if "dtype" not in scope.route["admits"]:
        variants = [{**variant, "dtype": dtype} for variant, dtype in zip(variants, FLOATS[::-1], strict=True)]
    variants.insert(1, {"silu": False, "bias": False})
    if not _updates(scope):
        variants += [{"initial": False}, {"final": False}, {"initial": False, "final": False}]
    yield from _sweep(scope, variants, 3)


def _extremes(scope: Scope) -> Cases:
    """Sums that saturate silu, signed zeros and subnormal inputs are within the bounds of float64."""
    yield from _sweep(scope, [{"extreme": True}, {"extreme": True, "silu": False}], 1)


def _dilation(scope: Scope) -> Cases:
    """Dilated windows, both shorter and longer than the row, are within the bounds of float64."""
    shapes = ((2, 4, 27), (3, 2, 2), (2, 3, 55), (5, 4, 0), (40, 4, 37), (7, scope.fit("width", 8), 200))
    variants = [dict(zip(("dilation", "width", "length"), shape, strict=True)) for shape in shapes]
    yield from _sweep(scope, variants, 2)


def _sequences(scope: Scope) -> Cases:
    """Rows whose seq_idx has short sequences, repeated labels and padding are within the bounds of float64."""
    variants: list[Params] = [
        {"runs": _RUNS, "length": 12},
        {"runs": [[2**32, 2], [0, 4], [-(2**40), 1]], "index": "int64", "dilation": 2, "length": 11},
        {"runs": _RUNS, "length": 131, "width": scope.fit("width", 8)},
        *({"runs": _RUNS, "length": length, "batch": 9} for length in (1, 2)),
        {"runs": _RUNS, "width": 1},
    ]
    if scope.route["admits"].get("aligned"):  # large enough for whole segments that lie inside a sequence
        variants += [{"runs": _LONG_RUNS, "length": 1400, "dim": 2052, "dilation": dilation} for dilation in (1, 2)]
    yield from _sweep(scope, variants, 3)


def _slots(scope: Scope) -> Cases:
    """Shuffled, skipped and out-of-range slots give the documented result, with linear and circular states."""
    narrow = {"slots": [4, -1, 5, 1], "seen": [0, 1, 2, 2**31 - 1]}
    wide = {"slots": [2**32, 4, -(2**32), 0], "seen": [0, 2**40 + 3, 0, -7], "index": "int64"}
    variants = [
        {"batch": 4, "pool": 5, **marks, **changes}
        for changes in ({}, {"seen": None, "length": 11}, {"length": 31}, {"state_len": 67, "seen": None})
        for marks in (narrow, wide)
    ]
    yield from _sweep(scope, [*variants, {"batch": 2, "seen": [3, 4], "width": 1, "state_len": 0}], 4)


def _offsets(scope: Scope) -> Cases:
    """Empty, short and long pieces of cu_seqlens, and invalid offsets, give the documented result."""
    mixed = {"offsets": [1, 2, 2, 4, 5, 12], "slots": [3, 0, -1, 6, 1], "pool": 6, "length": 13}
    bad = {"offsets": [-5, 3, 1, 2, 2**31 - 1, 4], "length": 7}
    many = [[index + 300 * (index == 9) - 2**40 * (index == 280) for index in range(count)] for count in (256, 400)]
    variants: list[Params] = [
        mixed,
        bad,
        {**mixed, "offsets": [3, 4, 4, 40, 41, 700], "seen": [5, 0, 0, 0, 17], "length": 720},
        {**bad, "length": 20},
        {"offsets": [0, 1, 70, 72, 200], "length": 200, "state_len": 67},
        {"offsets": [2], "length": 3},
        *({"offsets": offsets, "index": "int64", "length": 390, "dim": 8, "state_len": 3} for offsets in many),
    ]
    yield from _sweep(scope, [{**variant, "batch": 1} for variant in variants], 4)


def _layouts(scope: Scope) -> Cases:
    names = ["sequence_major", "aligned"]
    if not scope.route["admits"].get("aligned"):
        names = ["channel_first", "padded", "offset", "transposed", *names]
    yield "", {"base": _base(scope), "names": names[: None if scope.roomy else 2]}


def _agreement(scope: Scope) -> Cases:
    """With the route that admits everything, which makes all agree."""
    peers = scope.selectable({"dtype": scope.precision, "width": 8})
    if _walks(scope) and peers and scope.route["name"] not in peers:
        marked = {"length": 21} if _updates(scope) else {"runs": _RUNS, "dilation": 2}
        variants = [{"extreme": True}, {"width": 2, "silu": False, **marked}]
        yield "", {"base": _base(scope), "variants": variants[: 1 + scope.roomy], "peer": peers[-1]}


def _packing(scope: Scope) -> Cases:
    lengths = [5, 1, 1, 2, 30, 9, 2, 1, 17] if scope.roomy else [2, 1, 3]
    base = _base(scope, initial=False, final=False, runs=None)
    for dilation in (1, 2)[: 1 + scope.roomy] if _walks(scope) or "conv.ages" in scope.slots else ():
        yield f"d{dilation}", {"base": {**base, "dilation": dilation}, "lengths": lengths}


def _splitting(scope: Scope) -> Cases:
    lengths = [1, 1, 2, 0, 8, 9, 1, 3, 70, 1] if scope.roomy else [1, 2]
    if _walks(scope):
        base = _base(scope, extreme=True, width=scope.fit("width", 7))
        yield "", {"base": base, "lengths": lengths}
        if scope.roomy:
            other = {"seen": [0, 9, 18]} if _updates(scope) else {"dilation": 3}
            yield next(iter(other)), {"base": {**base, **other}, "lengths": lengths}


def _non_finite(scope: Scope) -> Params | None:
    return _base(scope, length=7, width=3, silu=False) if _walks(scope) else None


def _busy(scope: Scope) -> Params:
    """Enough programs to fill a GPU, with every launch that a call can make."""
    if _updates(scope):
        return _base(scope, batch=1, dim=2052, length=90, offsets=[*range(1, 40), 88], state_len=35)
    return _base(scope, dim=2052, length=150, runs=_RUNS)


def _soak(scope: Scope) -> Workloads:
    """The calls of the three main kernels launch the small ones too."""
    if _walks(scope):
        runs = [*_RUNS, *_LONG_RUNS]
        sizes = {"batch": 320, "length": 2, "state_len": 4} if _updates(scope) else {"length": 800, "runs": runs}
        yield "", _base(scope, dim=16 * scope.route["tile"].get("channels", 128), **sizes), ["dim"]


def _races(scope: Scope) -> Cases:
    """One call that is small enough for racecheck is within the bounds of float64."""
    yield "", {"base": _base(scope), "variants": [{"offsets": [0, 1, 2]} if _updates(scope) else {}]}


def _model(scope: Scope) -> Params | None:
    sizes = {"batch": 64, "length": 1, "state_len": 4} if _updates(scope) else {"batch": 2, "length": 2048}
    return _base(scope, dim=5376, initial=False, final=False, **sizes) if scope.first else None


def _far_strides(scope: Scope) -> Cases:
    if scope.first or scope.route["admits"].get("max_width") == 8 or "conv_backward.states" in scope.slots:
        base = _base(scope, dtype="bf16" if scope.precision == "fp32" else scope.precision, batch=2, dim=16, length=5)
        yield "", {"base": base, "axes": [0, 1] if scope.route["admits"].get("aligned") else [0, 1, 2]}


def _far_views(conv: Conv, axes: Sequence[int]) -> list[tuple[Sequence[str], int]]:
    return [(names, axis) for axis in axes for names in (("x", "d_out"), ("state", "d_final"))]


def _huge(scope: Scope) -> Params | None:
    return _base(scope, dim=2048, length=512, initial=False, final=False) if scope.first else None


_bind, _MOST = Binder(Conv), "full quick sanitizer emulator first"
_SHARED = (
    _bind.sweep(_boundaries, f"{_MOST} interpreter"),
    _bind.sweep(_options, _MOST),
    _bind.sweep(_extremes, "full quick"),
    _bind.sweep(_races, "sanitizer"),
    _bind(common.layouts, _layouts, "full quick sanitizer emulator", poisons=(NAN_POISON, LARGE_POISON), judged=True),
    _bind(common.agreement, _agreement, "full quick first"),
    _bind(common.repeat, repeated(_busy), "full"),
    _bind(common.graph, once(_busy), "full"),
    _bind(common.model, once(_model), "full", exclusive=True),
    _bind(common.far_strides, _far_strides, "full", exclusive=True, views=_far_views, recorded=False, judged=True),
    _bind(common.huge, once(_huge, rows=2060), "full", exclusive=True, variants=[{"batch": 1}]),
    _bind.soak(_soak),
)
_OF_ROWS = (
    _bind.sweep(_dilation, _MOST),
    _bind.sweep(_sequences, _MOST),
    check(checks.packing, _packing, "full quick first"),
)
_OF_OUTPUTS = (
    check(checks.splitting, _splitting, "full quick first"),
    _bind(checks.non_finite, once(_non_finite), "full"),
)
_OF_UPDATES = (_bind.sweep(_slots, _MOST), _bind.sweep(_offsets, _MOST))
_host = partial(Host, request={"width": 4, "aligned": False}, turns=2)

CHECKS = {
    "conv": (*_SHARED, *_OF_ROWS, *_OF_OUTPUTS, *public_checks(RandomConv, _host("conv.forward"))),
    "conv_backward": (*_SHARED, *_OF_ROWS, *public_checks(RandomConv, _host("conv_backward.tokens"))),
    "conv_update": (*_SHARED, *_OF_OUTPUTS, *_OF_UPDATES, *public_checks(RandomUpdate, _host("conv_update.pieces"))),
}
