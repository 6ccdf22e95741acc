"""Which cases of the norms each suite runs, from a route's slots, `admits` and `tile` alone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from .. import common
from ..binding import Binder, once, repeated
from ..cases import Cases, Params, Scope
from ..formats import FLOATS
from ..memory import LARGE_POISON, NAN_POISON
from ..public.plan import Host, public_checks
from ..soak import Workloads
from ..trial import Trial
from . import sharded
from .random_calls import RandomNorm
from .subject import Norm

# Each gate with and without centring, and the parameters in every dtype and absent.
_OPTIONS: tuple[Params, ...] = (
    {"gate": "last", "centred": True, "weight": "bf16", "bias": "fp32"},
    {"gate": "first", "centred": False, "weight": "fp16", "bias": None},
    {"gate": None, "centred": True, "weight": None, "bias": "fp16"},
    {"gate": "first", "centred": True, "weight": "fp32", "bias": "bf16"},
    {"gate": "last", "centred": False, "weight": "fp32", "bias": None},
    {"gate": None, "centred": False, "weight": "bf16", "bias": None, "eps": 0.0},
)

_MODEL_GROUPS = {"narrow": 1024, "medium": 5120, "wide": 8192}


def _step(scope: Scope) -> str:
    return min(scope.slots).partition(".")[2]


def _sizes(scope: Scope) -> list[int]:
    """Group sizes that reach the route. The first is ragged but needs no copy, and the second is odd."""
    columns, span = scope.route["tile"]["columns"], scope.route["admits"].get("span")
    if _step(scope) == "moments":
        return [2 * columns + 12, 2 * columns + 1, 3 * columns, 16 * columns + 4]
    if _step(scope) == "totals":
        return [columns + 4, columns + 1, 1, columns]
    whole = scope.route["tile"]["lanes"] * columns
    if span == "narrow":
        return [3 * columns // 2 + 4, columns - 1, 1, 3, 8, columns, 3 * columns + 1, 3 * columns, whole]
    if span == "medium":
        return [2 * columns - 12, columns - 1, whole, columns, 7 * columns // 2 + 1, 4 * columns, 7 * columns]
    return [3 * whole // 8 + 4, 5 * whole // 8 + 1, whole // 2, 3 * whole // 4, whole, whole + 4, 2 * whole + 3]


def _base(scope: Scope, **changes: Any) -> Params:
    shape = {"rows": 7, "groups": 3} if scope.roomy else {"rows": 3, "groups": 2}
    if scope.suite == "interpreter" and (scope.backward or not scope.first):
        shape = {"rows": 3 if scope.first else 1, "groups": 1}
    return {"dtype": scope.precision, "backward": scope.backward, **shape, "size": _sizes(scope)[0], **changes}


def _sweep(scope: Scope, variants: Sequence[Params], few: int) -> Cases:
    """Other suites than the full one take only the first `few`."""
    if "dtype" not in scope.route["admits"]:
        variants = [{**variant, "dtype": dtype} for variant, dtype in zip(variants, itertools.cycle(FLOATS))]
    yield "", {"base": _base(scope), "variants": list(variants[: None if scope.full else few])}


def _boundaries(scope: Scope) -> Cases:
    """Group sizes round every edge of a tile are within the bounds of float64."""
    variants = [{**options, "size": size} for size, options in zip(_sizes(scope), itertools.cycle(_OPTIONS))]
    if scope.suite == "interpreter" and scope.backward:  # one row or one group would hide a wrong stride between them
        variants[0].update(rows=2, groups=2)
    yield from _sweep(scope, [*variants, {"rows": 1, "groups": 1}], 1 if scope.suite == "interpreter" else 3)


def _options(scope: Scope) -> Cases:
    """Each gate, both norms, and parameters in every dtype or absent are within the bounds of float64."""
    yield from _sweep(scope, [*_OPTIONS[1:], {**_OPTIONS[0], "size": _sizes(scope)[1]}], 6 if scope.first else 2)


def _conditioning(scope: Scope) -> Cases:
    """A large mean, constant and tiny rows, and saturated gates are within the bounds of float64."""
    offset, extreme = {"values": "offset", "centred": True, "gate": None}, {"values": "extreme"}
    variants = [offset, {**extreme, **_OPTIONS[0]}, extreme, {**offset, "size": _sizes(scope)[1]}]
    if _step(scope) != "totals":
        yield from _sweep(scope, variants, 2)


def _strips(scope: Scope) -> Cases:
    """The gradients of weight and bias, added up over many rows, are within the bounds of float64.

    More rows than the backward pass has lanes for, so that a lane walks several and the last turn is ragged.
    """
    if _step(scope) == "totals":
        yield from _sweep(scope, [{"rows": rows, "groups": 1, "bias": "fp32"} for rows in (257, 9000)], 1)
    elif _step(scope) == "rows":
        wide = scope.route["admits"]["span"] == "wide"
        ragged = {"rows": 37, "groups": 16 if wide else 64}
        yield from _sweep(scope, [{**ragged, **_OPTIONS[0]}, {**ragged, "eps": 0.0}], 1)


def _races(scope: Scope) -> Cases:
    """One call that is small enough for racecheck is within the bounds of float64."""
    yield "", {"base": _base(scope, rows=2, groups=1), "variants": [_OPTIONS[0]]}


def _layouts(scope: Scope) -> Cases:
    names = ["aligned", "padded", "offset", "transposed"]
    yield "", {"base": _base(scope, **_OPTIONS[3]), "names": names[: None if scope.full else 2]}


def _row_invariance(scope: Scope) -> Cases:
    sizes = _sizes(scope)[: 2 if scope.full else 1]
    if _step(scope) != "totals":
        yield "", {"base": _base(scope, **_OPTIONS[3], rows=37 if scope.roomy else 3), "sizes": sizes}


def _of_sizes(trial: Trial, base: Params, sizes: list[int]) -> Iterator[Norm]:
    return Norm.each(trial, base, [{"size": size} for size in sizes])


def _leading(scope: Scope, **changes: Any) -> Params | None:
    """One dtype of each kernel stands for the others."""
    return _base(scope, **changes) if scope.route["admits"].get("dtype", "bf16") == "bf16" else None


def _soak(scope: Scope) -> Workloads:
    """Every backward call also launches the totals."""
    span = scope.route["admits"].get("span")
    if _step(scope) != "totals":
        shape: Params = {"rows": 2048, "groups": 3} if span == "narrow" else {"rows": 1024, "groups": 1}
        shape |= {"size": _MODEL_GROUPS[span]} if span else {"dtype": "bf16"}
        yield "", _base(scope, **{**_OPTIONS[0], **shape}), ["rows"]


def _model(scope: Scope) -> Params | None:
    span = scope.route["admits"].get("span")
    return _leading(scope, rows=2100, groups=8 if span == "narrow" else 1, size=_MODEL_GROUPS[span]) if span else None


def _far_strides(scope: Scope) -> Params | None:
    return _base(scope, dtype="bf16", rows=3, groups=2) if scope.first or _step(scope) == "moments" else None


def _sharded(scope: Scope) -> Cases:
    """A bundle from before the paged functions has no such norm. The moments' route is sure to run."""
    if _step(scope) == "moments" and scope.serves("paged_decode.pieces"):
        variants = [{"size": size, "dtype": dtype} for size, dtype in zip((72, 4 * 1283, 20_000), FLOATS, strict=True)]
        yield "", {"base": _base(scope, groups=1), "variants": variants[: None if scope.roomy else 1]}


def _one_row(scope: Scope) -> Params | None:
    return _base(scope, rows=1, groups=4, size=1024) if scope.first else None


_bind, _bind_sizes = Binder(Norm), Binder(Norm, _of_sizes)
_SWEPT = ("dense", "aligned")
_OF_LAYOUTS: Params = {"broadcast": [0], "shared": ["x"], "poisons": [LARGE_POISON, *[NAN_POISON] * 4]}
_OF_ROWS: Params = {"parts": [slice(-1, None), slice(1, None)], "recorded": False}
_SHARED = (
    _bind.sweep(_boundaries, "full quick sanitizer emulator interpreter", layouts=_SWEPT),
    _bind.sweep(_options, "full quick sanitizer emulator first", layouts=_SWEPT),
    _bind.sweep(_conditioning, "full quick first", layouts=_SWEPT),
    _bind.sweep(_races, "sanitizer", layouts=_SWEPT),
    _bind(common.layouts, _layouts, "full quick first", **_OF_LAYOUTS),
    _bind_sizes(common.independence, _row_invariance, "full quick first", name="row_invariance", **_OF_ROWS),
    _bind(common.repeat, repeated(lambda scope: _leading(scope, **_OPTIONS[0], rows=600)), "full"),
    _bind(common.graph, once(lambda scope: _leading(scope, **_OPTIONS[0])), "full"),
    _bind(common.model, once(_model), "full", exclusive=True),
    _bind(common.far_strides, once(_far_strides), "full first", exclusive=True),
    _bind(common.huge, once(_one_row, copies=(1 << 19) + 9), "full", exclusive=True, aliases={"copies": "rows"}),
    _bind.soak(_soak),
)

CHECKS = {
    "norm": (
        *_SHARED,
        _bind(sharded.sharded, _sharded, "full quick interpreter"),
        *public_checks(RandomNorm, Host("norm.forward", {"span": "narrow"}, turns=2)),
    ),
    "norm_backward": (
        *_SHARED,
        _bind.sweep(_strips, "full quick sanitizer emulator", layouts=_SWEPT),
        *public_checks(RandomNorm, Host("norm_backward.rows", {"span": "narrow"}, turns=2)),
    ),
}
