"""Which 2-D convolutions each suite runs, from a route's slots, `admits` and `tile` alone."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import common
from ..binding import Binder, once, repeated
from ..cases import Cases, Params, Scope
from ..memory import LARGE_POISON, NAN_POISON
from ..public.plan import Host, public_checks
from ..soak import Workloads
from ..trial import Trial
from .subject import Conv2d, RandomConv2d

_PLAIN: Params = {"kernel": [1, 1], "padding": [0, 0]}
_GEOMETRIES: tuple[Params, ...] = (
    {"kernel": [3, 2], "stride": [2, 3], "padding": [2, 1], "dilation": [2, 1], "channels": 3, "groups": 2},
    {**_PLAIN, "channels": 72, "groups": 2, "bias": False},
    {"kernel": [7, 7], "stride": [2, 2], "padding": [3, 3], "channels": 3, "size": [20, 23]},
    {"kernel": [2, 4], "padding": "same", "dilation": [3, 1], "channels": 9, "outputs": 5, "groups": 3},
    {**_PLAIN, "kernel": [8, 8], "stride": [8, 8], "channels": 3, "size": [16, 24]},
    {**_PLAIN, "stride": [2, 2], "channels": 128},
    {"stride": [6, 4], "dilation": [4, 6], "padding": [9, 7], "channels": 8},
    {"kernel": [1, 1], "padding": [1, 0], "channels": 1, "outputs": 2, "groups": 5},
    {"stride": [300, 1], "size": [1, 1], "batch": 1, "channels": 1, "outputs": 1},
    {"channels": 136, "size": [7, 7]},
)


def _fitted(scope: Scope, described: Params) -> Params:
    """The nearest call that the route admits. A depthwise one keeps the count of output channels."""
    admits, described = scope.route["admits"], dict(described)
    if admits.get("depthwise"):
        described.update(groups=max(described.get("groups", 1) * described["outputs"], 2), channels=1, outputs=1)
    if scope.backward and "max_phases" in admits:  # a strided convolution's input gradient has several
        described["stride"] = [1, 1]
    return described


def _described(scope: Scope, **changes: Any) -> Params:
    sizes = {"batch": 3, "size": [9, 11], "outputs": 72} if scope.roomy else {"batch": 2, "size": [3, 3], "outputs": 8}
    usual = {"dtype": scope.precision, "backward": scope.backward, "kernel": [3, 3], "padding": [1, 1]}
    # Only channels that are no whole vectors are sure to be packed.
    return {**usual, **sizes, "channels": 20 if "conv2d.pack" in scope.slots else 24, **changes}


def _base(scope: Scope, **changes: Any) -> Params:
    return _fitted(scope, _described(scope, **changes))


def _leading(scope: Scope, **changes: Any) -> Params | None:
    """fp16's kernels differ from bf16's in their instructions alone."""
    return None if scope.precision == "fp16" else _base(scope, **changes)


def _sweep(scope: Scope, variants: Sequence[Params]) -> Cases:
    """Routes with no dtype of their own meet all three."""
    dtypes = [scope.precision] if "dtype" in scope.route["admits"] else [scope.precision, "bf16", "fp16"]
    calls = [_base(scope, dtype=dtypes[turn % len(dtypes)], **variant) for turn, variant in enumerate(variants)]
    yield "", {"base": {}, "variants": calls}


def _geometries(scope: Scope) -> Cases:
    """Strides, dilations, paddings, groups, a stem and a patch embedding are within the bounds of float64."""
    if scope.suite in ("full", "quick", "sanitizer"):
        return _sweep(scope, _GEOMETRIES[: None if scope.full else 4 if scope.roomy else 2])
    if scope.suite == "emulator":  # which also takes the interpreter's case
        return _sweep(scope, _GEOMETRIES[1 : {"bf16": 7, "fp32": 4}.get(scope.precision, 2)])
    has_two = scope.first or "dtype" not in scope.route["admits"]
    return _sweep(scope, [{**_GEOMETRIES[0], "outputs": 3}, *[{"kernel": [1, 2], "channels": 9}] * has_two])


def _boundaries(scope: Scope) -> Cases:
    """Pixels, channels and terms round every edge of a tile are within the bounds of float64."""
    if scope.precision == "fp16" and not scope.roomy:
        return iter(())
    m, n = (max(scope.route["tile"].get(axis, 64), 32) for axis in "mn")
    edges = (m - 1, n + 1, 63), (m, n, 64), (m + 1, n - 8, 72), (2 * m + 17, 2 * n + 8, 136), (15, m + 8, n + 8)
    variants = [
        {"batch": 1, "size": [1, pixels], "outputs": outputs, "channels": channels, **shape}
        for pixels, outputs, channels in edges[: None if scope.full else 2 if scope.roomy else 1]
        for shape in (_PLAIN, {"kernel": [1, 3], "padding": [0, 1]})
    ]
    return _sweep(scope, variants)


def _pieces(scope: Scope) -> Cases:
    """The gradients of weight and bias, added up from many pieces of the pixels, are within the bounds of float64."""
    if scope.roomy:
        yield from _sweep(scope, [{"batch": 5, "size": [47, 53], "outputs": 24}])
    elif "conv2d_backward.totals" in scope.slots:
        yield from _sweep(scope, [{**_PLAIN, "batch": 1, "size": [67, 67], "channels": 8, "bias": False}])


def _races(scope: Scope) -> Cases:
    """Calls that are small enough for racecheck are within the bounds of float64."""
    if "conv2d_backward.input" not in scope.slots:  # which is the forward pass's kernel again
        is_cuda = scope.route["language"] == "cuda"  # it has a ring of stages to go round, and a pointwise path
        yield from _sweep(scope, [{"channels": 68}, _PLAIN] if is_cuda else [{}])


def locality(trial: Trial, call: Conv2d) -> None:
    """A NaN in one channel of one pixel reaches the results whose window and group hold it, and changes no other."""
    clean, spoiled = call.run()["out"], call.tensors["x"].clone()
    spoiled[0, 4, 4, 0] = torch.nan
    found, reached = call.changed(x=spoiled).guarded()["out"], call.reached_by(spoiled.isnan())
    trial.expect_none(found.isnan() != reached, "out has its NaN in other places than the windows")
    trial.expect_none((found != clean) & ~reached, "out depends on a pixel outside its window")


def _locality(scope: Scope) -> Cases:
    return _sweep(scope, _GEOMETRIES[:4])


def _agreement(scope: Scope) -> Cases:
    """Each route is held to the last that can be selected in its place."""
    peers = scope.selectable({"dtype": scope.precision, "depthwise": bool(scope.route["admits"].get("depthwise"))})
    if scope.route["name"] in peers[:-1] and "dtype" in scope.route["admits"]:
        for label, params in _sweep(scope, [{"batch": 7}, *_GEOMETRIES[:4]]):
            yield label, {**params, "peer": peers[-1]}


def _layouts(scope: Scope) -> Cases:
    names = ["channels_first", "aligned", "padded", "offset", "transposed"]
    yield "", {"base": _base(scope), "names": names[: None if scope.full else 2]}


def _soak(scope: Scope) -> Workloads:
    """A backward call also launches the forward pass, so a product needs no soak of its own there."""
    if "conv2d_backward.input" not in scope.slots:
        channels = 12 if scope.precision == "fp32" else 68
        sizes = {"batch": 64, "size": [20, 21], "channels": channels, "outputs": 264}
        yield "", _base(scope, **sizes), ["batch"]
        if scope.route["language"] == "cuda":
            yield "pointwise", _base(scope, **sizes, **_PLAIN), ["batch"]


def _huge(scope: Scope) -> Params | None:
    sizes = {"batch": 1, "size": [8, 9], "channels": 256, "outputs": 256, "kernel": [1, 2], "padding": [0, 0]}
    stands_for_others = scope.first or (scope.route["language"] == "triton" and not scope.is_twin)
    return _base(scope, **sizes) if scope.precision == "bf16" and stands_for_others else None


_bind, _SWEPT = Binder(Conv2d), ("dense", "aligned", "channels_first")
_OF_LAYOUTS: Params = {"broadcast": [0], "poisons": [LARGE_POISON, *[NAN_POISON] * 5]}
_OF_IMAGES: Params = {"parts": [slice(-1, None), slice(1, None)], "recorded": False}
_LAYER: Params = {"batch": 8, "size": [28, 28], "channels": 124, "outputs": 128}
_SHARED = (
    _bind.sweep(_geometries, "full quick sanitizer emulator interpreter", layouts=_SWEPT),
    _bind.sweep(_boundaries, "full quick emulator", layouts=_SWEPT),
    _bind.sweep(_races, "sanitizer"),
    _bind(common.agreement, _agreement, "full quick"),
    _bind(common.layouts, _layouts, "full quick first", **_OF_LAYOUTS),
    _bind(common.independence, once(_base), "full quick first", name="image_invariance", **_OF_IMAGES),
    _bind(common.repeat, repeated(_leading), "full"),
    _bind(common.graph, once(_leading), "full"),
    _bind(common.model, once(lambda scope: _leading(scope, **_LAYER)), "full", exclusive=True),
    _bind(common.far_strides, once(lambda scope: _base(scope) if scope.first else None), "full", exclusive=True),
    _bind.soak(_soak),
)

CHECKS = {
    "conv2d": (
        *_SHARED,
        _bind(locality, _locality, "full quick"),
        _bind(common.huge, once(_huge, rows=(1 << 17) + 9), "full", exclusive=True),
        *public_checks(RandomConv2d, Host("conv2d.product", {"depthwise": True}, turns=2)),
    ),
    "conv2d_backward": (
        *_SHARED,
        _bind.sweep(_pieces, "full quick sanitizer emulator"),
        *public_checks(RandomConv2d, Host("conv2d_backward.input", {"depthwise": True}, turns=2)),
    ),
}
