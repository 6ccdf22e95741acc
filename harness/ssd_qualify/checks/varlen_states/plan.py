"""Which cases of causal_conv1d_varlen_states each suite runs."""

from typing import Any

from .. import common
from ..binding import Binder, once, repeated
from ..cases import Cases, Params, Scope
from ..public.plan import Host, public_checks
from ..soak import Workloads
from .subject import RandomVarlenStates, VarlenStates


def _base(scope: Scope, **changes: Any) -> Params:
    """Its sequences are shorter than the state, empty, and longer."""
    shape = {"length": 9, "dim": 5, "offsets": [0, 2, 2, 9], "state_len": 3}
    return {"dtype": scope.precision, "backward": scope.backward, **shape, **changes}


def _first(scope: Scope) -> Params | None:
    return _base(scope) if scope.first else None


def _boundaries(scope: Scope) -> Cases:
    """Short, empty and long sequences, and channels round a tile's edge, are copied exactly."""
    channels = scope.route["tile"]["channels"]
    variants = [{"dim": channels + 1}, {"dim": channels, "state_len": 1}, {"dim": 1, "state_len": 33, "index": "int64"}]
    yield "", {"base": _base(scope), "variants": variants[: None if scope.roomy else 1]}


def _offsets(scope: Scope) -> Cases:
    """Offsets that fall or lie outside the row are clamped, in lists shorter and longer than one program reads."""
    variants: list[Params] = [{"offsets": [-3, 4, 1, 6, 1 << 40, 7], "index": "int64"}, {"offsets": [2, 3, 7]}]
    for count in (scope.route["tile"]["offsets"] + more for more in (-1, 0, 1) if scope.roomy):
        variants.append({"offsets": [5, *[1] * (count - 1), 7]})
    yield "", {"base": _base(scope), "variants": variants}


def _races(scope: Scope) -> Cases:
    """One call that is small enough for racecheck is copied exactly."""
    yield "", {"base": _base(scope)}


def _soak(scope: Scope) -> Workloads:
    yield "", _base(scope, length=1024, dim=4096, offsets=list(range(0, 1025, 2))), ["dim"]


_bind = Binder(VarlenStates)
_SHARED = (
    _bind.sweep(_boundaries, "full quick sanitizer interpreter"),
    _bind.sweep(_offsets, "full quick sanitizer first"),
    _bind.sweep(_races, "sanitizer"),
    _bind(common.layouts, once(_base, names=["aligned", "offset", "transposed"]), "full quick first"),
    _bind(common.repeat, repeated(_first), "full"),
    _bind(common.graph, once(_first), "full"),
    _bind(
        common.far_strides, once(_first), "full first", exclusive=True, views=lambda *_: [(["x"], 0), (["d_states"], 0)]
    ),
)

CHECKS = {
    "varlen_states": (*_SHARED, *public_checks(RandomVarlenStates, Host("varlen_states.gather", {}, turns=1))),
    "varlen_states_backward": (
        *_SHARED,
        _bind.soak(_soak),
        *public_checks(RandomVarlenStates, Host("varlen_states_backward.scatter", {}, turns=1)),
    ),
}
