// The fused float32 scan for Hopper. The equations, names and tensors are those of scan/sweep_kernel.py, transposed:
//
//   outᵀ  = (state · queriesᵀ) ∘ read + valuesᵀ · mixedᵀ + D ∘ valuesᵀ     mixed = (queries · keysᵀ) ∘ mix
//   state = decay · state + (valuesᵀ ∘ write) · keys
//
// Each product is three of bf16 pieces; see pieces.cuh. One persistent kernel serves all three sweeps: REVERSE is a bit
// of `flags`, and the states sweep has no `out`. The warpgroups hand tiles on through a ring in shared memory:
//
//   loader            copies raw tiles by TMA, and the decays' planes by cp.async
//   splitter          splits queries and keys into pieces, and computes `read`, `write` and `decay`
//   mix consumer      computes `mixed` ahead of time
//   state consumer    keeps the state in its registers, and stores the output
#include "scan/sm90/fp32/sweep_mix.cuh"
#include "scan/sm90/fp32/sweep_producers.cuh"
#include "scan/sm90/fp32/sweep_state.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) ssd_sweep_fp32_hopper(
    const __grid_constant__ TensorMap values, const __grid_constant__ TensorMap keys,
    const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap gate,
    float* out, const float* decays, const float* initial, const void* D, float* final, float* checkpoints,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate,
    int first_final, int programs, int flags, i64 slot_gap) {
  const Problem p{out, decays, initial, D, final, checkpoints,
                  spans, batch, length, heads, groups, headdim, dstate, first_final, programs, flags, slot_gap};
  init_barriers();
  sync_block();

  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    setmaxnreg_dec<64>();
    if (__shfl_sync(~0u, threadIdx.x / 32, 0) == 0) loader(p, values, keys, queries, gate);
  } else if (warpgroup == 1) {
    setmaxnreg_dec<72>();
    splitter(p);
  } else if (warpgroup == 2) {
    setmaxnreg_dec<120>();
    mix_consumer(p);
  } else {
    setmaxnreg_inc<256>();
    state_consumer(p);
  }
}
