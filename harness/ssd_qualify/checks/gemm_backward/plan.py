"""Which cases of `grouped_gemm`'s gradients each suite runs."""

import torch

from .. import common
from ..binding import Binder, once, repeated
from ..cases import Cases, Params, Scope
from ..public.plan import Host, public_checks
from ..soak import Workloads
from ..trial import Trial
from .subject import Groups, RandomGroups


def _base(scope: Scope, **changes: object) -> Params:
    """One group ends in its second block of rows, and one is empty."""
    tile = scope.route["tile"]
    sizes = {"k": tile["m"] + 8, "n": tile["n"] + 16} if scope.suite != "interpreter" else {"k": 16, "n": 8}
    return {"dtype": scope.precision, "counts": [tile["k"] + 3, 0, 2], "rows": tile["k"] + 5, **sizes, **changes}


def _boundaries(scope: Scope) -> Cases:
    """Sizes round every edge of a tile, and empty, negative and excessive counts are within the bounds of float64."""
    m, n, k = (scope.route["tile"][axis] for axis in "mnk")
    variants = [
        {"op": "nn", "alpha": -0.5, "index": "int32"},
        {"k": n + 1, "n": 3, "counts": [-2, 5, 2**40, 1], "bias": False},
        {"k": m - 1, "n": 2 * n + 1, "counts": [k, 1, k - 1, 5 * k + 1, 0], "rows": 7 * k + 4},
        {"k": 1, "n": 1, "counts": [1], "rows": 1},
        {"k": m, "n": n, "counts": [3] * 300, "rows": 2000, "op": "nn"},
    ]
    few = None if scope.full else 3 if scope.roomy else 2 if scope.first else 1
    yield "", {"base": _base(scope), "variants": variants[:few]}


def _races(scope: Scope) -> Cases:
    """One call that is small enough for racecheck is within the bounds of float64."""
    yield "", {"base": _base(scope, bias=False)}


def group_invariance(trial: Trial, call: Groups) -> None:
    """A group's gradients have the same bits alone, and between groups of NaN."""
    last, whole = len(call.spec.counts) - 1, call.run()
    for group in (0, last):
        wanted, rows = {name: tensor[group : group + 1] for name, tensor in whole.items()}, call.spec.groups()[group]
        trial.expect_same("differs from that of the group alone", call.changed(**call.only(group)).run(), wanted)
        spoiled = {name: torch.full_like(call.tensors[name], torch.nan) for name in call.BATCHED}
        for name, tensor in spoiled.items():
            tensor[rows] = call.tensors[name][rows]
        found = {name: tensor[group : group + 1] for name, tensor in call.changed(**spoiled).call().items()}
        trial.expect_same("depends on the other groups' NaN", found, wanted)


def _soak(scope: Scope) -> Workloads:
    tile = scope.route["tile"]
    sizes = {"k": 8 * tile["m"], "n": 16 * tile["n"], "counts": [70, 0, 130, 1, 99, 33], "rows": 333, "bias": False}
    yield "", _base(scope, **sizes), ["n"]


_bind = Binder(Groups)
CHECKS = {
    "gemm_backward": (
        _bind.sweep(_boundaries, "full quick sanitizer emulator interpreter"),
        _bind.sweep(_races, "sanitizer"),
        _bind(group_invariance, once(_base), "full quick"),
        _bind(common.layouts, once(_base, names=["aligned", "padded", "transposed"]), "full"),
        _bind(common.repeat, repeated(_base), "full"),
        _bind(common.graph, once(_base), "full"),
        _bind(common.far_strides, once(lambda scope: _base(scope) if scope.first else None), "full", exclusive=True),
        _bind.soak(_soak),
        *public_checks(RandomGroups, Host("gemm_backward.groups", {}, turns=1)),
    )
}
