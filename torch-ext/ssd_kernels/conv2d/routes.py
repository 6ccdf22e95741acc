"""The 2-D convolution's rows of the route table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..runtime.abi import FIRST_PROGRAM, TENSOR_MAP, Arg, args, strided
from ..runtime.route import DTYPES, CudaSource, Route, TritonSource
from ..runtime.targets import CDNA, EVERYWHERE, HOPPER, NVIDIA, RDNA2, RDNA_WMMA, TARGETS

PRODUCT, INPUT_GRADIENT, PACK = "conv2d.product", "conv2d_backward.input", "conv2d.pack"
FILTERS, BIAS, TOTALS = "conv2d_backward.filters", "conv2d_backward.bias", "conv2d_backward.totals"

VECTOR = 8  # each group's channels are whole vectors of this many elements
DIVISOR = "i64"  # as common_kernels.py describes it


class Tile(NamedTuple):
    """Of a product, m counts pixels, n outputs and k terms. Of the filters, m counts outputs, n terms and k pixels."""

    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 1


def _images(name: str, pitch: str, dtype: str) -> tuple[Arg, ...]:
    return Arg(name, f"*{dtype}", 16, f"{name}.address"), Arg(pitch, "i32", VECTOR, f"{name}.pitch")


def _axis(axis: str, fields: str) -> Iterator[Arg]:
    """These fields of an `Axis`."""
    names = {"size": ("height", "width"), "extent": ("out_height", "out_width"), "steps": ("rows", "columns")}
    for field in fields.split():
        name = names[field][axis == "x"] if field in names else f"{field}_{axis}"
        is_divisor = field in ("steps", "taps")
        yield Arg(name, DIVISOR if is_divisor else "i32", source=f"{axis}.{field}{'_divisor' * is_divisor}")


def _product_arguments(dtype: str) -> tuple[Arg, ...]:
    fields = "size extent steps taps stride hop origin spread skip"
    return (
        *(*_images("source", "pitch", dtype), Arg("weight", f"*{dtype}", 16, "weight.address")),
        *(Arg("bias", f"*{dtype}"), Arg("out", f"*{dtype}", 16)),
        *(*_axis("y", fields), *_axis("x", fields), Arg("pixels", "i32"), Arg("vectors", DIVISOR)),
        *(Arg("outputs", "i32"), *args("groups tiles", DIVISOR), FIRST_PROGRAM),
    )


def _filters_arguments(dtype: str) -> tuple[Arg, ...]:
    fields = "size steps stride hop origin"
    return (
        *(*_images("source", "pitch", dtype), *_images("dy", "dy_pitch", dtype), Arg("sums", "*fp32", 16)),
        *(*_axis("y", fields), *_axis("x", f"{fields} taps"), *args("taps pixels length", "i32")),
        *(Arg("vectors", DIVISOR), Arg("outputs", "i32"), *args("groups tiles blocks", DIVISOR), FIRST_PROGRAM),
    )


def _sums(
    step: str, name: str, dtypes: tuple[str, ...], mode: str, targets: tuple[str, ...], tile: Tile
) -> list[Route]:
    """A route for each dtype. `mode` is "depthwise", or a precision of `triton_math.dot`."""
    constants = {"PRECISION": mode, "TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}
    of_filters = (FILTERS, BIAS) if mode == "depthwise" else (FILTERS,)
    return [
        Route(
            name=f"conv2d.{step}.{name}.{dtype}",
            slots=(PRODUCT, INPUT_GRADIENT) if step == "product" else of_filters,
            admits={"dtype": dtype, "depthwise": mode == "depthwise"},
            source=TritonSource(f"conv2d.{step}_kernel", f"conv2d_{step}", constants, tile.warps, tile.stages),
            args=(_product_arguments if step == "product" else _filters_arguments)(dtype),
            targets=targets,
            twin_on=() if HOPPER[0] in targets else HOPPER,
            tile={"m": tile.m, "n": tile.n, "k": tile.k},
            matrix_units=mode == "native",
        )
        for dtype in dtypes
    ]


def _hopper(step: str, dtype: str, rows: int, outputs: int, through_l1: bool = False) -> Route:
    """`rows` are pixels of a product, or terms of the filters. A product's consumer warps have 4 KiB for results.

    A route that gathers `through_l1` has few stages, since L1 is what shared memory leaves.
    """
    consumers, stage, is_product = min(2 * rows, 256), 128 * (rows + outputs), step == "product"
    producers = 1 if outputs == 256 else 2  # the widest tile has no registers for a second
    rest = consumers // 32 * 4096 * is_product + 256
    stages = min((TARGETS["sm_90a"].shared_limit - rest) // stage, 3 if through_l1 else 8)
    shared, threads = stages * stage + rest, consumers + 128 * producers
    defines = {"BF16": int(dtype == "bf16"), "TILE_M": rows, "TILE_N": outputs, "STAGES": stages}
    defines.update(CONSUMERS=consumers, PRODUCERS=producers, SHARED_BYTES=shared, THROUGH_L1=int(through_l1))
    if is_product:
        own, m, n = (*args("weight_map out_map", TENSOR_MAP), Arg("bias", f"*{dtype}")), rows, outputs
    else:
        own = Arg("dy_map", TENSOR_MAP), Arg("sums", "*fp32"), Arg("blocks", DIVISOR), Arg("length", "i32")
        m, n = outputs, rows
    fields = "size steps taps stride hop origin"
    return Route(
        name=f"conv2d.{step}.hopper_{m}x{n}{'_l1' * through_l1}.{dtype}",
        slots=(PRODUCT, INPUT_GRADIENT) if is_product else (FILTERS,),
        admits={"dtype": dtype, "depthwise": False, **({"max_phases": 1} if is_product else {})},
        source=CudaSource(f"conv2d/sm90/{step}.cu", f"conv2d_{step}_hopper", defines, threads, shared),
        args=(
            *(Arg("source_map", TENSOR_MAP), *own, *_images("source", "pitch", dtype), *_axis("y", fields)),
            *(*_axis("x", fields), Arg("pixels", "i32"), Arg("vectors", DIVISOR), Arg("outputs", "i32")),
            *(*args("groups tiles", DIVISOR), *args("count is_pointwise", "i32")),
        ),
        targets=HOPPER,
        family="sm90",
        tile={"m": m, "n": n, "k": 64},
        matrix_units=True,
    )


def _pack(pixels: int, channels: int) -> Route:
    return Route(
        name=PACK,
        slots=(PACK,),
        admits={},
        source=TritonSource("conv2d.pack_kernel", "conv2d_pack", {"PIXELS": pixels, "CHANNELS": channels}),
        args=(
            *(*strided("source", "*i16", "n y x g c"), Arg("out", "*i16", 16), *args("rows columns", DIVISOR)),
            *(*args("width taps stride hop origin pixels", "i32"), *args("channels padded", DIVISOR)),
            *(Arg("pitch", "i32", VECTOR), Arg("tiles", DIVISOR), Arg("itemsize", "i32"), FIRST_PROGRAM),
        ),
        targets=EVERYWHERE,
        tile={"m": pixels, "n": channels},
    )


def _totals(elements: int, loads: int) -> Route:
    return Route(
        name="conv2d.totals",
        slots=(TOTALS,),
        admits={},
        source=TritonSource("conv2d.totals_kernel", "conv2d_totals", {"TILE": elements, "LOADS": loads}),
        args=(
            *(*strided("sums", "*fp32", "piece o c r s"), *strided("out", "*i16", "o c r s")),
            *(*args("channels taps_y taps_x", DIVISOR), *args("count pieces code", "i32"), FIRST_PROGRAM),
        ),
        targets=EVERYWHERE,
        tile={"elements": elements, "pieces": loads},
    )


_HALF, _MATRIX_UNITS = ("bf16", "fp16"), NVIDIA + CDNA + RDNA_WMMA
_HOPPER_TILES = (128, 256), (128, 128), (256, 64), (64, 128), (64, 64)
_FMA = Tile(64, 64, 16, warps=8)

ROUTES = (
    *(_hopper("product", dtype, m, n) for dtype in _HALF for m, n in _HOPPER_TILES),
    *(_hopper("product", dtype, 256, 64, through_l1=True) for dtype in _HALF),
    *_sums("product", "mma", _HALF, "native", _MATRIX_UNITS, Tile(128, 64, 64, warps=8, stages=3)),
    *_sums("product", "rdna2", _HALF, "fma", RDNA2, _FMA),
    *_sums("product", "exact", ("fp32",), "fma", EVERYWHERE, _FMA),
    *_sums("product", "depthwise", DTYPES, "depthwise", EVERYWHERE, Tile(128, 32, 1)),
    *(_hopper("filters", dtype, m, n) for dtype in _HALF for m, n in ((128, 128), (256, 64))),
    *_sums("filters", "mma", _HALF, "native", _MATRIX_UNITS, Tile(64, 128, 64, warps=8, stages=3)),
    *_sums("filters", "rdna2", _HALF, "fma", RDNA2, _FMA),
    *_sums("filters", "exact", ("fp32",), "fma", EVERYWHERE, _FMA),
    *_sums("filters", "depthwise", DTYPES, "depthwise", EVERYWHERE, Tile(32, 1, 128)),
    _pack(256, 16),
    _totals(256, 16),
)
