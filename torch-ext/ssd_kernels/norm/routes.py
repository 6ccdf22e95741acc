"""The norms' rows of the route table, and the constants that host and kernels agree on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..runtime.abi import FIRST_PROGRAM, Arg, args, attributes, flag_layout, strided
from ..runtime.route import DTYPES, Route, TritonSource
from ..runtime.targets import EVERYWHERE

FORWARD, MOMENTS = "norm.forward", "norm.moments"
BACKWARD, BACKWARD_MOMENTS, TOTALS = "norm_backward.rows", "norm_backward.moments", "norm_backward.totals"

# `flags` holds the dtype code of each tensor that is read in whichever dtype it has, at these positions.
WEIGHT_DTYPE, BIAS_DTYPE, X_DTYPE, CENTRED, GATE_FIRST, GATE_LAST = flag_layout(3, 3)

# The averages over a group that the passes need. tile_kernel.py defines them.
MEAN, REMAINDER, SQUARE, PROJECTION, DRIFT, AVERAGES = range(6)

# Elements in one access. Four fit 16 bytes in every dtype, so all tensors are spread over the threads alike.
VECTOR = 4
ACCESS = 32 * VECTOR  # and in one access of a warp


class Tile(NamedTuple):
    """A program holds a run of `columns` elements in each of its `warps`. A group takes 2**k, or several tiles."""

    warps: int
    columns: int
    lean: bool = False  # it needs fewer registers and more instructions, so that an SM still holds 16 warps backward


# The group size alone picks the tile, which fixes the order of a group's sums in both passes.
TILES = {"narrow": Tile(4, 512), "medium": Tile(8, 640, lean=True), "wide": Tile(16, 512)}


def _matrices(names: str, type: str) -> tuple[Arg, ...]:
    alignment = VECTOR * (4 if type == "*fp32" else 2)
    return tuple(argument for name in names.split() for argument in strided(name, type, "row", alignment, VECTOR))


def _tiling(names: str, multiple_of: int = 1) -> tuple[Arg, ...]:
    return attributes("tiling", *args(names, "i32", multiple_of))


_WEIGHT, _BIAS = (Arg(name, "*i16", 2 * VECTOR, f"{name}[0]") for name in ("weight", "bias"))
_SHARE, _FLAGS = Arg("share", "fp32", source="tiling.share"), Arg("flags", "i32")
_GROUPS = (Arg("moments", "*fp32"), *_tiling("pitch", VECTOR), _SHARE, Arg("eps", "fp32"))
_SHARED = (_WEIGHT, _BIAS, *_GROUPS, *_tiling("rows spread"), _FLAGS)


def _passes() -> Iterator[Route]:
    totals = (*args("d_weight d_bias", "*fp32", 4 * VECTOR), *_tiling("strips"))
    steps = (
        ("forward", FORWARD, "x z out", (*_SHARED, FIRST_PROGRAM)),
        ("backward", BACKWARD, "x z dy dx dz out", (*totals, *_SHARED)),
    )
    for (step, slot, matrices, more), (name, tile), dtype in itertools.product(steps, TILES.items(), DTYPES):
        constants = {"WARPS": tile.warps, "COLUMNS": tile.columns, "LEAN": tile.lean}
        yield Route(
            name=f"norm.{step}.{name}.{dtype}",
            slots=(slot,),
            admits={"dtype": dtype, "span": name},
            source=TritonSource(f"norm.{step}_kernel", f"norm_{step}", constants, warps=tile.warps),
            args=(*_matrices(matrices, f"*{dtype}"), *more),
            targets=EVERYWHERE,
            tile={"lanes": tile.warps, "columns": tile.columns},
            max_registers=80 if slot == FORWARD else 168,
        )


ROUTES = (
    *_passes(),
    Route(
        name="norm.moments",
        slots=(MOMENTS, BACKWARD_MOMENTS),
        admits={},
        source=TritonSource("norm.moments_kernel", "norm_moments", {"COLUMNS": 4096}, warps=8),
        args=(*_matrices("x z dy", "*i16"), _WEIGHT, *_GROUPS, *_tiling("size"), _FLAGS, FIRST_PROGRAM),
        targets=EVERYWHERE,
        tile={"columns": 4096},
        max_registers=168,
    ),
    Route(
        name="norm.totals",
        slots=(TOTALS,),
        admits={},
        source=TritonSource("norm.totals_kernel", "norm_totals", {"STRIPS": 128, "COLUMNS": 64}, warps=8),
        args=(
            *args("weight_strips bias_strips", "*fp32", 4 * VECTOR),
            *args("d_weight d_bias", "*i16"),
            *_tiling("strips size"),
            *_tiling("pitch width", VECTOR),
            _FLAGS,
            FIRST_PROGRAM,
        ),
        targets=EVERYWHERE,
        tile={"strips": 128, "columns": 64},
        max_registers=80,
    ),
)
