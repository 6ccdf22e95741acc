"""The routes that list sequence ranges, and the constants and arguments of every kernel of Mamba-2's recurrence."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..runtime.abi import Arg, args, attributes, flag_layout, strided
from ..runtime.route import CudaSource, Route, TritonSource
from ..runtime.targets import EVERYWHERE

BLOCK = 64  # tokens a sweep takes in one step
CHUNK = 256  # tokens between the states that the backward pass keeps
BLOCK_P = 64  # channels of a head that the chunked backward kernels take in one step
MAX_DSTATE = 256
MMA_DSTATES = 128, 256  # that the mma.sync sweep and step are compiled for
MAX_SEGMENTS = 8  # that the CUDA C++ sweeps cut a sequence into, to keep idle SMs busy

# A token's decay is at least 2**this, which is 0 in float32. Sums of logarithms then keep their precision.
MIN_LOG2_DECAY = -150.0
# A steeper A counts as this. Then A·log2(e) is finite, and a step of 0, as in padding, decays nothing.
MIN_RATE = -(2.0**127)

# Small tensors are read in whichever dtype they have. `flags` holds the dtype code of each, at these positions.
DT_DTYPE, A_DTYPE, D_DTYPE, BIAS_DTYPE, INITIAL_DTYPE, VARLEN_DTYPE, *_SWITCHES = flag_layout(6, 8)
SOFTPLUS, D_PER_CHANNEL, REVERSE, GATED, IN_PLACE, LEAVES_SMS, LOOKS_AHEAD, WRAPS = _SWITCHES

SPANS_FROM_OFFSETS, SPANS_FROM_LABELS = "scan.spans_from_offsets", "scan.spans_from_labels"

# What makes a token's step size and decay.
STEP_ARGS = attributes(
    "problem", *args("dt A bias", "*i16"), *args("dt_row dt_token dt_head", "i64"), *args("dt_min dt_max", "fp32")
)
(SKIP_ARG,) = attributes("problem", Arg("D", "*i16"))


def operands(names: str, dtype: str, vector: int = 8) -> tuple[Arg, ...]:
    """Each is given as an `Operand`, whose rows are read in aligned vectors."""
    return tuple(each for name in names.split() for each in strided(name, f"*{dtype}", "row token head", 16, vector))


SMEM_TILE = 64 * 64 * 2  # bytes of shared memory
_CUDA_CONSTANTS = (
    "BLOCK_P CHUNK MAX_SEGMENTS MIN_LOG2_DECAY MIN_RATE SOFTPLUS D_PER_CHANNEL GATED IN_PLACE LEAVES_SMS "
    "LOOKS_AHEAD WRAPS DT_DTYPE A_DTYPE D_DTYPE BIAS_DTYPE INITIAL_DTYPE VARLEN_DTYPE"
)


def cuda_source(folder: str, kernel: str, dtype: str, threads: int, shared: int, defines: dict[str, Any]) -> CudaSource:
    constants = {name: globals()[name] for name in _CUDA_CONSTANTS.split()}
    constants.update(defines, BF16=int(dtype == "bf16"), THREADS=threads, SHARED_BYTES=shared)
    return CudaSource(f"{folder}/sm90/{kernel}.cu", f"ssd_{kernel}_hopper", constants, threads, shared)


def mma_source(folder: str, kernel: str, dtype: str, threads: int, shared: int, defines: dict[str, Any]) -> CudaSource:
    """Of the family that needs only mma.sync and cp.async."""
    source = cuda_source(folder, kernel, dtype, threads, shared, defines)
    return replace(source, file=f"{folder}/sm80/{kernel}.cu", function=f"ssd_{kernel}_mma")


def _spans(slot: str, counts: str) -> Route:
    source = TritonSource("common.spans_kernels", f"ssd_{slot.partition('.')[2]}", {"TILE": 2048}, warps=8)
    return Route(slot, (slot,), {}, source, (*args("marks spans", "*i32"), *args(f"{counts} words", "i32")), EVERYWHERE)


ROUTES = (_spans(SPANS_FROM_OFFSETS, "sequences length initials finals"), _spans(SPANS_FROM_LABELS, "batch length"))
