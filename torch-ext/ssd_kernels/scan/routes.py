"""The scan's rows of the route table, and its own constants. common/routes.py has those that it shares."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..common import routes as common
from ..common.routes import BLOCK, BLOCK_P, CHUNK, MAX_DSTATE, SKIP_ARG, SMEM_TILE, STEP_ARGS, cuda_source, operands
from ..runtime.abi import FIRST_PROGRAM, TENSOR_MAP, Arg, args, attributes, items
from ..runtime.route import DTYPES, Route, TritonSource
from ..runtime.targets import AMD, CDNA, EVERYWHERE, HOPPER, NVIDIA_BUT_HOPPER, RDNA

TILES = CHUNK // BLOCK
FP16_MAX = 65504.0
CHAINS = 2  # that a thread block of Hopper's sweeps advances at once
TEAM = 2  # thread blocks that keep to the same tokens when a sweep wraps
SPLIT_FROM = 8  # the P blocks of a group from which pairs.cu sums them in two pieces
MAX_STATE_TILES = MAX_DSTATE // 64

FORWARD, STATES, REVERSED = "scan.forward", "scan_backward.states", "scan_backward.reverse"
_SWEEP_MODES = {FORWARD: "FORWARD_SWEEP", STATES: "STATES_SWEEP", REVERSED: "REVERSE_SWEEP"}  # an enum of csrc/
LOOKAHEAD = {
    FORWARD: "scan.lookahead",
    REVERSED: "scan_backward.reverse_lookahead",
}  # Hopper's, for a sweep with few chains
# The portable sweeps also launch DECAY, in the forward pass too.
GATE, RESCALE, DECAY, PAIRS, PROJECTIONS, FINISH, TOTALS = (
    f"scan_backward.{step}" for step in ("gate", "rescale", "decay", "pairs", "projections", "finish", "totals")
)


_SHAPE_ARGS = attributes("problem", Arg("spans", "*i32"), *args("batch length heads groups headdim dstate", "i32"))


def _work(names: str, type: str, multiple_of: int = 1) -> tuple[Arg, ...]:
    """Tensors that the chunked backward kernels hand to each other. See backward.py."""
    return attributes("work", *args(names, type, multiple_of))


_SCALE_ARGS = _work("states_scale initial_scale d_states_scale d_final_scale", "*fp32")  # only fp16 has them


def _boundary_args(dtype: str) -> tuple[Arg, ...]:
    return _work("states initial d_states d_final", f"*{dtype}", 16)


def _sweep_args(dtype: str) -> tuple[Arg, ...]:
    """A sweep's last arguments, in Triton and in CUDA C++."""
    return (
        SKIP_ARG,
        Arg("final", "*fp32"),
        *attributes("sweep", Arg("checkpoints", f"*{dtype}", 16), Arg("row_scales", "*fp32")),
        *_SHAPE_ARGS,
        *args("first_final programs flags", "i32"),
        Arg("slot_gap", "i64", 4, "sweep.gap"),
    )


def _pairs_args(dtype: str) -> tuple[Arg, ...]:
    scores = (*_work("d_scores", f"*{dtype}", 16), *_work("self_scores sums overlaps", "*fp32"))
    return (*_boundary_args(dtype), *_work("decays", "*fp32"), *scores, *_SHAPE_ARGS)


def _projections_args(dtype: str) -> tuple[Arg, ...]:
    return (*_work("decays crossings", "*fp32"), *_work("dB dC", f"*{dtype}", 16), *_SHAPE_ARGS)


def _hopper(
    slot: str, dtype: str, dstate: int, kernel: str, threads: int, shared: int, defines: dict[str, Any], **route: Any
) -> Route:
    source = cuda_source("scan", kernel, dtype, threads, shared, defines)
    return Route(
        name=f"scan.{slot.partition('.')[2]}.hopper.{dtype}.n{dstate}",
        slots=(slot,),
        admits={"dtype": dtype, "max_dstate": dstate},
        source=replace(source, dependent=slot in (FORWARD, REVERSED, STATES, PROJECTIONS)),
        targets=HOPPER,
        family="sm90",
        matrix_units=True,
        scales_state=dtype == "fp16",
        **route,
    )


_HANDOFF_ARGS = (*operands("out", "i16"), Arg("ready", "*u8"), *items("cuts", *args("cuts0 cuts1 cuts2 cuts3", "i64")))


def _hopper_lookahead(sweep: str, dtype: str) -> Route:
    stages = 12
    return _hopper(
        *(LOOKAHEAD[sweep], dtype, MAX_DSTATE, "lookahead"),
        threads=128 + 32 * stages,
        shared=2 * stages * SMEM_TILE + 1024,
        defines={"MODE": _SWEEP_MODES[sweep], "DSTATE": 64, "STAGES": stages, "MAX_STATE_TILES": MAX_STATE_TILES},
        args=(
            *args("values keys", TENSOR_MAP),
            *STEP_ARGS,
            *_HANDOFF_ARGS,
            Arg("initial", "*i16"),
            Arg("slot_gap", "i64", 4, "sweep.gap"),
            *_SHAPE_ARGS[1:],
            *args("chains_per_group segments flags", "i32"),
        ),
        tile={"tokens": BLOCK, "channels": 64, "states": 64},
    )


def _hopper_sweep(slot: str, dtype: str, dstate: int) -> Route:
    has_output = slot != STATES
    stages = 2 if dstate == 256 else 3
    tiles = stages * 2 * (CHAINS + dstate // 64) + CHAINS * has_output + 1
    producer, state, mix = (104, 200, 0) if not has_output else (32, 208, 64) if dstate == 256 else (72, 176, 88)
    defines = {"MODE": _SWEEP_MODES[slot], "DSTATE": dstate, "STAGES": stages, "TEAM": TEAM}
    defines.update(MAX_STATE_TILES=MAX_STATE_TILES)
    defines.update(PRODUCER_REGISTERS=producer, STATE_REGISTERS=state, MIX_REGISTERS=mix or 24)
    return _hopper(
        *(slot, dtype, dstate, "sweep"),
        threads=128 * (1 + CHAINS + has_output),
        shared=tiles * SMEM_TILE + (stages * CHAINS + 1) * 1024,
        defines=defines,
        args=(
            *args("values keys queries gate out_map", TENSOR_MAP),
            *STEP_ARGS,
            *_HANDOFF_ARGS,
            *args("initial varlen", "*i16"),
            *_sweep_args(dtype),
            Arg("chains_per_group", "i32"),
        ),
        tile={"tokens": BLOCK, "channels": 64, "states": dstate},
        max_local_bytes=256 if dstate == 256 else 48,  # at 256 the state alone takes half of the registers
    )


def _hopper_routes() -> Iterator[Route]:
    for dtype in ("bf16", "fp16"):
        for slot in (FORWARD, STATES, REVERSED):
            yield from (_hopper_sweep(slot, dtype, dstate) for dstate in (64, 128, 256))
        yield from (_hopper_lookahead(sweep, dtype) for sweep in LOOKAHEAD)
        yield _hopper(
            *(PAIRS, dtype, MAX_DSTATE, "pairs"),
            threads=384,
            shared=6 * 4 * SMEM_TILE + 11 * 1024,
            defines={"STAGES": 4, "SPLIT_FROM": SPLIT_FROM},
            args=(*args("x dy B C", TENSOR_MAP), *_pairs_args(dtype), Arg("ready", "*u8")),
            tile={"tokens": CHUNK, "channels": BLOCK_P},
        )
        for dstate, states in ((64, 64), (MAX_DSTATE, 128)):
            maps = args("x dy B C states initial d_states d_final d_scores", TENSOR_MAP)
            yield _hopper(
                *(PROJECTIONS, dtype, dstate, "projections"),
                threads=384,
                shared=6 * 4 * SMEM_TILE + 18 * 1024,
                defines={"STAGES": 6, "STATES": states},
                args=(*maps, Arg("edges", "i32"), *_SCALE_ARGS, *_projections_args(dtype), Arg("ready", "*u8")),
                tile={"tokens": CHUNK, "channels": BLOCK_P, "states": states},
            )


def _hopper_fp32(step: str, suffix: str, threads: int, shared: int, defines: dict[str, Any], **route: Any) -> Route:
    source = cuda_source("scan", step, "bf16", threads, shared, defines)  # the dtype of its operands' pieces
    return Route(
        name=f"scan.{step}.hopper.fp32{suffix}",
        admits={"dtype": "fp32", **route.pop("admits", {})},
        source=replace(source, file=f"scan/sm90/fp32/{step}.cu", function=f"ssd_{step}_fp32_hopper"),
        targets=HOPPER,
        matrix_units=True,
        **route,
    )


def _hopper_fp32_routes() -> Iterator[Route]:
    slots, float_tile = 12, 2 * SMEM_TILE
    for dstate in (64, 128, 256):
        yield _hopper_fp32(
            *("sweep", f".n{dstate}"),
            threads=512,
            shared=(slots + 1) * float_tile + 16 * 1024,
            defines={"DSTATE": dstate, "SLOTS": slots, "LOG2_SAVING": "-0.5f", "REVERSE": common.REVERSE},
            slots=(FORWARD, STATES, REVERSED),
            admits={"max_dstate": dstate},
            args=(
                *args("values keys queries gate", TENSOR_MAP),
                *args("out decays initial", "*fp32"),
                *(each for each in _sweep_args("fp32") if each.name != "row_scales"),
            ),
            family="sm90_fp32",
            max_local_bytes=128 if dstate == 256 else 0,  # the state alone takes half of the registers
            tile={"tokens": BLOCK, "channels": BLOCK_P, "states": dstate},
        )
    # These two have the grids of their Triton kernels, and so the same launcher.
    inputs, shared, tile = operands("x dy B C", "fp32"), 4 * float_tile + 4096, {"tokens": CHUNK, "channels": BLOCK_P}
    pairs = (*inputs, *_pairs_args("fp32"), FIRST_PROGRAM)
    yield _hopper_fp32("pairs", "", 128, shared, {}, slots=(PAIRS,), args=pairs, tile=tile, max_local_bytes=32)
    projections = (*inputs, *_boundary_args("fp32"), *_work("d_scores", "*fp32"), *_projections_args("fp32"))
    yield _hopper_fp32(
        *("projections", "", 128, shared, {}),
        slots=(PROJECTIONS,),
        args=(*projections, FIRST_PROGRAM),
        tile={**tile, "states": 64},
    )


def _mma(
    step: str, dtype: str, shared: int, defines: dict[str, Any], *, suffix: str = "", threads: int = 128, **route: Any
) -> Route:
    return Route(
        name=f"scan.{step}.mma.{dtype}{suffix}",
        admits={"dtype": dtype, **route.pop("admits", {})},
        source=common.mma_source("scan", step, dtype, threads, shared, defines),
        targets=NVIDIA_BUT_HOPPER,
        twin_on=HOPPER,
        family="sm80",
        max_local_bytes=128 if step == "sweep" else 96,  # the states alone take half of a sweep's registers
        matrix_units=True,
        scales_state=dtype == "fp16",
        **route,
    )


def _mma_sweep(dtype: str, dstate: int) -> Route:
    chains = key_buffers = 2 if dstate <= 128 else 1  # within the registers, and within 99 KB
    return _mma(
        *("sweep", dtype, (3 * chains + (1 + key_buffers) * dstate // 64) * SMEM_TILE + 128),
        defines={"DSTATE": dstate, "CHAINS": chains, "KEY_BUFFERS": key_buffers, "REVERSE": common.REVERSE},
        suffix=f".n{dstate}",
        threads=256,
        slots=(FORWARD, STATES, REVERSED),
        admits={"max_dstate": dstate},
        args=(
            *operands("values keys queries gate", dtype),
            Arg("out", f"*{dtype}", 16),
            *STEP_ARGS,
            Arg("initial", "*fp32"),
            *_sweep_args(dtype),
            Arg("room", "i32"),
        ),
        tile={"tokens": BLOCK, "channels": BLOCK_P, "states": dstate, "chains": chains},
    )


def _mma_routes() -> Iterator[Route]:
    """They come before NVIDIA's Triton routes, which serve float32 and GPUs without prebuilt code."""
    tile = {"tokens": CHUNK, "channels": BLOCK_P}
    for dtype in ("bf16", "fp16"):
        yield from (_mma_sweep(dtype, dstate) for dstate in common.MMA_DSTATES)
        inputs, stages = operands("x dy B C", dtype), 4
        shared, arguments = stages * (2 * SMEM_TILE + 768) + 2048, (*inputs, *_pairs_args(dtype))
        yield _mma("pairs", dtype, shared, {"STAGES": stages}, slots=(PAIRS,), args=arguments, tile=tile)
        stages, d_scores = 3, _work("d_scores", f"*{dtype}", 16)
        yield _mma(
            *("projections", dtype, stages * (3 * SMEM_TILE + 1040), {"STAGES": stages}),
            slots=(PROJECTIONS,),
            args=(*inputs, *_boundary_args(dtype), *_SCALE_ARGS, *d_scores, *_projections_args(dtype)),
            tile={**tile, "states": 64, "rows": 2 * BLOCK},
        )


class _Vendor(NamedTuple):
    """Targets that share tiles, and how they multiply each dtype."""

    name: str
    targets: tuple[str, ...]
    half: str
    single: str
    max_registers: int = 256
    max_local_bytes: int = 0

    def precision(self, dtype: str) -> str:
        return self.single if dtype == "fp32" else self.half


# On NVIDIA, tiles that spill a little measured faster than the smaller ones that do not.
_NVIDIA = _Vendor("nvidia", NVIDIA_BUT_HOPPER, "native", "tf32x3", max_local_bytes=1024)
# In half precision these serve only GPUs without prebuilt code, which take the Triton routes of sm_80.
_UNBUILT = _NVIDIA._replace(targets=("sm_80",))
_CDNA = _Vendor("cdna", CDNA, "native", "fma", max_registers=512)  # its accumulation registers count too
_RDNA = _Vendor("rdna", RDNA, "fma", "fma")


def _triton(step: str, vendor: _Vendor, dtype: str, source: TritonSource, *, suffix: str = "", **route: Any) -> Route:
    return Route(
        name=f"scan.{step}.{vendor.name}.{dtype}{suffix}",
        admits={"dtype": dtype, **route.pop("admits", {})},
        source=source,
        targets=vendor.targets,
        twin_on=HOPPER,
        matrix_units=vendor is not _RDNA,
        scales_state=dtype == "fp16",
        max_registers=vendor.max_registers,
        max_local_bytes=vendor.max_local_bytes,
        **route,
    )


def _sweep(
    vendor: _Vendor, dtype: str, dstate: int, channels: int, states: int, terms: int, warps: int, stages: int
) -> Route:
    tile = {"CHANNELS": channels, "STATES": states, "SLICES": dstate // states, "TERMS": terms}
    constants = {**tile, "PRECISION": vendor.precision(dtype)}
    return _triton(
        "sweep",
        vendor,
        dtype,
        TritonSource("scan.sweep_kernel", "ssd_sweep", constants, warps, stages),
        suffix=f".n{dstate}",
        slots=(FORWARD, STATES, REVERSED),
        admits={"max_dstate": dstate},
        args=(
            *operands("values keys queries gate", dtype),
            Arg("out", f"*{dtype}", 16),
            *args("decays initial", "*fp32"),
            *_sweep_args(dtype),
            Arg("segments", "i32"),
        ),
        tile={"tokens": BLOCK, "channels": channels, "states": states},
    )


def _portable_sweeps() -> Iterator[Route]:
    for dtype in ("bf16", "fp16"):
        yield _sweep(_UNBUILT, dtype, 128, channels=64, states=128, terms=64, warps=4, stages=2)
        yield _sweep(_UNBUILT, dtype, 256, channels=32, states=128, terms=64, warps=4, stages=1)
        yield _sweep(_CDNA, dtype, 256, channels=32, states=64, terms=64, warps=4, stages=1)
    yield _sweep(_NVIDIA, "fp32", 128, channels=64, states=32, terms=32, warps=4, stages=1)
    yield _sweep(_NVIDIA, "fp32", 256, channels=32, states=32, terms=32, warps=4, stages=1)
    yield _sweep(_CDNA, "fp32", 256, channels=32, states=32, terms=16, warps=4, stages=1)
    for dtype in DTYPES:
        yield _sweep(_RDNA, dtype, 256, channels=32, states=32, terms=16, warps=8, stages=1)


def _pairs(vendor: _Vendor, dtype: str, terms: int, warps: int, stages: int) -> Route:
    constants = {"TERMS": terms, "PRECISION": vendor.precision(dtype)}
    return _triton(
        "pairs",
        vendor,
        dtype,
        TritonSource("scan.pairs_kernel", "ssd_pairs", constants, warps, stages),
        slots=(PAIRS,),
        args=(*operands("x dy B C", dtype), *_pairs_args(dtype), FIRST_PROGRAM),
        tile={"tokens": CHUNK, "channels": BLOCK_P},
    )


def _projections(vendor: _Vendor, dtype: str, states: int, terms: int, warps: int, stages: int) -> Route:
    constants = {"STATES": states, "TERMS": terms, "PRECISION": vendor.precision(dtype)}
    return _triton(
        "projections",
        vendor,
        dtype,
        TritonSource("scan.projections_kernel", "ssd_projections", constants, warps, stages),
        slots=(PROJECTIONS,),
        args=(
            *operands("x dy B C", dtype),
            *_boundary_args(dtype),
            *_SCALE_ARGS,
            *_work("d_scores", f"*{dtype}", 16),
            *_projections_args(dtype),
            FIRST_PROGRAM,
        ),
        tile={"tokens": CHUNK, "channels": BLOCK_P, "states": states},
    )


def _chunk_products() -> Iterator[Route]:
    for dtype in ("bf16", "fp16"):
        yield _pairs(_UNBUILT, dtype, terms=64, warps=4, stages=3)
        yield _projections(_UNBUILT, dtype, states=64, terms=64, warps=4, stages=3)
    yield _pairs(_NVIDIA, "fp32", terms=32, warps=4, stages=1)
    yield _projections(_NVIDIA, "fp32", states=64, terms=32, warps=4, stages=1)
    for dtype in DTYPES:
        yield _pairs(_CDNA, dtype, terms=32, warps=4, stages=1)
        yield _projections(_CDNA, dtype, states=64, terms=32, warps=4, stages=1)
        yield _pairs(_RDNA, dtype, terms=8, warps=8, stages=1)
        yield _projections(_RDNA, dtype, states=64, terms=8, warps=8, stages=1)


_DECAY_ARGS = (*STEP_ARGS, Arg("decays", "*fp32"), *_SHAPE_ARGS, *args("planes period flags", "i32"))


def _finish_args(dtype: str, numbers: str) -> tuple[Arg, ...]:
    return (
        *STEP_ARGS,
        *_work("initial d_final", f"*{dtype}"),
        *_SCALE_ARGS,
        *_work("decays self_scores sums crossings overlaps totals", "*fp32"),
        *_work("d_dt", "*i16"),
        *_SHAPE_ARGS,
        *_work(numbers, "i32"),
        *attributes("problem", Arg("flags", "i32")),
    )


def _hopper_elementwise() -> Iterator[Route]:
    heads = 8
    for slot, arguments in ((DECAY, _DECAY_ARGS), (FINISH, _finish_args("i16", "slices planes"))):
        step = slot.partition(".")[2]
        source = cuda_source("scan", step, "bf16", 32 * heads, 4 * heads * (CHUNK + 4), {})  # it serves every dtype
        tile = {"tokens": CHUNK, "heads": heads}
        yield Route(f"scan.{step}.hopper", (slot,), {}, source, arguments, HOPPER, tile=tile, max_local_bytes=32)


def _elementwise() -> Iterator[Route]:
    def route(slot: str, dtype: str | None, constants: dict[str, int], *arguments: Arg) -> Route:
        step, by_heads = slot.partition(".")[2], slot in (DECAY, FINISH)
        return Route(
            name=f"scan.{step}.{dtype}" if dtype else f"scan.{step}",
            slots=(slot,),
            admits={"dtype": dtype} if dtype else {},
            source=TritonSource(f"scan.{step}_kernel", f"ssd_{step}", constants, 2 if by_heads else 4),
            args=(*arguments, FIRST_PROGRAM),
            targets=NVIDIA_BUT_HOPPER + AMD if by_heads else EVERYWHERE,
            twin_on=HOPPER if by_heads else (),
            tile={"tokens": CHUNK},
            scales_state=dtype == "fp16",
            max_registers={GATE: 256 if dtype == "fp32" else 128, FINISH: 168}.get(slot, 64),
        )

    yield route(DECAY, None, {}, *_DECAY_ARGS)
    totals = (*_work("totals", "*fp32"), *args("dA d_bias dD", "*i16"))
    yield route(TOTALS, None, {}, *totals, *args("heads chunks flags", "i32"))
    scales = args("row_scales scales", "*fp32")
    yield route(RESCALE, "fp16", {}, Arg("checkpoints", "*fp16", 16), *scales, *args("width depth", "i32", 8))
    for dtype in DTYPES:
        gate_args = (*args("y_then_dz dy", f"*{dtype}", 16), Arg("d_skip", "*fp32"))
        yield route(GATE, dtype, {"TILE": 32}, *operands("x d_out z", dtype), *gate_args, *_SHAPE_ARGS)
        yield route(FINISH, dtype, {}, *_finish_args(dtype, "slices"))


ROUTES = (
    *_hopper_routes(),
    *_hopper_fp32_routes(),
    *_hopper_elementwise(),
    *_mma_routes(),
    *_portable_sweeps(),
    *_chunk_products(),
    *_elementwise(),
)
