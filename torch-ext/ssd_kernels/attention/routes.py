"""Attention's rows of the route table, and the constants that host and kernels agree on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..runtime.abi import FIRST_PROGRAM, Arg, args, items, strided
from ..runtime.route import DTYPES, Route, TritonSource
from ..runtime.targets import CDNA, EVERYWHERE, HOPPER, NVIDIA, RDNA

FORWARD, COMBINE = "attention.forward", "attention.combine"
MEANS, OF_QUERIES, OF_KEYS = (f"attention_backward.{step}" for step in ("means", "queries", "keys"))

MAX_HEADDIM = 256
PIECE = 1024  # keys whose sums start afresh, so that another SM can take them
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
_PAIRS = "own_scored own_paired other_scored other_paired"


def _operands(names: str, type: str) -> tuple[Arg, ...]:
    return tuple(each for name in names.split() for each in strided(name, f"*{type}", "row token head", 16, 8))


def _results(type: str) -> tuple[Arg, ...]:
    return *_operands("out", type), Arg("lse", "*fp32"), *_PARTIALS


def _forward_args(dtype: str) -> tuple[Arg, ...]:
    return *_results(dtype), *_PAGES, *args("pack pieces", "i32"), Arg("scale", "fp32"), *_SEQUENCES


def _backward_args(dtype: str) -> tuple[Arg, ...]:
    return *args("gradient dv", f"*{dtype}", 16), *args("lse means", "*fp32"), *_SCALES, *_SEQUENCES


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
    backward = (*_operands(_PAIRS, dtype), *_backward_args(dtype), *counts)
    for step, slots, arguments in (("forward", (FORWARD,), forward), ("backward", (OF_QUERIES, OF_KEYS), backward)):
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
    *(route for dtype in DTYPES for route in _portable_routes(dtype)),
    Route(
        name="attention.combine",
        slots=(COMBINE,),
        admits={"family": "portable"},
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
