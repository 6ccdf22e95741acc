"""The streaming cache's rows of the route table, and the constants that host and kernels agree on."""

from __future__ import annotations

from dataclasses import replace

from ..common.routes import BLOCK, MMA_DSTATES, SKIP_ARG, SMEM_TILE, STEP_ARGS, cuda_source, mma_source, operands
from ..runtime.abi import FIRST_PROGRAM, Arg, args, attributes
from ..runtime.route import CudaSource, Route, TritonSource
from ..runtime.targets import EVERYWHERE, HOPPER, NVIDIA_BUT_HOPPER

STEP, PLAN, GATHER, SCATTER = (f"stream.{step}" for step in ("step", "plan", "gather", "scatter"))

STEP_TOKENS = 16  # the longest piece that STEP serves
MAX_SEQUENCES = 2**16 - 3  # in one call: they lie along the last axis of the step's grid
PIECE_WORDS = 8  # a row of the table that plan_kernel.py describes
SKIPPED, REFUSED = -1, -2  # in that table, in place of a slot. The first gives zeros, and the second NaN.

# A record of pool.py, in int32 words: the mark, whether the rounded state is current, its rows' scales, and that state.
IS_ROUNDED_AT, BARE_RECORD_WORDS, SCALES_AT, ROUNDED_AT = 4, 8, 32, 96


def _of(keyword: str, names: str, type: str, multiple_of: int = 1) -> tuple[Arg, ...]:
    """Attributes of the pool, the problem or the workspace, whose prefix in the kernel's name is left out."""
    unprefixed = attributes(keyword, *args(names.replace("kept_", "").replace("work_", ""), type, multiple_of))
    return tuple(replace(argument, name=name) for argument, name in zip(unprefixed, names.split()))


def _slot_strides(names: str, multiple_of: int = 1, in_words: bool = False) -> tuple[Arg, ...]:
    """Of the pool's tensors."""
    source = "pool.{0}.stride(0)" + " * pool.{0}.element_size() // 4" * in_words
    return tuple(
        Arg(f"{name}_slot", "i64", multiple_of, source.format(name.replace("kept_", ""))) for name in names.split()
    )


_RECORD_WORDS = Arg("record_words", "i32", source="pool.marks.shape[2]")
_RESIDENT = {
    "bf16": {64: 6, 128: 5, 256: 3},
    "fp16": {64: 4, 128: 4, 256: 2},
}  # thread blocks an SM, as registers allow


def _step(dtype: str, dstate: int) -> Route:
    resident = _RESIDENT[dtype][dstate]
    defines = {"MODE": "FORWARD_SWEEP", "DSTATE": dstate, "BLOCKS_PER_SM": resident}
    defines.update(STEP_TOKENS=STEP_TOKENS, PIECE_WORDS=PIECE_WORDS, SKIPPED=SKIPPED)
    defines.update(IS_ROUNDED_AT=IS_ROUNDED_AT, SCALES_AT=SCALES_AT, ROUNDED_AT=ROUNDED_AT)
    shared = (1 + dstate // 64) * (SMEM_TILE + SMEM_TILE // 4) + 1040 + 32  # tiles and strips, the decays, the mark
    return Route(
        name=f"stream.step.hopper.{dtype}.n{dstate}",
        slots=(STEP,),
        admits={"dtype": dtype, "max_dstate": dstate},
        source=cuda_source("stream", "step", dtype, 128, shared, defines),
        args=(
            *operands("x B C z", dtype),
            Arg("out", f"*{dtype}", 16),
            *STEP_ARGS,
            SKIP_ARG,
            *_of("pool", "states", "*fp32"),
            *_of("pool", "kept_x kept_B", f"*{dtype}", 16),
            *_of("pool", "kept_dt", "*fp32"),
            *_of("pool", "marks", "*i32"),
            *_slot_strides("states kept_x kept_B kept_dt marks"),
            _RECORD_WORDS,
            *args("slots pieces seq_lens", "*i32"),
            *args("slot_words seq_len_words slot_count padding", "i32"),
            *_of("pool", "rows window", "i32"),
            *_of("problem", "length", "i32"),
            Arg("sharers", "i32"),
            *_of("problem", "headdim", "i32"),
            Arg("depth", "i32", source="problem.dstate"),
            *_of("problem", "flags", "i32"),
        ),
        targets=HOPPER,
        family="sm90",
        tile={"tokens": BLOCK, "channels": 64, "states": dstate},
        matrix_units=True,
        scales_state=dtype == "fp16",
    )


def _mma_step(dtype: str, dstate: int) -> Route:
    """It has the arguments and the pool of Hopper's."""
    hopper = _step(dtype, dstate)
    assert isinstance(hopper.source, CudaSource)
    defines = {name: value for name, value in hopper.source.defines.items() if name != "MODE"}
    defines.update(BLOCKS_PER_SM=min(_RESIDENT[dtype][dstate], 4))  # an A100's shared memory holds no more
    return replace(
        hopper,
        name=f"stream.step.mma.{dtype}.n{dstate}",
        source=mma_source("stream", "step", dtype, 128, hopper.source.shared + 512, defines),  # its decays are larger
        targets=NVIDIA_BUT_HOPPER,
        twin_on=HOPPER,
        family="sm80",
        max_local_bytes=64,
        agrees_with=f"scan.sweep.mma.{dtype}.n{dstate}",
    )


def _portable(slot: str, constants: dict[str, int], *arguments: Arg) -> Route:
    step = slot.partition(".")[2]
    module = "plan_kernel" if slot == PLAN else "copy_kernels"
    source = TritonSource(f"stream.{module}", f"ssd_stream_{step}", constants)
    spilled = 16 * (slot == SCATTER)  # on sm_80, where ptxas would rather spill than take a 33rd register
    return Route(slot, (slot,), {}, source, arguments, EVERYWHERE, max_registers=64, max_local_bytes=spilled)


# The copies move 32-bit words, whatever the dtype, so their strides and widths are in words.
_COPY_TILE = {"ROWS": 16, "WORDS": 32}
_COPY_ARGS = (
    *_of("pool", "kept_x kept_B", "*i32", 16),
    *_of("work", "work_x work_B", "*i32", 16),
    *_of("pool", "kept_dt", "*fp32"),
    *_of("work", "work_dt", "*fp32"),
    *_slot_strides("kept_x kept_B", 4, in_words=True),
    *_slot_strides("kept_dt"),
    Arg("pieces", "*i32"),
    *_of("pool", "rows window", "i32"),
    *_of("problem", "heads groups", "i32"),
    *args("width depth", "i32", 4),
    FIRST_PROGRAM,
)

ROUTES = (
    *(_step(dtype, dstate) for dtype in ("bf16", "fp16") for dstate in (64, 128, 256)),
    *(_mma_step(dtype, dstate) for dtype in ("bf16", "fp16") for dstate in MMA_DSTATES),
    _portable(
        PLAN,
        {"TILE": 256},
        *args("slots offsets seq_lens pieces spans", "*i32"),
        *_of("pool", "marks", "*i32"),
        *_slot_strides("marks"),
        *_of("pool", "rows window", "i32"),
        *args("slot_words offset_words seq_len_words sequences length slot_count padding shortest longest", "i32"),
    ),
    _portable(
        GATHER,
        _COPY_TILE,
        *operands("x B C z", "i32", vector=4),
        *_of("problem", "dt", "*i16"),
        *_of("problem", "dt_row dt_token dt_head", "i64"),
        *args("dt_code length", "i32"),
        *_of("work", "work_C work_z", "*i32", 16),
        *_COPY_ARGS,
    ),
    _portable(
        SCATTER,
        _COPY_TILE,
        *args("out work_out", "*i32", 16),
        *_of("pool", "marks", "*i32"),
        *_slot_strides("marks"),
        _RECORD_WORDS,
        *args("parts shortest", "i32"),
        *_COPY_ARGS,
    ),
)
