// Moves a state of sweep.cu between its registers and global memory.
#pragma once
#include "scan/sm90/sweep_pipeline.cuh"

// The rows of a tensor of states that one warp holds: the first one's index, how many exist, and the elements in
// the gaps before their slot.
struct Rows { i64 first; int count; i64 gaps; };

DEVICE Rows rows_of(const Problem& p, const Item& item, int chain, int slot, int width) {
  const int channel = item.channel[chain] + 16 * warp_in_warpgroup();
  return {(i64(slot) * p.heads + item.head[chain]) * width + channel, width - channel, slot * p.gap};
}

// Calls visit(pair, address) for each pair of this thread's elements. `Pair` is how memory holds two elements.
template <class Pair, class Visit>
DEVICE void for_each_pair(State& state, Pair* states, Rows rows, int depth, Visit visit) {
  const int lane = opaque(lane_index());
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    if (row >= rows.count) continue;
    Pair* const first = states + (rows.first + row) * (depth / 2) + rows.gaps / 2 + lane % 4;
    UNROLL for (int j = 0; j < 8 * STATE_TILES; ++j)
      if (8 * j < depth) visit(state[j / 8] + j % 8 * 4 + 2 * half, first + 4 * j);
  }
}

// The slow way, for rows that are not whole vectors. Calls visit(element, index) for each of this thread's elements.
// Registers cannot be indexed, so the loop rotates the state by eight columns in each turn.
template <class Visit>
DEVICE void for_each_element(State& state, Rows rows, int depth, Visit visit) {
  constexpr int COUNT = 32 * STATE_TILES;
  const int lane = opaque(lane_index());
  _Pragma("unroll 1") for (int first = 0; first < DSTATE; first += 8) {
    float front[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + 8 * (i / 2), column = first + 2 * (lane % 4) + i % 2;
      front[i] = state[0][i];
      if (row < rows.count && column < depth) visit(front[i], (rows.first + row) * depth + rows.gaps + column);
    }
    UNROLL for (int i = 4; i < COUNT + 4; ++i)
      state[(i - 4) / 32][(i - 4) % 32] = i < COUNT ? state[i % COUNT / 32][i % 32] : front[i % 4];
  }
}

DEVICE void load_state(State& state, const void* states, DtypeCode dtype, Rows rows, int depth) {
  if (dtype == ABSENT) return;
  if (!has_whole_vectors(states, depth)) {
    for_each_element(state, rows, depth,
        [&](float& element, i64 at) { element = LazyLoad(states, dtype, at).value(); });
  } else if (dtype == FP32) {
    for_each_pair(state, static_cast<const float2*>(states), rows, depth, [](float* pair, const float2* at) {
      const float2 value = *at;
      pair[0] = value.x, pair[1] = value.y;
    });
  } else {
    // All the loads are in flight before the first is widened.
    for_each_pair(state, static_cast<const float*>(states), rows, depth,
        [](float* pair, const float* at) { *pair = *at; });
    UNROLL for (int i = 0; i < 32 * STATE_TILES; i += 2) {
      float* const pair = state[i / 32] + i % 32;
      const float2 value = unpack(__float_as_uint(*pair), dtype == BFLOAT16);
      pair[0] = value.x, pair[1] = value.y;
    }
  }
}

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
