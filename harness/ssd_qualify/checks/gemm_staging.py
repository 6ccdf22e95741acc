"""The checks of the launches round a product: transpositions, copies and the ends of groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from . import gemm_checks, gemm_features
from .cases import Cases, Scope, check
from .gemm_checks import Gemm, Shape
from .gemm_features import draw
from .trial import Trial

_EVERY_INPUT = {"residual_op": "add"}


def transposition(trial: Trial, carrier: str, shapes: list[Shape], both: Shape, far: bool) -> None:
    """Through a product route that needs it. Unaligned layouts are copied instead, and must give the same bits."""
    with trial.bundle.force_route(carrier):
        if far:
            gemm_checks.far_strides(trial, "nn", "fp32", shapes[0])
        elif trial.sanitized:  # racecheck is slow on the carrier, so it gets one call a shape
            gemm = Gemm(trial, "nn", "fp32")
            for shape in shapes:
                gemm.verified(gemm.draw(shape))
        else:
            gemm_checks.layouts(trial, "nn", "fp32", shapes)
            gemm_features.batched(trial, "nn", "fp32", shapes[:1], 2)
        for op in ("tn", "nt"):  # for one of these, a launch transposes both operands
            gemm = Gemm(trial, op, "fp32")
            gemm.verified(gemm.draw(both))


def copying(trial: Trial, op: str, precision: str, even: Shape, ragged: list[Shape], lead: list[int]) -> None:
    """Dense tensors of an `even` shape are used in place, so they give the bits that their copies must."""
    gemm = Gemm(trial, op, precision)
    product = draw(gemm, even, {**_EVERY_INPUT, "out_dtype": torch.float32}, 0.5, lead)
    in_place = gemm.run(product)
    for layout in ("padded", "transposed"):
        trial.expect_same("differs from that of operands used in place", gemm.run(product, layout), in_place)
    for shape in ragged:
        gemm.verified(draw(gemm, shape, _EVERY_INPUT, 0.5), "offset")


def remembered(trial: Trial, precision: str, shapes: list[Shape]) -> None:
    """Every other check forces a route, and such calls are never remembered."""
    for op in ("nn", "tn", "nt"):
        gemm = Gemm(trial, op, precision)
        for index, shape in enumerate(shapes):
            product = draw(gemm, shape, _EVERY_INPUT, 0.5) if index % 2 else gemm.draw(shape)
            for given in (product, replace(product, a=-product.a)):
                forced = gemm.run(given)
                with trial.instead(None):
                    trial.expect_same("differs in a remembered call", gemm.run(given), forced)


def _transposition(scope: Scope, far: bool) -> Cases:
    if "gemm.transpose" not in scope.slots or scope.precision != "fp32":
        return
    side, wanted = scope.route["tile"]["side"], {"dtype": "fp32", "precision": "exact"}
    carriers = [other["name"] for other in scope.table if other["admits"] == wanted]
    # One carrier transposes a and another b. Either must have whole vectors in a row, and any number of rows.
    shapes = [[side + 1, side + 4, 2 * side + 4], [3, 4, side + 3], [side - 1, 3, 4], [1, side, side]]
    both = [side + 4, 2 * side + 4, side + 8]
    if not scope.roomy:
        shapes, both = [[side + 1, 4, 4], [3, side + 4, 3]], [side + 4, 8, 4]
    if carriers:
        yield "", {"carrier": carriers[0], "shapes": [[40, 48, 24]] if far else shapes, "both": both, "far": far}


def _copying(scope: Scope) -> Cases:
    rows, columns = scope.route["tile"]["rows"], scope.route["tile"]["columns"]
    ragged = [[rows + 1, 7, columns + 1], [1, columns - 1, 1], [rows - 1, 2 * columns + 1, columns - 7]]
    if scope.roomy:
        sizes = {"even": [2 * rows + 8, columns + 8, columns + 8], "ragged": ragged, "lead": [3]}
        yield from ((op, {"op": op, **sizes}) for op in ("nn", "tn", "nt"))
    else:
        yield "", {"op": "nn", "even": [8, 16, 8], "ragged": [[rows + 1, columns + 1, 3]], "lead": [2]}


def _far_copying(scope: Scope) -> Cases:
    yield "", {"op": "nn", "shape": [40, 47, 23]}


def _remembered(scope: Scope) -> Cases:
    shapes = [[72, 136, 40], [136, 72, 24], [65, 129, 33], [9, 257, 72]]
    yield "", {"shapes": shapes if scope.roomy else [[8, 8, 8], [5, 7, 3]]}


def _ends(scope: Scope) -> Cases:
    block = scope.route["tile"]["groups"]
    many = [3 * (group % block in (0, 1, 33, block - 1)) for group in range(2 * block + 3)]
    counts = [[2, -7, (1 << 31) - 1, 1], [1, (1 << 63) - 1, (1 << 63) - 1, 2], *[many, many] * scope.roomy]
    yield "", {"op": "nt", "shape": [40, 8, 8], "counts": counts}


def _for(slot: str, cases: Callable[[Scope], Cases]) -> Callable[[Scope], Cases]:
    def planned(scope: Scope) -> Cases:
        # These routes see only the size of an element, and not every target has TF32.
        if slot in scope.slots and scope.precision != "tf32":
            yield from ((label, {"precision": scope.precision, **params}) for label, params in cases(scope))

    return planned


_ALL_SUITES = "full quick sanitizer interpreter"

CHECKS = (
    check(
        transposition,
        functools.partial(_transposition, far=False),
        _ALL_SUITES,
        "A transposed operand gives the bits of a copied one",
    ),
    check(
        transposition,
        functools.partial(_transposition, far=True),
        "full",
        "The transposition of rows more than 2^31 elements apart",
        name="far_transposition",
        exclusive=True,
    ),
    check(copying, _for("gemm.copy", _copying), _ALL_SUITES, "Copied tensors give the bits of those used in place"),
    check(
        gemm_checks.far_strides,
        _for("gemm.copy", _far_copying),
        "full",
        "The copying of rows more than 2^31 elements apart",
        name="far_copying",
        exclusive=True,
    ),
    check(remembered, _for("gemm.copy", _remembered), "full quick first", "A remembered call has a forced one's bits"),
    check(
        gemm_features.bad_counts,
        _for("gemm.ends", _ends),
        _ALL_SUITES,
        "Row counts are added up across blocks, and cannot wrap",
        name="ends",
    ),
)
