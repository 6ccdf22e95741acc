// The fused scan for every NVIDIA GPU from sm_80 on. The equations and names are those of scan/sweep_kernel.py:
//
//   out   = (queries · stateᵀ) ∘ read + values ∘ D + mixed · values     mixed = (queries · keysᵀ) ∘ mix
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

// An SM of sm_120 has shared memory for one thread block, which may then have all the registers.
constexpr int BLOCKS_PER_SM = DSTATE <= 128 && __CUDA_ARCH__ < 1200 ? 2 : 1;

// Chains are cut into as many segments as give at most `room` items, and no bit depends on that. Where that is one,
// they are cut into three if those give at most twice as many. Each takes half of a chain's time, so this gains where
// an SM runs two thread blocks at once, and loses nothing elsewhere.
DEVICE u32 segments_for(u32 chains, u32 room) {
  const u32 fitting = room / max(chains, 1u);
  return fitting == 1 && 3 * chains <= 2 * room ? 3 : min(max(fitting, 1u), u32(MAX_SEGMENTS));
}

template <void work(const Problem&, const Item&)>
DEVICE void for_each_item(const Problem& p, u32 programs, u32 room) {
  _Pragma("unroll 1") for (u32 index = blockIdx.x;; index += programs) {
    const u32 per_span = p.heads * p.p_blocks(), chains = span_count(p.spans, p.batch) * per_span;
    const u32 segments = segments_for(chains, room);
    if (index >= chains * segments) return;
    work(p, Item(p, index % chains / per_span, index % chains % per_span, index / chains, segments));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) ssd_sweep_mma(
    OPERAND(values), OPERAND(keys), OPERAND(queries), OPERAND(gate), u16* out,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    const float* initial, const void* D, float* final, u16* checkpoints, float* row_scales,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate,
    int first_final, int programs, int flags, i64 slot_gap, int room) {
  const Problem p{{spans, batch, length, heads, groups, headdim, dstate}, OF(values), OF(keys), OF(queries), OF(gate),
                  out, dt, A, bias, D, dt_row, dt_token, dt_head, dt_min, dt_max,
                  initial, final, checkpoints, row_scales, slot_gap, first_final, flags};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // With one loop for all, the producers' invariants would take up the consumers' registers.
  if (warp == VALUES_WARP) for_each_item<produce_values>(p, programs, room);
  else if (warp == DECAYS_WARP) for_each_item<produce_decays>(p, programs, room);
  else for_each_item<consume>(p, programs, room);
}
