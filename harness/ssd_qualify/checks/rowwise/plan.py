"""Which cases of the row-wise functions each suite runs, from a route's slots, `admits` and `tile` alone."""

import itertools
from collections.abc import Sequence

from .. import common
from ..binding import Binder, once, repeated
from ..cases import Cases, Params, Scope
from ..formats import FLOATS
from ..public.plan import Host, public_checks
from ..soak import Workloads
from .oracle import ACTIVATIONS
from .random_calls import RandomRowwise
from .subject import SOFTMAXES, SUMS, Rowwise

_FUNCTIONS = {"activation": "gated_activation", "reduction": "softmax", "combination": "combine_experts"}
_EXTREME = {"values": "extreme"}
_OPTIONS: dict[str, Sequence[Params]] = {
    "activation": (
        *({"activation": name, "gated": index % 3 < 2} for index, name in enumerate(ACTIVATIONS)),
        *({"activation": name, "gated": index % 3 == 2, **_EXTREME} for index, name in enumerate(ACTIVATIONS)),
    ),
    "reduction": (
        {"function": "token_logprobs", "temperature": 0.7, "index": "int32", **_EXTREME},
        {"function": "row_mean", "other": "fp32"},
        {"function": "log_softmax", "temperature": 1.5, "other": "fp16"},
        {"function": "softmax", "other": "fp32", **_EXTREME},
        *({"function": function} for function in (*SOFTMAXES, *SUMS)),
        {"function": "log_softmax", "other": "fp32", **_EXTREME},
    ),
    "combination": (
        {"other": "fp32", "index": "int32", **_EXTREME},
        {"other": None, "ranks": 1},
        {"other": "bf16", "ranks": 8},
        {"other": "fp16", "ranks": 2},
        {"other": None, **_EXTREME},
    ),
}


def _step(scope: Scope) -> str:
    return min(scope.slots).partition(".")[2]


def _widths(scope: Scope) -> list[int]:
    """That reach the route. The first is ragged but needs no copy, and the second is odd."""
    columns, span = scope.route["tile"]["columns"], scope.route["admits"].get("span")
    if span == "wide":
        return [columns + 8, 2 * columns + 1, 513, columns - 1, columns, 25 * columns - 923]
    return [columns + 8, 2 * columns + 1, 1, 7, columns - 1, columns, 4 * columns]


def _base(scope: Scope, **changes: object) -> Params:
    """A route that takes every dtype is mostly given bf16, if that is asked for."""
    dtype = scope.route["admits"].get("dtype", scope.precision if scope.options.precisions else "bf16")
    shape = {"rows": 13 if scope.roomy else scope.route["tile"].get("rows", 2) + 1, "width": _widths(scope)[0]}
    weights = {"other": dtype} if _step(scope) == "combination" else {}
    return {
        "function": _FUNCTIONS[_step(scope)],
        "dtype": dtype,
        "backward": scope.backward,
        **shape,
        **weights,
        **changes,
    }


def _sweep(scope: Scope, variants: Sequence[Params], few: int) -> Cases:
    """Other suites than the full one take only the first `few`."""
    if "dtype" not in scope.route["admits"]:
        variants = [{**variant, "dtype": dtype} for variant, dtype in zip(variants, itertools.cycle(FLOATS))]
    yield "", {"base": _base(scope), "variants": list(variants[: None if scope.full else few])}


def _boundaries(scope: Scope) -> Cases:
    """Widths round every edge of a tile are within the bounds of float64."""
    options = itertools.cycle(_OPTIONS[_step(scope)][::-1])
    variants = [{**each, "width": width} for width, each in zip(_widths(scope)[1:], options, strict=False)]
    yield from _sweep(scope, [*variants, {"rows": 1}], 2 if scope.roomy else 1)


def _options(scope: Scope) -> Cases:
    """Each function and activation, masked logits, and negative or repeated indices are within float64's bounds."""
    few = {"activation": 6 if scope.first else 1, "reduction": 4, "combination": 2}[_step(scope)]
    few = few if scope.suite == "interpreter" else len(_OPTIONS[_step(scope)])
    yield from _sweep(scope, _OPTIONS[_step(scope)], few)


def _races(scope: Scope) -> Cases:
    """One call that is small enough for racecheck is within the bounds of float64."""
    yield "", {"base": _base(scope, rows=2)}


def _leading(scope: Scope, **changes: object) -> Params | None:
    """One dtype of each kernel stands for the others."""
    return _base(scope, **changes) if scope.route["admits"].get("dtype", "bf16") == "bf16" else None


def _layouts(scope: Scope) -> Cases:
    names = ["offset", "aligned", "padded", "transposed"]
    yield "", {"base": _base(scope), "names": names[: None if scope.full else 2]}


def _row_invariance(scope: Scope) -> Cases:
    yield "", {"base": _base(scope, width=_widths(scope)[1]), "among_nan": _step(scope) != "combination"}


def _soak(scope: Scope) -> Workloads:
    is_narrow = scope.route["admits"].get("span") == "narrow"
    yield "", _base(scope, rows=16384 if is_narrow else 2048, width=128 if is_narrow else 2056, ranks=2), ["rows"]


def _one_row(scope: Scope) -> Params | None:
    reaches = _step(scope) == "activation" or scope.route["admits"].get("span") == "wide"
    return _leading(scope, rows=1, width=4096, gated=False) if reaches else None


def _far_views(call: Rowwise, axes: Sequence[int]) -> list[tuple[Sequence[str], int]]:
    return [(("x", "value", "outputs"), 0), *[(("dy",), 0)] * call.spec.backward]


_bind = Binder(Rowwise)
_SWEPT = ("dense", "aligned")
_SHARED = (
    _bind.sweep(_boundaries, "full quick sanitizer interpreter", layouts=_SWEPT),
    _bind.sweep(_options, "full quick sanitizer interpreter", layouts=_SWEPT),
    _bind.sweep(_races, "sanitizer", layouts=_SWEPT),
    _bind(common.layouts, _layouts, "full quick first", broadcast=[0]),
    _bind(common.independence, _row_invariance, "full quick first", name="row_invariance", parts=[slice(1, None)]),
    _bind(common.repeat, repeated(_leading), "full"),
    _bind(common.graph, once(_leading), "full"),
    _bind(common.far_strides, once(_leading), "full", exclusive=True, views=_far_views),
    _bind(common.huge, once(_one_row, rows=(1 << 19) + 9), "full", exclusive=True),
    _bind.soak(_soak),
)

CHECKS = {
    operation: (*_SHARED, *public_checks(RandomRowwise, Host(f"{operation}.activation", {}, turns=2)))
    for operation in ("rowwise", "rowwise_backward")
}
