"""Which cases of the residual norms each suite runs, from a route's slots, `admits` and `tile` alone."""

import itertools
from collections.abc import Sequence
from typing import Any

from .. import common
from ..binding import Binder, once, repeated
from ..cases import Cases, Params, Scope
from ..memory import LARGE_POISON, NAN_POISON
from ..public.plan import Host, public_checks
from ..soak import Workloads
from ..trial import Trial
from .subject import RandomResidualNorm, ResidualNorm

# Both kinds of residual with both norms, with and without the sum, and the parameters in every dtype and absent.
_OPTIONS: tuple[Params, ...] = (
    {"single": True, "centred": True, "weight": "bf16", "bias": "fp32"},
    {"single": False, "centred": False, "weight": "fp16"},
    {"single": True, "centred": False, "weight": None, "bias": "fp16", "prenorm": False, "eps": 0.0},
    {"single": False, "centred": True, "weight": "fp32", "bias": "bf16", "prenorm": False},
)


def _widths(scope: Scope) -> list[int]:
    """Those that reach the route. The first is ragged, and the second fills the tile."""
    columns, whole = scope.route["tile"]["columns"], scope.route["tile"]["lanes"] * scope.route["tile"]["columns"]
    return {
        "narrow": [3 * columns // 2 + 4, whole, 4, columns, columns - 4, 3 * columns],
        "medium": [2 * columns - 12, whole, columns, 4 * columns, 7 * columns + 4],
        "wide": [3 * whole // 8 + 4, whole, whole // 2, 5 * whole // 8 + 4],
    }[scope.route["admits"]["span"]]


def _base(scope: Scope, **changes: Any) -> Params:
    rows = 7 if scope.roomy else 3 if scope.first else 1
    return {"dtype": scope.precision, "backward": scope.backward, "rows": rows, "width": _widths(scope)[0], **changes}


def _leading(scope: Scope, **changes: Any) -> Params | None:
    """One dtype of each kernel stands for the others."""
    return _base(scope, **changes) if scope.precision == "bf16" else None


def _sweep(scope: Scope, variants: Sequence[Params], few: int) -> Cases:
    """Other suites than the full one take only the first `few`."""
    yield "", {"base": _base(scope), "variants": list(variants[: None if scope.full else few])}


def _varied(scope: Scope) -> list[Params]:
    return [{**options, "width": width} for width, options in zip(_widths(scope), itertools.cycle(_OPTIONS))]


def _boundaries(scope: Scope) -> Cases:
    """Widths round every edge of a tile, with each kind of residual and parameter, are within the bounds of float64."""
    variants = _varied(scope)
    if scope.suite == "interpreter" and not scope.first:  # the two half-precision routes of a tile share the branches
        variants = [{**_OPTIONS[scope.precision == "fp16"]}]
    yield from _sweep(scope, [*variants, *_OPTIONS[1:]], 4 if scope.roomy or scope.first else 1)


def _conditioning(scope: Scope) -> Cases:
    """A large mean, and a residual that cancels x, are within the bounds of float64."""
    kinds = itertools.product((True, False), ("offset", "cancelling"))
    yield from _sweep(scope, [{"single": single, "values": values, "centred": True} for single, values in kinds], 2)


def _strips(scope: Scope) -> Cases:
    """The gradients of weight and bias, added up over many rows, are within the bounds of float64.

    More rows than the backward pass has lanes for, so that a lane walks several and the last turn is ragged.
    """
    if scope.roomy or scope.first:
        shape = {"rows": 1101} if scope.roomy else {"rows": 517, "width": 8}
        yield from _sweep(scope, [{**shape, **options} for options in _OPTIONS[:2]], 1)


def _races(scope: Scope) -> Cases:
    """One call that is small enough for racecheck is within the bounds of float64."""
    yield "", {"base": _base(scope, rows=2), "variants": [_OPTIONS[0]]}


def unfused(trial: Trial, call: ResidualNorm) -> None:
    """Results and gradients have the bits of torch's add followed by the gated norm."""
    trial.expect_same("differs from that of the separate steps", call.run(), call.in_steps())


def _unfused(scope: Scope) -> Cases:
    return _sweep(scope, _varied(scope), 2)


def _layouts(scope: Scope) -> Cases:
    names = ["aligned", "padded", "offset", "transposed"]
    yield "", {"base": _base(scope, **_OPTIONS[0]), "names": names[: None if scope.full else 2]}


def _row_invariance(scope: Scope) -> Cases:
    yield "", {"base": _base(scope, rows=37 if scope.roomy else 3), "variants": list(_OPTIONS[: 1 + scope.roomy])}


def _soak(scope: Scope) -> Workloads:
    """Every backward call also launches the forward pass."""
    rows = 4096 if scope.route["admits"]["span"] == "narrow" else 1024
    yield "", _base(scope, **_OPTIONS[scope.precision == "fp16"], rows=rows, width=_widths(scope)[1]), ["rows"]


def _first(scope: Scope, **changes: Any) -> Params | None:
    return _base(scope, single=False, **changes) if scope.first else None


_bind, _SWEPT = Binder(ResidualNorm), ("dense", "aligned")
_OF_LAYOUTS: Params = {"broadcast": [0], "shared": ["x", "residual"], "poisons": [LARGE_POISON, *[NAN_POISON] * 4]}
_OF_ROWS: Params = {"parts": [slice(-1, None), slice(1, None)], "recorded": False}
_HUGE = once(lambda scope: _first(scope, rows=1, width=2048), rows=(1 << 20) + 9)
_SHARED = (
    _bind.sweep(_boundaries, "full quick sanitizer interpreter", layouts=_SWEPT),
    _bind.sweep(_conditioning, "full quick first", layouts=_SWEPT),
    _bind.sweep(_races, "sanitizer", layouts=_SWEPT),
    _bind(unfused, _unfused, "full quick first"),
    _bind(common.layouts, _layouts, "full quick first", **_OF_LAYOUTS),
    _bind(common.independence, _row_invariance, "full quick first", name="row_invariance", **_OF_ROWS),
    _bind(common.repeat, repeated(lambda scope: _leading(scope, **_OPTIONS[0], rows=600)), "full"),
    _bind(common.graph, once(lambda scope: _leading(scope, **_OPTIONS[0])), "full"),
    _bind(
        common.model, once(lambda scope: _leading(scope, rows=2100, width=_widths(scope)[1])), "full", exclusive=True
    ),
    _bind(common.far_strides, once(lambda scope: _first(scope, rows=3)), "full first", exclusive=True),
    _bind(common.huge, _HUGE, "full", exclusive=True),
)

CHECKS = {
    "residual_norm": (
        *_SHARED,
        *public_checks(RandomResidualNorm, Host("residual_norm.forward", {"span": "narrow"}, turns=1)),
    ),
    "residual_norm_backward": (
        *_SHARED,
        _bind.sweep(_strips, "full quick sanitizer emulator", layouts=_SWEPT),
        _bind.soak(_soak),
        *public_checks(RandomResidualNorm, Host("residual_norm_backward.rows", {"span": "narrow"}, turns=1)),
    ),
}
