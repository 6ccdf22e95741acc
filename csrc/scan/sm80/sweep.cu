// The fused scan for every NVIDIA GPU from sm_80 on. The equations and names are those of scan/sweep_kernel.py:
//
//   out   = (queries · stateᵀ) ∘ read + mixed · values + values ∘ D     mixed = (queries · keysᵀ) ∘ mix
//   state = decay · state + (valuesᵀ ∘ write) · keys
//
// The state (BLOCK_P × DSTATE) is an accumulator of mma.sync, and once rounded it is the right operand stateᵀ, so it
// never leaves its registers. A thread block is four warps, with 16 channels each. Several share an SM where they fit,
// and one's scalar arithmetic then overlaps with another's products.
//
// One kernel serves the three sweeps. The reverse one copies each block's tokens last to first, which gives it the
// forward one's causal mask. The states sweep has no `out`.
#include "scan/sm80/sweep_output.cuh"

DEVICE void run(const Problem& p, const Item& item) {
  const int warp = warp_in_warpgroup();
  const Copies copies(p, item);
  copies.request_values_and_keys(0);
  copies.request_queries(0);
  cp_async_commit();
  DecayLoads loads = item.visits ? DecayLoads(p, item, warp) : DecayLoads();
  LazyLoad skips[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const i64 own = i64(item.head) * p.headdim + min(item.channel + output_channel(i), p.headdim - 1);
    skips[i] = LazyLoad(p.D, dtype_code(p.flags, D_DTYPE), p.flags & D_PER_CHANNEL ? own : item.head);
  }
  State state = {};
  load_initial_state(state, p, item);
  const float skip[4] = {skips[0].value(), skips[1].value(), skips[2].value(), skips[3].value()};

  _Pragma("unroll 1") for (int visit = 0;; ++visit) {
    cp_async_wait<0>();
    sync_block_unfenced();  // this visit's tiles have come, and every warp has finished the last one
    copies.store_output(visit - 1);
    if (visit == item.visits) break;
    copies.request_values_and_keys(visit + 1);
    copies.prefetch(visit + 2);

    // A block's decays are one long chain of instructions, so each warp takes another block.
    if (visit % Buffers::DECAY_BLOCKS == 0) {
      store_decays(Buffers::decays(warp), p, loads.inputs(p, item, visit + warp), p.reverse());
      sync_block_unfenced();
    }

    Accumulator y = {};
    const bool has_output = visit >= item.first_output;
    if (has_output) {
      read_and_mix(y, state, p, visit);
      sync_block_unfenced();  // `mixed` is whole, and the queries are free
    }
    copies.request_queries(visit + 1);
    cp_async_commit();
    loads = (visit + 1) % Buffers::DECAY_BLOCKS ? DecayLoads() : DecayLoads(p, item, visit + 1 + warp);
    Fragment values, written;
    UNROLL for (int k = 0; k < 4; ++k) load_right(values + 4 * k, Buffers::values(visit), k, warp);
    if (has_output) finish_output(y, values, skip, p, item, visit);

    const Decays& decays = Buffers::decays(visit);
    UNROLL for (int k = 0; k < 4; ++k) weigh(written + 4 * k, values + 4 * k, decays, k);
    UNROLL for (int n = 0; n < STATE_TILES; ++n)
      if (has_tile(p, n)) write_state(state[n], decays.of_block(p.reverse()), written, Buffers::keys(visit, n));
    keep_checkpoint(state, p, item, visit);
  }
  store_final_state(state, p, item);
}

// Three thread blocks fit an SM that has 228 KB of shared memory, which leaves a thread 168 registers.
constexpr int BLOCKS_PER_SM = __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200 ? 3 : 2;

// Chains are cut into as many segments as give at most `room` items. No bit depends on that.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) ssd_sweep_mma(
    OPERAND(values), OPERAND(keys), OPERAND(queries), OPERAND(gate), u16* out,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    const float* initial, const void* D, float* final, u16* checkpoints, float* row_scales,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate,
    int first_final, int programs, int flags, i64 slot_gap, int room) {
  const Problem p{{spans, batch, length, heads, groups, headdim, dstate}, OF(values), OF(keys), OF(queries), OF(gate),
                  out, dt, A, bias, D, dt_row, dt_token, dt_head, dt_min, dt_max,
                  initial, final, checkpoints, row_scales, slot_gap, first_final, flags};
  _Pragma("unroll 1") for (u32 index = blockIdx.x;; index += programs) {
    const u32 per_span = heads * p.p_blocks(), chains = span_count(spans, batch) * per_span;
    const u32 segments = min(max(room / max(chains, 1u), 1u), u32(MAX_SEGMENTS));
    if (index >= chains * segments) return;
    const u32 chain = index % chains;
    run(p, Item(p, chain / per_span, chain % per_span, index / chains, segments));
  }
}
