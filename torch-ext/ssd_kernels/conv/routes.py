"""The convolution's rows of the route table, and the constants that host and kernels agree on.

Each of the three main kernels comes in three forms, which give the same bits:

    vector    half precision, widths to 4, channels side by side in aligned vectors
    strided   widths to 4, any strides
    wide      any width, strides and dtypes

Forward, NVIDIA's GPUs take the vector form in CUDA C++, as `cuda`.
Backward, the vector form loads STAGES - 1 turns ahead. They wait in shared memory on NVIDIA's GPUs. On AMD's they wait
in registers, so those have a route of their own, `amd`, with fewer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..runtime.abi import FIRST_PROGRAM, Arg, args, attributes, flag_layout, items, strided
from ..runtime.route import DTYPES, CudaSource, Route, TritonSource
from ..runtime.targets import AMD, EVERYWHERE, HOPPER, NVIDIA

MAX_WIDTH = 8
VECTOR = 4  # channels in one access of a vector route
STEPS = 8  # the most tokens that a thread takes in one turn of its loop
MAX_SEGMENT = 256  # the most tokens that a thread walks
OFFSETS = 256  # how far back in cu_seqlens a program looks for a larger offset

# `flags` holds the dtype of each tensor, at these positions, and then how many int32 make an integer of each list.
X_DTYPE, WEIGHT_DTYPE, BIAS_DTYPE, STATE_DTYPE, SLOT_WORDS, CURSOR_WORDS, OFFSET_WORDS, SILU = flag_layout(7, 1)

FORWARD, AGES = "conv.forward", "conv.ages"
BACKWARD, STATES, FINISH = (f"conv_backward.{step}" for step in ("tokens", "states", "finish"))
UPDATE = "conv_update.pieces"
GATHER, SCATTER = "varlen_states.gather", "varlen_states_backward.scatter"


def _views(names: str, dtype: str = "i16", vector: int = 1) -> tuple[Arg, ...]:
    """Tensors of shape (rows, tokens, channels), with their strides. "i16" takes any dtype."""
    views: tuple[Arg, ...] = ()
    for name in names.split():
        strides = *args(f"{name}_row {name}_token", "i64", vector), Arg(f"{name}_channel", "i64")
        views += items(name, _dense(name, dtype, vector), *strides)
    return views


def _dense(name: str, dtype: str, vector: int) -> Arg:
    return Arg(name, f"*{dtype}", 2 * vector if vector > 1 else 1)


def _filter(vector: int = 1) -> tuple[Arg, ...]:
    sizes = Arg("dim", "i32", vector), *args("length width flags", "i32")
    return attributes("filter", *args("weight bias", "*i16"), *sizes)


def _arguments(slot: str, dtype: str, vector: int) -> tuple[Arg, ...]:
    out = _dense("out", dtype, vector)
    walk = (*_views("initial"), Arg("ages", "*i32"), *_filter(vector), *args("dilation segment segments", "i32"))
    if slot == FORWARD:
        return (*_views("x", dtype, vector), out, _dense("final", dtype, vector), *walk)
    if slot == BACKWARD:
        views, cuts = _views("x d_out d_second d_third dx", dtype, vector), args("second third", "i32", vector)
        return (*views, *cuts, Arg("shares", "*fp32", min(4 * vector, 16)), *walk)
    lists, sizes = args("slots cursors offsets", "*i32"), args("pieces pool state_len head", "i32")
    return (*_views("x state", dtype, vector), out, *lists, *_filter(vector), *sizes)


_MAX_REGISTERS = {
    FORWARD: {"vector": 96, "strided": 128, "wide": 128},
    BACKWARD: {"vector": 168, "amd": 168, "strided": 256, "wide": 168},
    UPDATE: {"vector": 72, "strided": 72, "wide": 96},
}


def _form(slot: str, name: str, dtype: str | None, width: int, vector: int, steps: int, warps: int = 2) -> Route:
    kernel = {FORWARD: "forward", BACKWARD: "backward", UPDATE: "update"}[slot]
    admits: dict[str, Any] = {"dtype": dtype} if dtype else {}
    channels = 32 * warps * max(vector, 2)
    constants = {"WIDTH": width, "CHANNELS": channels, "STEPS": steps, "ADJACENT": vector > 1}
    if slot == BACKWARD:
        constants["STAGES"] = {"vector": 4, "amd": 2}.get(name, 1)
    return Route(
        name=".".join(filter(None, ("conv", kernel, name, dtype))),
        slots=(slot,),
        admits={**admits, "max_width": width, **({"aligned": True} if vector > 1 else {})},
        source=TritonSource(f"conv.{kernel}_kernel", f"ssd_conv_{kernel}", constants, warps),
        args=(*_arguments(slot, dtype or "i16", vector), FIRST_PROGRAM),
        targets=EVERYWHERE,
        tile={"tokens": steps, "channels": channels},
        max_registers=_MAX_REGISTERS[slot][name],
    )


def _cuda_forward(dtype: str) -> Route:
    threads = 64
    defines = {"BF16": int(dtype == "bf16"), "THREADS": threads, "BLOCKS": 10, "VECTOR": VECTOR, "STEPS": STEPS}
    defines.update(WEIGHT_DTYPE=WEIGHT_DTYPE, BIAS_DTYPE=BIAS_DTYPE, STATE_DTYPE=STATE_DTYPE, SILU=SILU)
    return replace(
        _form(FORWARD, "vector", dtype, 4, VECTOR, STEPS, warps=threads // 32),
        name=f"conv.forward.cuda.{dtype}",
        source=CudaSource("conv/sm80/forward.cu", "ssd_conv_forward_cuda", defines, threads),
        args=_arguments(FORWARD, dtype, VECTOR),
        targets=NVIDIA,
        max_local_bytes=8,  # on sm_120, the one target that spills to stay within the registers
    )


def _forms(slot: str) -> Iterator[Route]:
    for dtype in ("bf16", "fp16"):
        if slot == FORWARD:
            yield _cuda_forward(dtype)
        vector = _form(slot, "vector", dtype, 4, VECTOR, steps=STEPS if slot == UPDATE else 4)
        if slot == BACKWARD:
            yield replace(vector, targets=NVIDIA)
            yield replace(_form(slot, "amd", dtype, 4, VECTOR, steps=4), targets=AMD, twin_on=HOPPER)
        else:
            yield vector
    for dtype in DTYPES:
        # With two warps, the forward kernel spills on sm_120.
        yield _form(slot, "strided", dtype, 4, 1, steps=STEPS, warps=1 if slot == FORWARD else 2)
    yield _form(slot, "wide", None, MAX_WIDTH, 1, steps=4 if slot == UPDATE else 2)


def _small(slot: str, tile: dict[str, int], *arguments: Arg) -> Route:
    step = slot.partition(".")[2]
    constants = {name.upper(): extent for name, extent in tile.items()}
    source = TritonSource(f"conv.{step}_kernel", f"ssd_conv_{step}", constants, warps=2)
    return Route(
        f"conv.{step}", (slot,), {}, source, (*arguments, FIRST_PROGRAM), EVERYWHERE, tile=tile, max_registers=72
    )


def _varlen_states(dtype: str) -> Route:
    views = *strided("tokens", f"*{dtype}", "token channel"), *strided("states", f"*{dtype}", "row token channel")
    return Route(
        name=f"conv.varlen_states.{dtype}",
        slots=(GATHER, SCATTER),
        admits={"dtype": dtype},
        source=TritonSource("conv.varlen_states_kernel", "ssd_conv_varlen_states", {"CHANNELS": 1024}),
        args=(*views, Arg("offsets", "*i32"), *args("words length dim state_len is_backward", "i32"), FIRST_PROGRAM),
        targets=EVERYWHERE,
        tile={"channels": 1024, "offsets": OFFSETS},
        max_registers=72,
    )


ROUTES = (
    *_forms(FORWARD),
    _small(AGES, {"tokens": 128}, *args("labels ages", "*i32"), *args("tokens length halo words", "i32")),
    *_forms(BACKWARD),
    _small(
        STATES,
        {"channels": 128},
        *_views("x d_out dx initial d_final"),
        Arg("d_initial", "*i16"),
        Arg("ages", "*i32"),
        *_filter(),
        Arg("dilation", "i32"),
    ),
    _small(
        FINISH,
        {"parts": 32, "channels": 32},
        Arg("shares", "*fp32"),
        *args("d_weight d_bias", "*i16"),
        Arg("parts", "i32"),
        *attributes("filter", *args("dim width flags", "i32")),
    ),
    *_forms(UPDATE),
    *map(_varlen_states, DTYPES),
)
