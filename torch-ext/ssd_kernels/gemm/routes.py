"""The GEMM routes, in order of preference. They all take the same arguments."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime.abi import Arg, args
from ..runtime.route import CudaSource, Route, TritonSource
from ..runtime.targets import AMD, CDNA, HOPPER, NVIDIA, RDNA2, RDNA_WMMA

SLOT = "gemm.product"
OPS = ("nn", "tn", "nt")
HALF = ("bf16", "fp16")

# Kernels read and write matrices in vectors of this many bytes.
VECTOR_BYTES = 16

# A route that admits every op is given its operands as this one has them: with k as the outer axis.
COMMON_OP = "tn"


class Tile(NamedTuple):
    m: int
    n: int
    k: int


def _vector(dtype: str) -> int:
    return VECTOR_BYTES // (4 if dtype == "fp32" else 2)


def _arguments(dtype: str) -> tuple[Arg, ...]:
    return (
        *args("a b", f"*{dtype}", VECTOR_BYTES),
        Arg("bias", f"*{dtype}"),
        Arg("out", f"*{dtype}", VECTOR_BYTES),
        *args("a_stride b_stride out_stride", "i64", _vector(dtype)),
        *args("m n", "i64"),
        *args("k has_bias", "i32"),
        *args("alpha beta", "fp32"),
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
            args=_arguments(dtype),
            targets=targets,
            twin_on=() if set(HOPPER) <= set(targets) else HOPPER,
            tile=tile._asdict(),
            matrix_units=mode != "fma",
        )
        for dtype in dtypes
        for op in OPS
    ]


def _cuda_exact(op: str, tile: Tile) -> Route:
    defines = {"A_ALONG_K": int(op != "tn"), "B_ALONG_K": int(op == "nt")}
    return Route(
        name=f"gemm_cuda_fp32_{op}",
        slots=(SLOT,),
        admits={"dtype": "fp32", "op": op, "precision": "exact"},
        source=CudaSource("gemm_exact.cu", "gemm_exact", defines, threads=128),
        args=_arguments("fp32"),
        targets=NVIDIA,
        tile=tile._asdict(),
    )


def _portable_exact(tile: Tile) -> Route:
    """Also sm_80's, whose Triton routes serve every NVIDIA GPU that has no prebuilt code."""
    return Route(
        name="gemm_portable_fp32",
        slots=(SLOT,),
        admits={"dtype": "fp32", "precision": "exact"},
        source=TritonSource("gemm.exact_kernel", "gemm_exact", _extents("fp32", tile), warps=4),
        args=_arguments("fp32"),
        targets=("sm_80", *AMD),
        twin_on=HOPPER,
        tile=tile._asdict(),
    )


ROUTES: tuple[Route, ...] = (
    *_dot("nvidia", HALF, "native", NVIDIA, Tile(128, 128, 64), warps=8, stages=3),
    *_dot("nvidia", ("fp32",), "tf32", NVIDIA, Tile(128, 128, 32), warps=8, stages=3),
    *(_cuda_exact(op, Tile(128, 128, 8)) for op in OPS),
    *_dot("amd", HALF, "native", CDNA + RDNA_WMMA, Tile(128, 128, 32), warps=8, stages=2),
    # Of AMD's GPUs, only CDNA 3 has TF32 instructions.
    *_dot("amd", ("fp32",), "tf32", ("gfx942",), Tile(128, 128, 32), warps=8, stages=2),
    *_dot("rdna2", HALF, "fma", RDNA2, Tile(64, 64, 16), warps=8, stages=1),
    _portable_exact(Tile(64, 64, 4)),
)
