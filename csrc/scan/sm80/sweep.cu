// The fused scan for every NVIDIA GPU from sm_80 on. The equations and names are those of scan/sweep_kernel.py:
//
//   out   = (queries · stateᵀ) ∘ read + mixed · values + values ∘ D     mixed = (queries · keysᵀ) ∘ mix
//   state = decay · state + (valuesᵀ ∘ write) · keys
//
// The state (BLOCK_P × DSTATE) is an accumulator of mma.sync, and once rounded it is the right operand stateᵀ, so it
// never leaves its registers. Four consumer warps have 16 channels each. Two producer warps take the copies and the
// decays off them, because with 99 KB of shared memory an SM has no other thread block to hide that work behind.
//
// One kernel serves the three sweeps. The reverse one copies each block's tokens last to first, which gives it the
// forward one's causal mask. The states sweep has no `out`.
#include "scan/sm80/sweep_consumer.cuh"
#include "scan/sm80/sweep_producers.cuh"

// Chains are cut into as many segments as give at most `room` items. No bit depends on that.
extern "C" __global__ void __launch_bounds__(THREADS, 2) ssd_sweep_mma(
    OPERAND(values), OPERAND(keys), OPERAND(queries), OPERAND(gate), u16* out,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    const float* initial, const void* D, float* final, u16* checkpoints, float* row_scales,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate,
    int first_final, int programs, int flags, i64 slot_gap, int room) {
  const Problem p{{spans, batch, length, heads, groups, headdim, dstate}, OF(values), OF(keys), OF(queries), OF(gate),
                  out, dt, A, bias, D, dt_row, dt_token, dt_head, dt_min, dt_max,
                  initial, final, checkpoints, row_scales, slot_gap, first_final, flags};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  _Pragma("unroll 1") for (u32 index = blockIdx.x;; index += programs) {
    const u32 per_span = heads * p.p_blocks(), chains = span_count(spans, batch) * per_span;
    const u32 segments = min(max(room / max(chains, 1u), 1u), u32(MAX_SEGMENTS));
    if (index >= chains * segments) return;
    const Item item(p, index % chains / per_span, index % chains % per_span, index / chains, segments);
    if (warp == VALUES_WARP) produce_values(p, item);
    else if (warp == DECAYS_WARP) produce_decays(p, item);
    else consume(p, item);
  }
}
