"""The FP8 routes, and the constants that host and kernels agree on."""

from __future__ import annotations

from dataclasses import replace

from ..gemm.routes import HALF, Tile, product_arguments
from ..runtime.abi import FIRST_PROGRAM, Arg, args, flag_layout, items, strided
from ..runtime.route import Route, TritonSource
from ..runtime.targets import EVERYWHERE, HOPPER, RDNA2

PRODUCT, QUANTIZE = "scaled_gemm.product", "quantize.blocks"

BLOCK, MX_BLOCK = 128, 32  # the terms that share a scale
WHOLE_AXIS = 31  # a shift that leaves nothing of any index
VECTOR = 16  # FP8 values in one access

# The bits of a product's `mode`. WIDE_BIAS is a float32 bias, and B_SCALE_LAST one scale for each whole row of b.
A_E5M2, B_E5M2, WIDE_BIAS, B_SCALE_LAST = (1 << bit for bit in range(4))
# The `flags` of quantisation: the position of x's dtype code, and the mask of the other format.
X_DTYPE, TO_E5M2 = flag_layout(1, 1)


def _arguments(dtype: str) -> tuple[Arg, ...]:
    """`dtype` is the result's, unless that is float32. fp8/scales.py describes the scales."""
    scales = (
        items(
            f"{x}_scale",
            Arg(f"{x}_scale", "*fp32"),
            *args(f"{x}_scale_step {x}_scale_stride {x}_scale_unit", "i64"),
            *args(f"{x}_row_shift {x}_term_shift", "i32"),
        )
        for x in "ab"
    )
    shared = (
        replace(each, type="*i8" if each.is_pointer else each.type, multiple_of=VECTOR)
        if each.source.startswith(("product.a.", "product.b."))
        else each
        for each in product_arguments(dtype)
    )
    return *(each for of_operand in scales for each in of_operand), *shared, Arg("mode", "i32")


def _widening(dtype: str, precision: str, targets: tuple[str, ...], tile: Tile, warps: int, stages: int) -> Route:
    constants = {"PRECISION": precision, "TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}
    return Route(
        name=f"scaled_gemm.widening_{precision}.{dtype}",
        slots=(PRODUCT,),
        admits={"dtype": dtype},
        source=TritonSource("fp8.product_kernel", "scaled_gemm", constants, warps, stages),
        args=_arguments(dtype),
        targets=targets,
        twin_on=() if HOPPER[0] in targets else HOPPER,
        tile=tile._asdict(),
        matrix_units=precision != "fma",
    )


def _quantize(kind: str, rows: int, columns: int, warps: int, native: bool = False) -> Route:
    """`kind` is "lines", "mx", "squares" or "transposed". A `native` route converts by Hopper's instruction."""
    transposed = kind == "transposed"
    constants = {"ROWS": rows, "COLUMNS": columns, "TRANSPOSED": transposed, "NATIVE": native}
    return Route(
        name=f"quantize.{'hopper' if native else kind}",
        slots=(QUANTIZE,),
        admits={"kind": kind, **({"dtype": "bf16", "format": "e4m3"} if native else {})},
        source=TritonSource("fp8.quantize_kernel", "quantize", constants, warps),
        args=(
            *strided("x", "*i16", "step stride", 16, 8),
            *(Arg("values", "*i8", VECTOR), Arg("maxima", "*fp32")),
            *strided("scales", "*fp32", "step stride unit"),
            *(Arg("rows", "i32", 8 if transposed else 1), Arg("columns", "i32", 1 if transposed else 8)),
            *(Arg("pitch", "i32", VECTOR), *args("row_shift flags", "i32"), FIRST_PROGRAM),
        ),
        targets=HOPPER if native else EVERYWHERE,
        tile={"rows": rows, "columns": columns},
    )


_WITHOUT = (*RDNA2, "gfx90a")  # whose matrix cores would flush e5m2's subnormals
_WITH_MATRIX_UNITS = tuple(name for name in EVERYWHERE if name not in _WITHOUT)

ROUTES: tuple[Route, ...] = (
    *(_widening(dtype, "native", _WITH_MATRIX_UNITS, Tile(64, 64, MX_BLOCK), 8, 2) for dtype in HALF),
    *(_widening(dtype, "fma", _WITHOUT, Tile(64, 64, 16), 8, 1) for dtype in HALF),
    _quantize("lines", 32, BLOCK, 4, native=True),
    _quantize("lines", 16, BLOCK, 4),
    _quantize("mx", 32, MX_BLOCK, 4),
    _quantize("squares", BLOCK, BLOCK, 8),
    _quantize("transposed", BLOCK, BLOCK, 8),
)
