"""The residual norm's rows of the route table. It takes the gated norm's tiles, and so has that one's bits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..norm.routes import TILES, VECTOR
from ..runtime.abi import FIRST_PROGRAM, Arg, args, attributes, strided
from ..runtime.route import DTYPES, Route, TritonSource
from ..runtime.targets import EVERYWHERE

FORWARD, BACKWARD = "residual_norm.forward", "residual_norm_backward.rows"

MAX_WIDTH = max(tile.warps * tile.columns for tile in TILES.values())

_SHARED = (
    *(Arg(name, "*i16", 2 * VECTOR, f"{name}[0]") for name in ("weight", "bias")),
    *attributes("tiling", Arg("width", "i32", VECTOR), Arg("share", "fp32"), *args("rows spread", "i32")),
    Arg("eps", "fp32"),
    Arg("flags", "i32"),  # as the gated norm's, whose X_DTYPE is the dtype of the sum
)
_STRIPS = (*args("d_weight d_bias", "*fp32", 4 * VECTOR), *attributes("tiling", Arg("strips", "i32")))


def _arguments(step: str, dtype: str) -> tuple[Arg, ...]:
    """The residual, the sum and their gradients are declared with x's dtype, but may be float32."""
    alignment = VECTOR * (4 if dtype == "fp32" else 2)
    inputs, outputs = ("x residual", "out total") if step == "forward" else ("dy total d_total", "dx d_residual")
    views = (each for name in inputs.split() for each in strided(name, f"*{dtype}", "row", alignment, VECTOR))
    more = (*_SHARED, FIRST_PROGRAM) if step == "forward" else (*_STRIPS, *_SHARED)
    return *views, *args(outputs, f"*{dtype}", alignment), *more


def _routes() -> Iterator[Route]:
    steps = ("forward", FORWARD), ("backward", BACKWARD)
    for (step, slot), (name, tile), dtype in itertools.product(steps, TILES.items(), DTYPES):
        constants = {"WARPS": tile.warps, "COLUMNS": tile.columns, **({"LEAN": tile.lean} if slot == FORWARD else {})}
        yield Route(
            name=f"residual_norm.{step}.{name}.{dtype}",
            slots=(slot,),
            admits={"dtype": dtype, "span": name},
            source=TritonSource(f"residual_norm.{step}_kernel", f"residual_norm_{step}", constants, warps=tile.warps),
            args=_arguments(step, dtype),
            targets=EVERYWHERE,
            tile={"lanes": tile.warps, "columns": tile.columns},
            max_registers=96 if slot == FORWARD else 168,
        )


ROUTES = tuple(_routes())
