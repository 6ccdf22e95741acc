"""Attention's rows of the route table, and the constants that host and kernels agree on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..runtime.abi import FIRST_PROGRAM, TENSOR_MAP, Arg, args, items, strided
from ..runtime.route import DTYPES, CudaSource, Route, TritonSource
from ..runtime.targets import CDNA, EVERYWHERE, HOPPER, NVIDIA, NVIDIA_BUT_HOPPER, RDNA

FORWARD, COMBINE = "attention.forward", "attention.combine"
MEANS, OF_QUERIES, OF_KEYS, TOTALS = (f"attention_backward.{step}" for step in ("means", "queries", "keys", "totals"))

MAX_HEADDIM = 256
PIECE = 1024  # keys whose sums start afresh, so that another SM can take them
SQUAD = 4  # heads of a group whose terms of dk and dv one tile of the CUDA C++ kernels sums
LOWEST = -3e38  # a softmax's peak until it has seen a key. Unlike -inf, it can be subtracted from itself.

# Each is given as a tuple of problem.py, whose first fields these are.
_SEQUENCES = items(
    "sequences",
    *args("offsets key_starts key_ends", "*i32"),
    *args("offset_words start_words end_words sequences queries capacity heads group", "i32"),
    Arg("width", "i32", 8),
    *args("behind ahead", "i32"),
)
_PAGES = items(
    "pages", Arg("table", "*i32"), Arg("table_stride", "i64"), *args("table_words page_size page_count", "i32")
)
_PARTIALS = args("partial_sums partial_totals", "*fp32", 16)
_SCALES = args("scale gradient_scale", "fp32")
_ORDER = args("items tracks slots section last_section", "i32")
_SCHEDULE = (Arg("counter", "*i32"), *_ORDER)
PAIRS = "own_scored own_paired other_scored other_paired"


def _operands(names: str, type: str) -> tuple[Arg, ...]:
    return tuple(each for name in names.split() for each in strided(name, f"*{type}", "row token head", 16, 8))


def _results(type: str) -> tuple[Arg, ...]:
    return *_operands("out", type), Arg("lse", "*fp32"), *_PARTIALS


def _forward_args(dtype: str) -> tuple[Arg, ...]:
    return *_results(dtype), *_PAGES, *args("pack pieces", "i32"), Arg("scale", "fp32"), *_SEQUENCES


def _backward_args(dtype: str) -> tuple[Arg, ...]:
    return *args("gradient dv", f"*{dtype}", 16), *args("lse means", "*fp32"), *_SCALES, *_SEQUENCES


def _cuda(file: str, function: str, dtype: str, threads: int, shared: int = 0, **defines: Any) -> CudaSource:
    defines.update(BF16=int(dtype == "bf16"), PIECE=PIECE, LOWEST=f"{LOWEST}f", THREADS=threads, SHARED_BYTES=shared)
    return CudaSource(f"attention/{file}.cu", f"attention_{function}", defines, threads, shared)


def _native(
    family: str, slot: str, dtype: str, threads: int, shared: int, defines: dict[str, int], **route: Any
) -> Route:
    """Of Hopper's family, "sm90", or of the one for other NVIDIA GPUs, "sm80"."""
    word, headdim = "hopper" if family == "sm90" else "mma", defines["HEADDIM"]
    kernel, tile = "backward", {"rows": defines["ROWS"], "keys": defines["BLOCK"], "channels": headdim}
    more: dict[str, Any] = {"SQUAD": SQUAD, "OF_KEYS": int(slot == OF_KEYS)}
    if slot == FORWARD:
        kernel, tile, more = "forward", {**tile, "piece": PIECE}, {"SLACK": "8.f"}
    return Route(
        name=f"attention.{slot.partition('.')[2]}.{word}.{dtype}.d{headdim}",
        slots=(slot,),
        admits={"dtype": dtype, "max_headdim": headdim},
        source=_cuda(f"{family}/{kernel}", f"{kernel}_{word}", dtype, threads, shared, **defines, **more),
        targets=HOPPER if family == "sm90" else NVIDIA_BUT_HOPPER,
        twin_on=() if family == "sm90" else HOPPER,
        tile=tile,
        family=family,
        matrix_units=True,
        **route,
    )


def _hopper_forward(dtype: str, headdim: int, warpgroups: int, block: int, stages: int, q_stages: int) -> Route:
    rows = 64 * warpgroups
    shared = 2 * headdim * (rows * (q_stages + 2) + 2 * stages * block) + 1024
    defines = {"HEADDIM": headdim, "ROWS": rows, "BLOCK": block, "STAGES": stages, "Q_STAGES": q_stages}
    return _native(
        *("sm90", FORWARD, dtype, 128 * (warpgroups + 1), shared, {**defines, "WARPGROUPS": warpgroups}),
        args=(
            *args("q k v", TENSOR_MAP),
            *_forward_args(dtype),
            *_SCHEDULE,
            *args("box_keys box_rows are_read_once", "i32"),
        ),
        max_local_bytes=64 if headdim == 256 else 0,  # the sums alone take half of the registers
    )


def _hopper_backward(slot: str, dtype: str, headdim: int, block: int, stages: int, own_stages: int) -> Route:
    shared = 4 * headdim * (128 * own_stages + block * stages) + 8 * block * stages + 9 * 1024
    defines = {"HEADDIM": headdim, "ROWS": 128, "BLOCK": block, "STAGES": stages, "OWN_STAGES": own_stages}
    arguments = (*args(PAIRS, TENSOR_MAP), *_backward_args(dtype), *_SCHEDULE, Arg("share_size", "i64"))
    return _native("sm90", slot, dtype, 384, shared, defines, args=arguments)


def _hopper_routes(dtype: str) -> Iterator[Route]:
    yield _hopper_forward(dtype, 64, warpgroups=3, block=128, stages=4, q_stages=2)
    yield _hopper_forward(dtype, 128, warpgroups=2, block=128, stages=2, q_stages=1)
    yield _hopper_forward(dtype, 256, warpgroups=1, block=64, stages=2, q_stages=1)
    yield _hopper_backward(OF_QUERIES, dtype, 64, block=128, stages=4, own_stages=2)
    yield _hopper_backward(OF_QUERIES, dtype, 128, block=128, stages=2, own_stages=1)
    yield _hopper_backward(OF_KEYS, dtype, 64, block=128, stages=4, own_stages=2)
    yield _hopper_backward(OF_KEYS, dtype, 128, block=64, stages=4, own_stages=1)


def _mma_routes(dtype: str, headdim: int) -> Iterator[Route]:
    """They come before NVIDIA's Triton routes, which serve wider heads, float32 and GPUs without prebuilt code."""
    sizes = {"HEADDIM": headdim, "BLOCK": 64}
    yield _native(
        *("sm80", FORWARD, dtype, 128, 512 * headdim + 2176, {**sizes, "ROWS": 128}),
        args=(*_operands("q k v", dtype), *_forward_args(dtype), *_ORDER),
        max_local_bytes=4 * headdim + 160,  # the closed pieces' sums, and a few spills
    )
    for slot, squares in ((OF_QUERIES, 2), (OF_KEYS, 1)):
        yield _native(
            *("sm80", slot, dtype, 128, 512 * headdim + 1024, {**sizes, "ROWS": 8192 // headdim, "SQUARES": squares}),
            args=(*_operands(PAIRS, dtype), *_backward_args(dtype), *_ORDER, Arg("share_size", "i64")),
            max_local_bytes=64,
        )


def _adding_routes(dtype: str) -> Iterator[Route]:
    """They follow the CUDA C++ kernels of both families."""
    yield Route(
        name=f"attention.combine.cuda.{dtype}",
        slots=(COMBINE,),
        admits={"dtype": dtype, "language": "cuda"},
        source=replace(_cuda("combine", "combine", dtype, 128), dependent=True),
        args=(*_results(dtype), *args("pieces rows", "i32"), *_SEQUENCES),
        targets=NVIDIA,
        tile={"rows": 4, "piece": PIECE},
    )
    yield Route(
        name=f"attention.totals.cuda.{dtype}",
        slots=(TOTALS,),
        admits={"dtype": dtype},
        source=_cuda("totals", "totals", dtype, 256),
        args=(
            Arg("shares", "*fp32", 16),
            Arg("gradient", f"*{dtype}", 16),
            Arg("vectors", "i64"),
            Arg("squads", "i32"),
        ),
        targets=NVIDIA,
        tile={"vectors": 256, "heads": SQUAD},
    )


def _cuda_routes(dtype: str) -> tuple[Route, ...]:
    return *_hopper_routes(dtype), *_mma_routes(dtype, 64), *_mma_routes(dtype, 128), *_adding_routes(dtype)


class _Tile(NamedTuple):
    """A program takes `rows` of its own tokens and `channels` of their results. It meets `keys` tokens of the other
    side in one step, and sums their scores `terms` channels at a time."""

    rows: int
    keys: int
    channels: int
    terms: int
    precision: str
    warps: int = 4


def _portable(vendor: str, targets: tuple[str, ...], dtype: str, tile: _Tile, **caps: int) -> Iterator[Route]:
    constants = {name.upper(): value for name, value in tile._asdict().items() if name != "warps"}
    counts = args("tracks slots", "i32")
    forward = (*_operands("q k v", dtype), *_forward_args(dtype), *counts)
    backward = (*_operands(PAIRS, dtype), *_backward_args(dtype), *counts)
    for step, slots, arguments in (("forward", (FORWARD,), forward), ("backward", (OF_QUERIES, OF_KEYS), backward)):
        if vendor == "nvidia":  # Hopper has kernels of its own, but not for float32, or a wide head's gradients
            targets = NVIDIA_BUT_HOPPER if step == "forward" and dtype != "fp32" else NVIDIA
        yield Route(
            name=f"attention.{step}.{vendor}.{dtype}",
            slots=slots,
            admits={"dtype": dtype},
            source=TritonSource(f"attention.{step}_kernel", f"attention_{step}", constants, tile.warps),
            args=(*arguments, FIRST_PROGRAM),
            targets=targets,
            twin_on=() if set(HOPPER) <= set(targets) else HOPPER,
            tile={"rows": tile.rows, "keys": tile.keys, "channels": tile.channels, "piece": PIECE},
            matrix_units=vendor != "rdna",
            **caps,  # type: ignore[arg-type]
        )


def _portable_routes(dtype: str) -> Iterator[Route]:
    is_half = dtype != "fp32"
    nvidia = _Tile(64, 64, 128, 64, "native") if is_half else _Tile(64, 32, 64, 32, "tf32x3")
    yield from _portable("nvidia", NVIDIA, dtype, nvidia, max_local_bytes=1024)
    cdna = _Tile(64, 32, 128, 32, "native") if is_half else _Tile(32, 16, 128, 16, "fma")
    yield from _portable("cdna", CDNA, dtype, cdna, max_registers=512)
    yield from _portable("rdna", RDNA, dtype, _Tile(32, 16, 128, 16, "fma", warps=8))


ROUTES = (
    *(route for dtype in ("bf16", "fp16") for route in _cuda_routes(dtype)),
    *(route for dtype in DTYPES for route in _portable_routes(dtype)),
    Route(
        name="attention.combine",
        slots=(COMBINE,),
        admits={"language": "triton"},
        source=TritonSource("attention.combine_kernel", "attention_combine", {"CHANNELS": 128}, warps=1),
        args=(
            *_results("i16"),
            Arg("pieces", "i32"),
            Arg("channels", "i32", 8),
            Arg("code", "i32"),
            *_SEQUENCES,
            FIRST_PROGRAM,
        ),
        targets=EVERYWHERE,
        tile={"piece": PIECE},
        max_registers=64,
    ),
    Route(
        name="attention.means",
        slots=(MEANS,),
        admits={},
        source=TritonSource("attention.means_kernel", "attention_means", {"ROWS": 32, "TERMS": 64}),
        args=(
            *_operands("d_out out", "i16"),
            Arg("means", "*fp32"),
            *args("queries heads", "i32"),
            Arg("width", "i32", 8),
            Arg("code", "i32"),
            FIRST_PROGRAM,
        ),
        targets=EVERYWHERE,
        tile={"rows": 32},
        max_registers=128,
    ),
)
