// The fused scan for every NVIDIA GPU from sm_80 on. The equations and names are those of scan/sweep_kernel.py:
//
//   out   = (queries · stateᵀ) ∘ read + values ∘ D + mixed · values     mixed = (queries · keysᵀ) ∘ mix
//   state = decay · state + (valuesᵀ ∘ write) · keys
//
// The state (BLOCK_P × DSTATE) is an accumulator of mma.sync, and once rounded it is the right operand stateᵀ, so it
// never leaves its registers. The sweep is bound by the bandwidth of shared memory, from which each of the four
// consumer warps reads all the keys and queries. So each holds as much state as it can, 128 registers, and where that
// is more than one chain's, chains of one group share a thread block. Four producer warps copy the tiles, and compute
// the decays and `mixed`, because with 99 KB of shared memory an SM has no other thread block to hide that work behind.
//
// One kernel serves the three sweeps. The reverse one copies each block's tokens last to first, which gives it the
// forward one's causal mask. The states sweep has no `out`.
#include "scan/sm80/sweep_consumer.cuh"
#include "scan/sm80/sweep_producer.cuh"

// `room` thread blocks run at once. The bunches that do not fill a round of those are cut into as many segments as do,
// and no bit depends on that. With no `room`, nothing is cut.
template <void work(const Problem&, const Item&)>
DEVICE void for_each_item(const Problem& p, u32 programs, u32 room) {
  _Pragma("unroll 1") for (u32 index = blockIdx.x;; index += programs) {
    const u32 bunches = span_count(p.spans, p.batch) * p.groups * p.bunches_of_group();
    const u32 rest = room ? bunches % room : 0, whole = bunches - rest;
    const u32 segments = index < whole || !rest ? 1 : min(room / rest, u32(MAX_SEGMENTS));
    if (index >= whole + rest * segments) return;
    const u32 segment = index < whole ? 0 : (index - whole) / rest;
    work(p, Item(p, index - segment * rest, segment, segments));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) ssd_sweep_mma(
    OPERAND(values), OPERAND(keys), OPERAND(queries), OPERAND(gate), u16* out,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    const float* initial, const void* D, float* final, u16* checkpoints, float* row_scales,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate,
    int first_final, int programs, int flags, i64 slot_gap, int room) {
  const Problem p{{spans, batch, length, heads, groups, headdim, dstate}, OF(values), OF(keys), OF(queries), OF(gate),
                  out, dt, A, bias, D, dt_row, dt_token, dt_head, dt_min, dt_max,
                  initial, final, checkpoints, row_scales, slot_gap, first_final, flags};
  init_events();
  // With one loop for all, the producers' invariants would take up the consumers' registers.
  if (__shfl_sync(~0u, threadIdx.x, 0) < CONSUMERS) for_each_item<consume>(p, programs, room);
  else for_each_item<produce>(p, programs, room);
}
