"""Faults to plant in a copy of csrc/, each with a case of the full suite that must catch it on a Hopper GPU."""

from typing import NamedTuple


class CudaFault(NamedTuple):
    """`route` is compiled with `correct` in `file` made `faulty`. The failure's message must match `symptom`."""

    name: str
    route: str
    file: str
    correct: str
    faulty: str
    case: str
    symptom: str


FORWARD, PAIRS = "scan.forward.hopper.bf16.n128", "scan.pairs.hopper.bf16.n256"
PROJECTIONS, STEP = "scan.projections.hopper.bf16.n256", "stream.step.hopper.bf16.n128"
GEMM, FP16_FORWARD = "gemm_hopper_bf16_nt_128x256", "scan.forward.hopper.fp16.n128"
FP32_SWEEP = "scan.sweep.hopper.fp32.n128"
BACKWARD_SOAK = f"{PROJECTIONS}:scan_backward.soak:bf16:long"
RACE = "changed its bits|is not finite"
_GEMM_RELEASES = """mainloop.add(pipe.stage(), warp);
        if (done >= Mainloop::IN_FLIGHT) release_stage(Mainloop::IN_FLIGHT ? previous : pipe.empty_barrier());
        previous = pipe.empty_barrier();
      }
      if (TRADES_REGISTERS) locate();
      mainloop.complete();
      if (Mainloop::IN_FLIGHT && stages > 0) release_stage(previous);"""

# fmt: off
# Its race is too narrow for a soak to hit, so the audit must find it.
UNFENCED_LDMATRIX = CudaFault("a dropped fence between ldmatrix and TMA", PROJECTIONS, "scan/sm90/projections.cu",
                              "stage.release<true>();", "stage.release<false>();",
                              BACKWARD_SOAK, RACE)
CUDA_FAULTS = (
    CudaFault("a dropped fence between stmatrix and TMA", GEMM, "gemm/sm90/mainloop_wgmma.cuh",
              "sync_warp();", "__syncwarp();",
              f"{GEMM}:gemm.soak:bf16:plain", RACE),
    CudaFault("a dropped fence between stmatrix and wgmma", FORWARD, "scan/sm90/sweep_mix.cuh",
              "mbarrier_arrive_warp(buffer.full_barrier());", "mbarrier_arrive_warp_unfenced(buffer.full_barrier());",
              f"{FORWARD}:scan.soak:bf16", RACE),
    CudaFault("a dropped barrier between a sum's writers and readers", PAIRS, "scan/sm90/pairs_column.cuh",
              "sync_warpgroup_unfenced(1 + own);  // neither", "//",
              BACKWARD_SOAK, RACE),
    CudaFault("a dropped wait for a state that is handed over", FORWARD, "scan/sm90/handoff.cuh",
              "wait_for_flags(flag(", "(void)(flag(",
              "scan.lookahead.hopper.bf16.n256:scan.soak:bf16", RACE),
    CudaFault("a dropped wait for the kernel beside it", PROJECTIONS, "scan/sm90/projections.cu",
              "wait_for_flags(flags_of(", "(void)(flags_of(",
              BACKWARD_SOAK, RACE),
    CudaFault("a dropped barrier before wgmma reads a tile", STEP, "stream/step.cuh",
              "    cp_async_wait<0>();\n    sync_tiles();", "    cp_async_wait<0>();",
              f"{STEP}:stream.soak:bf16", RACE),
    CudaFault("a dropped wait for a buffer's last reader", FORWARD, "scan/sm90/sweep_mix.cuh",
              "mbarrier_wait(buffer.empty_barrier(), buffer.phase - 1);", "",
              f"{FORWARD}:scan.soak:bf16", f"{RACE}|hang|fault"),
    CudaFault("a stage released before wgmma reads it", GEMM, "gemm/sm90/gemm.cu",
              _GEMM_RELEASES, "release_stage(pipe.empty_barrier()), mainloop.add(pipe.stage(), warp); }"
              " if (TRADES_REGISTERS) locate(); mainloop.complete();",
              f"{GEMM}:gemm.soak:bf16:plain", RACE),
    CudaFault("a phase that is one too late", PROJECTIONS, "scan/sm90/chunk_pipeline.cuh",
              "mbarrier_wait(full_barrier(), phase);", "mbarrier_wait(full_barrier(), phase + 1);",
              BACKWARD_SOAK, f"{RACE}|hang|fault"),
    CudaFault("a tail one token too long", FORWARD, "common/ssd_block.cuh",
              "2 * lane + i < inputs[b].live", "2 * lane + i <= inputs[b].live",
              f"{FORWARD}:scan.lengths:bf16:listed", "final_states is outside its bound"),
    CudaFault("a tail one row too short", PROJECTIONS, "common/store_tile.cuh",
              "row < to.rows &&", "row < to.rows - (to.rows < 16) &&",
              f"{PROJECTIONS}:scan_backward.lengths:bf16:listed", "d[BC] is outside its bound"),
    CudaFault("a scaled state that is not scaled back", FP16_FORWARD, "scan/sm90/sweep_state.cuh",
              "scales.restore(y);", "",
              f"{FP16_FORWARD}:scan.large_state:fp16", "out is outside its bound"),
    CudaFault("a float32 product without one of its small terms", FP32_SWEEP, "scan/sm90/fp32/pieces.cuh",
              "wgmma_rs<TRANSPOSE_B>(d, a.high, b.low(), true);", "",
              f"{FP32_SWEEP}:scan.lengths:fp32:listed", "is outside its bound"),
    CudaFault("a dropped barrier before wgmma reads pieces", "scan.pairs.hopper.fp32", "scan/sm90/fp32/products.cuh",
              "sync_block();", "",
              f"{FP32_SWEEP}:scan_backward.soak:fp32:packed", RACE),
)
# fmt: on
