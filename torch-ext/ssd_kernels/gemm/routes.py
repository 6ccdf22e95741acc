"""The GEMM routes. Products all take the same arguments, on Hopper after three tensor maps."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..runtime.abi import FIRST_PROGRAM, TENSOR_MAP, Arg, args, attributes, strided
from ..runtime.route import CudaSource, Route, TritonSource
from ..runtime.targets import AMD, CDNA, EVERYWHERE, HOPPER, NVIDIA, NVIDIA_BUT_HOPPER, RDNA2, RDNA_WMMA, TARGETS

SLOT, TRANSPOSE, COPY, ENDS = "gemm.product", "gemm.transpose", "gemm.copy", "gemm.ends"
GROUPS = "gemm_backward.groups"
OPS = ("nn", "tn", "nt")
HALF = ("bf16", "fp16")

# Kernels read and write matrices in vectors of this many bytes.
VECTOR_BYTES = 16

# The bits of the `flags` argument. WIDE is a float32 result of half inputs, and STREAMED a b that L2 need not keep.
HAS_BIAS, RELU, GELU, SILU, CLAMP, ADD, MULTIPLY, WIDE, GROUPED, STREAMED = (1 << bit for bit in range(10))


class Tile(NamedTuple):
    m: int
    n: int
    k: int


def _vector(dtype: str) -> int:
    return VECTOR_BYTES // (4 if dtype == "fp32" else 2)


def _of(field: str, matrices: str, type: str, multiple_of: int = 1) -> tuple[Arg, ...]:
    """A field of the `Layout` of each of these matrices."""
    suffix = "" if field == "place" else f"_{field}"
    return tuple(Arg(name + suffix, type, multiple_of, f"product.{name}.{field}") for name in matrices.split())


def product_arguments(dtype: str) -> tuple[Arg, ...]:
    """A stride leads from row to row, and a step from one matrix of a batch to the next. Both count elements."""
    return (
        *_of("place", "a b", f"*{dtype}", VECTOR_BYTES),
        *_of("place", "bias", f"*{dtype}"),
        *_of("place", "residual out", f"*{dtype}", VECTOR_BYTES),
        Arg("ends", "*i64", source="product.ends"),
        *_of("stride", "a b", "i64", _vector(dtype)),
        *_of("stride", "residual out", "i64", _vector("fp32")),
        *_of("step", "a b", "i64", _vector(dtype)),
        Arg("bias_step", "i64", source="product.bias.stride"),
        *_of("step", "residual out", "i64", _vector("fp32")),
        *attributes("product", *args("m n", "i64"), *args("k batches flags", "i32")),
        *attributes("product", *args("alpha beta low high", "fp32")),
    )


def _extents(dtype: str, tile: Tile) -> dict[str, int]:
    return {"VECTOR": _vector(dtype), "TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}


def _dot(
    family: str, dtypes: tuple[str, ...], mode: str, targets: tuple[str, ...], tile: Tile, warps: int, stages: int
) -> list[Route]:
    """A route for each dtype and op. `mode` is a precision of `triton_math.dot`."""
    return [
        Route(
            name=f"gemm_{family}_{'tf32' if mode == 'tf32' else dtype}_{op}",
            slots=(SLOT,),
            admits={"dtype": dtype, "op": op, "precision": "tf32" if mode == "tf32" else "exact"},
            source=TritonSource(
                "gemm.dot_kernel", "gemm_dot", {"OP": op, "PRECISION": mode, **_extents(dtype, tile)}, warps, stages
            ),
            args=product_arguments(dtype),
            targets=targets,
            twin_on=HOPPER,
            tile=tile._asdict(),
            matrix_units=mode != "fma",
        )
        for dtype in dtypes
        for op in OPS
    ]


def _cuda_exact(op: str, tile: Tile) -> Route:
    defines = {"A_K_MAJOR": int(op != "tn"), "B_K_MAJOR": int(op == "nt")}
    return Route(
        name=f"gemm_cuda_fp32_{op}",
        slots=(SLOT,),
        admits={"dtype": "fp32", "op": op, "precision": "exact"},
        source=CudaSource("gemm/sm80/exact.cu", "gemm_exact", defines, threads=128),
        args=product_arguments("fp32"),
        targets=NVIDIA_BUT_HOPPER,
        twin_on=HOPPER,
        tile=tile._asdict(),
    )


def _mma(dtype: str, op: str, m: int, n: int, warps: tuple[int, int], stages: int) -> Route:
    threads, shared = 32 * warps[0] * warps[1], stages * 128 * (m + n)
    defines = {
        **{"BF16": int(dtype == "bf16"), "A_K_MAJOR": int(op != "tn"), "B_K_MAJOR": int(op == "nt")},
        **{"TILE_M": m, "TILE_N": n, "WARPS_M": warps[0], "WARPS_N": warps[1], "STAGES": stages},
        **{"THREADS": threads, "SHARED_BYTES": shared},
    }
    return Route(
        name=f"gemm_mma_{dtype}_{op}_{m}x{n}",
        slots=(SLOT,),
        admits={"dtype": dtype, "op": op, "precision": "exact"},
        source=CudaSource("gemm/sm80/mma.cu", "gemm_mma", defines, threads, shared),
        args=product_arguments(dtype),
        targets=NVIDIA_BUT_HOPPER,
        twin_on=HOPPER,
        family="sm80",
        tile=Tile(m, n, 64)._asdict(),
        matrix_units=True,
    )


def _portable_exact(tile: Tile) -> Route:
    """Also sm_80's, whose Triton routes serve every NVIDIA GPU that has no prebuilt code."""
    return Route(
        name="gemm_portable_fp32",
        slots=(SLOT,),
        admits={"dtype": "fp32", "precision": "exact"},
        source=TritonSource("gemm.exact_kernel", "gemm_exact", _extents("fp32", tile), warps=4),
        args=product_arguments("fp32"),
        targets=("sm_80", *AMD),
        twin_on=HOPPER,
        tile=tile._asdict(),
    )


class Shape(NamedTuple):
    """How csrc/gemm/sm90/gemm.cu is cut. It explains the terms."""

    m: int
    n: int
    k_blocks: int = 1
    cluster: int = 1
    out_buffers: int = 0
    blocks_per_sm: int = 1
    grid: tuple[int, int] | None = None  # of the threads that add exact sums


SHAPES: dict[str, Shape] = {}


def _hopper(inputs: str, op: str | None, shape: Shape) -> Route:
    """`inputs` is a dtype or "tf32". Without an op, the route is given its operands as "nt" has them."""
    dtype = "fp32" if inputs == "tf32" else inputs
    size = VECTOR_BYTES // _vector(dtype)
    consumers = shape.grid[0] * shape.grid[1] if shape.grid else 2 * max(shape.m, 64)
    threads = consumers + (128 if shape.m * shape.n >= 64 * consumers and consumers == 256 else 32)
    block = 128 * (max(shape.m, 8) + shape.n)
    rest = consumers // 32 * shape.out_buffers * 16 * 128 + max(512, 0 if shape.grid else 64 * 128 - block)
    # Each resident block costs another KiB.
    room = (TARGETS["sm_90a"].shared_limit + 1024) // shape.blocks_per_sm - 1024
    stages = min((room - rest) // (shape.k_blocks * block), 32)
    shared = stages * shape.k_blocks * block + rest
    defines = {
        **{"BF16": int(dtype == "bf16"), "INPUT_BYTES": size},
        **{"A_MN_MAJOR": int(op == "tn"), "B_MN_MAJOR": int(op in ("nn", "tn"))},
        **{"TILE_M": shape.m, "TILE_N": shape.n, "K_BLOCKS": shape.k_blocks, "STAGES": stages},
        **{"CLUSTER": shape.cluster, "OUT_BUFFERS": shape.out_buffers},
        **{"THREADS": threads, "CONSUMERS": consumers, "THREADS_N": shape.grid[1] if shape.grid else 0},
        **{"BLOCKS_PER_SM": shape.blocks_per_sm, "SHARED_BYTES": shared},
    }
    name = "_".join(filter(None, ("gemm_hopper", inputs, op, f"{shape.m}x{shape.n}")))
    SHAPES[name] = shape
    return Route(
        name=name,
        slots=(SLOT,),
        admits={"dtype": dtype, **({"op": op} if op else {}), "precision": "tf32" if inputs == "tf32" else "exact"},
        source=CudaSource("gemm/sm90/gemm.cu", "gemm_hopper", defines, threads, shared),
        args=(*args("a_map b_map out_map", TENSOR_MAP), *product_arguments(dtype)),
        targets=HOPPER,
        family="sm90",
        tile=Tile(shape.m, shape.n, shape.k_blocks * 128 // size)._asdict(),
        matrix_units=not shape.grid,
    )


def _two_jobs(pointers: tuple[Arg, ...], *scalars: Arg) -> tuple[Arg, ...]:
    """The arguments of a kernel that moves two matrices in a launch."""
    groups = pointers, (*scalars, Arg("tiles", "i32"))
    return tuple(
        replace(each, name=each.name + suffix, source=f"{job}.{each.name}")
        for group in groups
        for job, suffix in (("first", ""), ("second", "_2"))
        for each in group
    )


def _transpose(side: int) -> Route:
    return Route(
        name="gemm_transpose",
        slots=(TRANSPOSE,),
        admits={"dtype": "fp32"},
        source=TritonSource("gemm.transpose_kernel", "gemm_transpose", {"SIDE": side}, warps=8),
        args=_two_jobs(
            args("source out", "*fp32", VECTOR_BYTES),
            *args("stride step", "i64", _vector("fp32")),
            *args("terms lines", "i32"),
            Arg("fill", "fp32"),
        ),
        targets=("sm_80", *HOPPER, *AMD),
        tile={"side": side},
        max_registers=64,
    )


def _copy(rows: int, columns: int) -> Route:
    return Route(
        name="gemm_copy",
        slots=(COPY,),
        admits={},
        source=TritonSource("gemm.copy_kernel", "gemm_copy", {"ROWS": rows, "COLUMNS": columns}, warps=8),
        args=_two_jobs(
            args("source out", "*i16"),
            *args("source_step source_stride source_unit out_step out_stride out_unit rows columns width", "i64"),
            *args("itemsize fill", "i32"),
        ),
        targets=EVERYWHERE,
        tile={"rows": rows, "columns": columns},
        max_registers=64,
    )


def _ends(groups: int) -> Route:
    return Route(
        name="gemm_ends",
        slots=(ENDS,),
        admits={},
        source=TritonSource("gemm.ends_kernel", "gemm_ends", {"GROUPS": groups}),
        args=(
            Arg("counts", "*i32", source="counts.place"),
            Arg("ends", "*i64", source="ends"),
            Arg("stride", "i64", source="counts.strides[2]"),
            Arg("m", "i64"),
            Arg("groups", "i32", source="counts.shape[2]"),
            Arg("itemsize", "i32", source="counts.itemsize"),
        ),
        targets=EVERYWHERE,
        tile={"groups": groups},
        max_registers=64,
    )


def _groups(dtype: str, mode: str, targets: tuple[str, ...], tile: Tile, stages: int) -> Route:
    constants = {"PRECISION": mode, "TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}
    factors = (argument for name in "ab" for argument in strided(name, f"*{dtype}", "row", VECTOR_BYTES, 8))
    return Route(
        name=f"gemm_groups_{mode}_{dtype}",
        slots=(GROUPS,),
        admits={"dtype": dtype},
        source=TritonSource("gemm.groups_kernel", "gemm_groups", constants, warps=8, stages=stages),
        args=(
            *factors,
            *(Arg("out", f"*{dtype}", VECTOR_BYTES), Arg("ends", "*i64"), Arg("rows", "i64"), *args("m n", "i32", 8)),
            *(Arg("groups", "i32"), Arg("alpha", "fp32"), FIRST_PROGRAM),
        ),
        targets=targets,
        twin_on=() if HOPPER[0] in targets else HOPPER,
        tile=tile._asdict(),
        matrix_units=mode != "fma",
    )


def _paired(n: int, out_buffers: int) -> Shape:
    """Two blocks, one above the other, share their lines of b. A buffer for `out` may cost the ring a stage."""
    return Shape(128, n, cluster=2, out_buffers=out_buffers)


_NARROW = (Shape(64, 80, k_blocks=2), Shape(64, 48, k_blocks=2), Shape(64, 24, k_blocks=2))
_HALF_SHAPES = {
    "nt": (
        *(_paired(n, buffers) for n, buffers in ((256, 2), (208, 1), (192, 1), (144, 1), (128, 2))),
        Shape(64, 96, cluster=4, out_buffers=1),
        *_NARROW,
    ),
    "nn": (_paired(256, 2), _paired(192, 1), _paired(128, 2), Shape(64, 64, k_blocks=2)),
    "tn": (_paired(256, 2), _paired(192, 1), _paired(128, 2), Shape(64, 128, out_buffers=2)),
}
_LARGE, _THIN = (128, 128, (2, 2), 3), (32, 64, (1, 4), 8)
_MMA_SHAPES = {"nt": (_LARGE, _THIN), "nn": (_LARGE, _THIN), "tn": (_LARGE, (64, 64, (2, 2), 4))}
_TF32_SHAPES = (_paired(256, 2), _paired(192, 1), _paired(128, 2), *_NARROW[:2])
_EXACT_SHAPES = (
    Shape(128, 128, grid=(16, 16)),
    Shape(128, 176, grid=(16, 16)),
    Shape(64, 80, k_blocks=2, grid=(8, 16)),
    Shape(64, 40, k_blocks=2, grid=(16, 8)),
    Shape(16, 32, k_blocks=4, blocks_per_sm=2, grid=(8, 16)),
    Shape(4, 24, k_blocks=4, blocks_per_sm=2, grid=(4, 24)),
)

ROUTES: tuple[Route, ...] = (
    *(_hopper(dtype, op, shape) for dtype in HALF for op in OPS for shape in _HALF_SHAPES[op]),
    *(_hopper("tf32", None, shape) for shape in _TF32_SHAPES),
    *(_hopper("fp32", None, shape) for shape in _EXACT_SHAPES),
    _transpose(64),
    _copy(16, 128),
    _ends(256),
    *(_mma(dtype, op, *shape) for dtype in HALF for op in OPS for shape in _MMA_SHAPES[op]),
    # These serve NVIDIA GPUs that have no prebuilt code, which take the Triton routes of sm_80.
    *_dot("nvidia", HALF, "native", ("sm_80",), Tile(128, 128, 64), warps=8, stages=3),
    *_dot("nvidia", ("fp32",), "tf32", NVIDIA_BUT_HOPPER, Tile(128, 128, 32), warps=8, stages=3),
    *(_cuda_exact(op, Tile(128, 128, 8)) for op in OPS),
    *_dot("amd", HALF, "native", CDNA + RDNA_WMMA, Tile(128, 128, 32), warps=8, stages=2),
    # Of AMD's GPUs, only CDNA 3 has TF32 instructions.
    *_dot("amd", ("fp32",), "tf32", ("gfx942",), Tile(128, 128, 32), warps=8, stages=2),
    *_dot("rdna2", HALF, "fma", RDNA2, Tile(64, 64, 16), warps=8, stages=1),
    _portable_exact(Tile(64, 64, 4)),
    *(_groups(dtype, "native", NVIDIA + CDNA + RDNA_WMMA, Tile(128, 128, 32), stages=3) for dtype in HALF),
    *(_groups(dtype, "fma", RDNA2, Tile(64, 64, 16), stages=1) for dtype in HALF),
    _groups("fp32", "fma", EVERYWHERE, Tile(64, 64, 16), stages=1),
)
