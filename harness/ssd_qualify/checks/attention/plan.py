"""Which cases of attention each suite runs, from a route's `admits` and `tile` alone."""

from collections.abc import Sequence
from typing import Any

from .. import common
from ..binding import Binder, once, repeated
from ..cases import Cases, Check, Params, Scope
from ..public.plan import Host, public_checks
from ..soak import Workloads
from . import checks
from .random_calls import RandomAttention
from .subject import Attention


def _joins(scope: Scope) -> bool:
    """The route joins pieces, so only calls with few queries and more than a piece of keys launch it."""
    return "attention.combine" in scope.slots


def _group(scope: Scope, wanted: int) -> int:
    """A route with a tile of heads adds the gradients of a larger group, and no other call launches it."""
    return max(wanted, int(scope.route["tile"].get("heads", -2)) + 2)


def _is_light(scope: Scope) -> bool:
    """A twin, or a route that differs from its bf16 sibling only in the dtype, leaves some checks to the others."""
    return scope.is_twin or scope.precision == "fp16"


def _headdim(scope: Scope) -> int:
    """The largest for which the route is launched."""
    follows_mma = _joins(scope) and scope.route["language"] == "cuda" and scope.target != "sm_90a"
    return scope.fit("headdim", 128 if follows_mma or "attention_backward.totals" in scope.slots else 256)


def _base(scope: Scope, **changes: Any) -> Params:
    """Two sequences with a ragged last tile, block and vector of channels."""
    tile = scope.route["tile"]
    length = tile.get("rows", 0) + (75 if scope.roomy else 3)
    lengths = [3, tile["piece"] + 9] if _joins(scope) else [length, length + 6]
    sizes = {"headdim": _headdim(scope) - 24, "key_heads": 2, "group": _group(scope, 3)}
    if not scope.roomy:
        sizes = (
            {"headdim": 24, "group": _group(scope, 2), "window": 20}
            if scope.suite != "sanitizer"
            else {**sizes, "key_heads": 1}
        )
    base = {"dtype": scope.precision, "backward": scope.backward, "lengths": [lengths] * (1 + scope.roomy)}
    return {**base, **sizes, **changes}


def _thorough(scope: Scope) -> Params | None:
    return None if _is_light(scope) else _base(scope)


def _sweep(scope: Scope, variants: Sequence[Params], few: int) -> Cases:
    """All but the full suite take only the first `few`."""
    yield "", {"base": _base(scope), "variants": variants[: None if scope.full and not scope.is_twin else few]}


def _shapes(scope: Scope) -> Cases:
    """Lengths round the edges of tiles, groups of heads and odd headdims are within the bounds of float64."""
    most, (rows, keys) = _headdim(scope), (scope.route["tile"].get(side, 64) for side in ("rows", "keys"))
    variants: list[Params] = [{}, {"headdim": most, "group": 1}, {"headdim": most // 2 + 3, "group": 7, "key_heads": 1}]
    if not _joins(scope):
        pairs = [[rows, keys], [rows + 1, 2 * keys - 1], [rows - 1, 3 * keys + 1], [1, 1], [2 * rows + 1, keys // 2]]
        variants += [{"lengths": [pair], "group": 1 + at % 2, "causal": at != 1} for at, pair in enumerate(pairs)]
        variants += [{"lengths": [[5, 40]], "group": 130, "key_heads": 1}, {"lengths": [[9, 0]]}]
        variants.append({"lengths": [[40, 2300]] * 3, "key_heads": 2, "group": 1})
    if scope.route["admits"].get("max_headdim", 64) == 64:
        variants.append({"headdim": 1})
    yield from _sweep(scope, variants, 3 if scope.roomy else 1)


def _masks(scope: Scope) -> Cases:
    """Causal and full attention, with and without a window and a scale, are within the bounds of float64."""
    long: Params = {} if _joins(scope) or not scope.roomy else {"lengths": [[400, 470]], "key_heads": 1}
    variants: list[Params] = [{"causal": False, "window": 17, "scale": 0.25}, {"window": 200}, {"causal": False}]
    variants.append({"window": 1})
    yield from _sweep(scope, [{**long, **variant} for variant in variants], 3 if scope.roomy else 1)


def _extremes(scope: Scope) -> Cases:
    """Scores in the hundreds, and scores that keep rising along the keys, are within the bounds of float64."""
    long = {"lengths": [[3 if _joins(scope) else 300, 1300]], "key_heads": 1}
    yield from _sweep(scope, [{**long, "values": values} for values in ("steep", "rising")], 2)


def _races(scope: Scope) -> Cases:
    """A call that is small enough for racecheck passes through every stage of the pipeline."""
    lengths = [[3, scope.route["tile"]["piece"] + 9] if _joins(scope) else [70, 600]]
    yield from _sweep(scope, [{"lengths": lengths, "group": _group(scope, 1), "window": 590}], 1)


def _arrangements(scope: Scope) -> Cases:
    queries, keys = _base(scope)["lengths"][0]
    rows = [[queries, keys], [queries, queries // 2], [queries, 0]]
    packed = [[1, 1], [0, 0], [queries, keys], [0, 4], [2, 0], [queries // 3 + 1, keys - 1]]
    variants: list[Params] = [{"lengths": packed, "packed": True, "margin": 3, "index": "int64"}]
    if not scope.backward:
        variants += [{"lengths": packed, "packed": True, "page": 16, "into": True}, {"lengths": rows, "page": 3}]
    variants += [{"lengths": rows, "margin": 7}, {"lengths": rows, "margin": 1, "causal": False, "stale": "huge"}]
    if not _joins(scope):
        variants.append({"lengths": [[count, count] for count in (queries, 1, 64, 0, 129)], "packed": True})
    yield from _sweep(scope, variants, 4 if scope.roomy else 1 if scope.backward else 2)


def _decode(scope: Scope) -> Cases:
    """The prefill has tiles enough to keep its pieces together. The decode steps have theirs joined afterwards."""
    piece = scope.route["tile"]["piece"]
    if scope.roomy:
        length, steps = (
            2 * piece + 200,
            [0, 1, 63, 64, 127, 128, piece - 1, piece, piece + 1, 2 * piece, 2 * piece + 199],
        )
        base = _base(scope, lengths=[[length, length]], key_heads=2, group=4)
        cuts, pages, variants = [0, 77, piece, piece + 1, length], [16, 48, 256], [{}, {"window": piece + 70}]
    else:
        base = _base(scope, lengths=[[40, piece + 20]], group=2)
        steps, cuts, pages, variants = [19, 20], [], [16], [{}]
    yield "", {"base": base, "variants": variants[: 2 - _is_light(scope)], "steps": steps, "cuts": cuts, "pages": pages}


def _unseen(scope: Scope) -> Cases:
    piece = scope.route["tile"]["piece"]
    lengths, window = ([300, piece + 250], 150) if scope.roomy else ([36, piece + 26], 12)
    yield "", {"base": _base(scope, lengths=[lengths], window=window), "key": piece - 2}


def _indices(scope: Scope) -> Cases:
    queries, keys = _base(scope)["lengths"][0]
    variants: list[Params] = [{"packed": True, "index": "int64"}, {"margin": 3}, {"page": 16, "index": "int64"}]
    shared = {"lengths": [[queries, keys]] * 2, "stale": None}
    yield from _sweep(scope, [{**shared, **variant} for variant in variants[: 3 - scope.backward]], 3)


def _soak(scope: Scope) -> Workloads:
    headdim, is_quick = _headdim(scope), scope.route["language"] == "cuda"
    base = _base(scope, headdim=headdim if is_quick else 32, key_heads=8, stale=None)
    if _joins(scope):
        lengths = [[1, 100 + 170 * row] for row in range(16 if is_quick else 8)]
        yield "", {**base, "lengths": lengths, "page": 16, "group": 4}, ["key_heads"]
    elif scope.backward:
        lengths = [[count, count] for count in ((300, 513, 129, 250) * 4 if is_quick else (130, 70) * 4)]
        # The routes of keys launch those of queries too, and the means. They launch no other twin.
        if "attention_backward.keys" in scope.slots or scope.is_twin:
            yield "", {**base, "lengths": lengths, "packed": True, "group": 2 if is_quick else 1}, ["key_heads"]
        elif "attention_backward.totals" in scope.slots:
            yield "", {**base, "lengths": lengths[:4], "packed": True, "headdim": 64}, ["key_heads"]
    else:
        lengths = [[500, 1300], [1, 1100], [300, 300], [700, 700]] if is_quick else [[200, 200]] * 4
        yield "", {**base, "lengths": lengths, "packed": True, "group": 4}, ["key_heads"]


def _model(scope: Scope) -> Params | None:
    lengths = [[1, 2048]] * 16 if _joins(scope) else [[2048, 2048]]
    sizes = {"lengths": lengths, "headdim": scope.fit("headdim", 128), "key_heads": 2, "group": _group(scope, 4)}
    return None if _is_light(scope) else _base(scope, **sizes)


def _far_strides(scope: Scope) -> Cases:
    if scope.precision != "fp16" and not _joins(scope):  # the addresses of fp16 are those of bf16
        queries = _base(scope)["lengths"][0][0]
        base = _base(scope, lengths=[[queries, queries]] * 2, key_heads=2, group=_group(scope, 1))
        yield "", {"base": base, "axes": [0, 1, 2][: 3 if scope.roomy else 1]}


_bind = Binder(Attention)
_LAYOUTS = ("aligned", "sequence_major", "padded", "transposed")


def _either_way(host: Host) -> tuple[Check, ...]:
    return (
        _bind.sweep(_shapes, "full quick sanitizer interpreter"),
        _bind.sweep(_races, "sanitizer"),
        _bind.sweep(_masks, "full quick first"),
        _bind.sweep(_extremes, "full"),
        _bind(checks.arrangements, _arrangements, "full quick sanitizer first"),
        _bind(checks.indices, _indices, "full sanitizer"),
        _bind(common.layouts, once(_thorough, names=list(_LAYOUTS)), "full", name="strides", broadcast=[0, 2]),
        _bind(common.poison, once(_thorough), "full"),
        _bind(common.repeat, repeated(_thorough), "full quick"),
        _bind(common.graph, once(_thorough), "full quick"),
        _bind(common.model, once(_model), "full", exclusive=True),
        _bind(common.far_strides, _far_strides, "full first", exclusive=True),
        _bind.soak(_soak),
        *public_checks(RandomAttention, host),
    )


CHECKS = {
    "attention": (
        *_either_way(Host("attention.forward", {"headdim": 16}, 2)),
        _bind(checks.decode, _decode, "full quick first"),
        _bind(checks.unseen, _unseen, "full quick first"),
    ),
    "attention_backward": _either_way(Host("attention_backward.keys", {"headdim": 16}, 2)),
}
