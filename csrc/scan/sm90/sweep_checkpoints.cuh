// Stores the states of sweep.cu: the last one of a sequence, and the checkpoints of the backward pass.
#pragma once
#include "scan/sm90/sweep_pipeline.cuh"
#include "scan/sm90/sweep_state_io.cuh"

// Stores a state in 16 bits. round(fragment, n) gives its tile n.
template <class Round>
DEVICE void store_rounded(u16* states, Rows rows, int depth, int chain, Round round) {
  const u32 scratch = shared_address(shared) + SCRATCH_AT + (4 * chain + warp_in_warpgroup()) * WARP_SCRATCH_BYTES;
  UNROLL for (int n = 0; n < STATE_TILES; ++n) {
    Fragment rounded;
    round(rounded, n);
    store_through(scratch, rounded, {states + rows.first * depth + 64 * n, depth, rows.count, depth - 64 * n});
  }
}

DEVICE void store_state(State& state, void* states, DtypeCode dtype, Rows rows, int depth, int chain) {
  if (!has_whole_vectors(states, depth))
    for_each_element(state, rows, depth, [&](float element, i64 at) { store_any(states, dtype, at, element); });
  else if (dtype == FP32)
    for_each_pair(state, static_cast<float2*>(states), rows, depth,
                  [](const float* pair, float2* at) { *at = {pair[0], pair[1]}; });
  else
    store_rounded(static_cast<u16*>(states) + rows.gaps, rows, depth, chain, [&](Fragment& rounded, int n) {
      UNROLL for (int i = 0; i < 16; ++i) rounded[i] = pack(state[n][2 * i], state[n][2 * i + 1], dtype == BFLOAT16);
    });
}

// Stores the state for the backward pass's other kernels. `boundary` is the token at which a chunk begins.
template <class Round>
DEVICE void keep_checkpoint(const RowScales& scales, const Problem& p, const Item& item, int chain, int boundary,
                            Round round) {
  const Rows rows = rows_of(p, item, chain, checkpoint_slot(boundary), padded(p.headdim));
  if (scales.any) UNROLL for (int half = 0; half < 2; ++half) {
    const int row = lane_index() / 4 + 8 * half;
    if (lane_index() % 4 == 0 && row < rows.count) p.row_scales[rows.first + row] = scales.of(half, 1);
  }
  store_rounded(p.checkpoints, rows, padded(p.dstate), chain, round);
}

DEVICE void keep_checkpoint(const State& state, const Problem& p, const Item& item, int chain, int boundary) {
  const RowScales scales(state);
  keep_checkpoint(scales, p, item, chain, boundary, [&](Fragment& rounded, int n) { scales.round(rounded, state[n]); });
}
