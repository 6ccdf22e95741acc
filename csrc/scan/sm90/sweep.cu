// The fused scan for Hopper. The equations and names are those of scan/sweep_kernel.py, transposed:
//
//   outᵀ  = (state · queriesᵀ) ∘ read + valuesᵀ · mixedᵀ + D ∘ valuesᵀ     mixed = (queries · keysᵀ) ∘ mix
//   state = decay · state + (valuesᵀ ∘ write) · keys
//
// In this form the state (BLOCK_P × DSTATE) is both a wgmma accumulator and an A operand, so it never leaves its
// registers. A "chain" is the walk of one head's P block along one sequence. The kernel is persistent and
// warp-specialised. A thread block takes two chains of one group at a time: they share keys, queries and
// queries · keysᵀ, and one's scalar arithmetic overlaps with the other's wgmma. The warpgroups have these roles:
//
//   producer          has one warp for each stage, which loads a block by TMA, computes its decays and stores its
//                     output. Its last warp is the scheduler.
//   state consumers   each own a chain's state, and do all the serial work
//   mix consumer      computes `mixed` ahead of time, since it does not depend on the state (absent in STATES_SWEEP)
//
// MODE selects the sweep; see SweepMode in common/ssd_block.cuh. The states sweep is launched behind the reverse sweep
// and needs none of its results, so the two run side by side if that sweep leaves SMs for it.
#include "scan/sm90/sweep_mix.cuh"
#include "scan/sm90/sweep_producer.cuh"
#include "scan/sm90/sweep_scheduler.cuh"
#include "scan/sm90/sweep_state.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) ssd_sweep_hopper(
    const __grid_constant__ TensorMap values, const __grid_constant__ TensorMap keys,
    const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap gate,
    const __grid_constant__ TensorMap out_map,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    u16* out, i64 out_row, i64 out_token, i64 out_head, u8* ready, u64 cuts0, u64 cuts1, u64 cuts2, u64 cuts3,
    const void* initial, void* varlen, const void* D, float* final, u16* checkpoints, float* row_scales,
    int* spans, int batch, int length, int heads, int groups, int headdim, int dstate,
    int first_final, int programs, int flags, i64 slot_gap, int chains_per_group) {
  const Problem p{{dt, A, bias, dt_row, dt_token, dt_head, dt_min, dt_max},
                  {out, out_row, out_token, out_head, ready, {cuts0, cuts1, cuts2, cuts3}},
                  initial, slot_gap, batch, length, heads, groups, headdim, dstate, chains_per_group, flags,
                  spans, varlen, D, final, checkpoints, row_scales, first_final, programs};
  if (threadIdx.x == 32) {
    prefetch_tensormap(values), prefetch_tensormap(keys);
    if (HAS_OUTPUT) prefetch_tensormap(queries), prefetch_tensormap(out_map);
  }
  if (threadIdx.x / 32 == SCHEDULER_WARP) init_barriers();
  if (threadIdx.x / 128 == 1) {
    for (int n = (dstate + 63) / 64; n < STATE_TILES; ++n)
      for (u32 half = 0; half < 2 * STAGES; ++half)
        clear_smem_tile(Stage{half / 2}.keys(half % 2) + n * SMEM_TILE_BYTES);
    if (HAS_OUTPUT) UNROLL for (int chain = 0; chain < CHAINS; ++chain) clear_smem_tile(Mixed{chain}.smem_tile());
  }
  sync_block_but(SCHEDULER_WARP);  // which finds the first item meanwhile

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
  if (warpgroup == 0) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp < STAGES) Producer{p, Maps{values, keys, queries, gate, out_map}, Stage{u32(warp)}}.run();
    else if (warp == SCHEDULER_WARP) scheduler(p);
    // One warp is enough, once its work is done. Other thread blocks end, and so make room for those yet to start.
    if (blockIdx.x + 1 == gridDim.x && warp == 0) griddepcontrol_wait();
  } else if (warpgroup <= CHAINS) {
    setmaxnreg_inc<STATE_REGISTERS>();
    state_consumer(p, warpgroup - 1);
  } else if (HAS_OUTPUT) {
    setmaxnreg_dec<MIX_REGISTERS>();
    mix_consumer(p, warp % 4);
  }
}
