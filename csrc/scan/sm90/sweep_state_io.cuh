// Finds a state's elements in global memory, and loads them.
#pragma once
#include "scan/sm90/sweep_item.cuh"

DEVICE bool has_whole_vectors(const void* states, int dstate) { return dstate % 8 == 0 && u64(states) % 16 == 0; }

// The rows of a tensor of states that one warp holds: the first one's index, how many exist, and the elements in
// the gaps before their slot. It holds them from `column` on.
struct Rows { i64 first; int count; i64 gaps; int column = 0; };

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
    Pair* const first = states + (rows.first + row) * (depth / 2) + (rows.gaps + rows.column) / 2 + lane % 4;
    UNROLL for (int j = 0; j < 8 * STATE_TILES; ++j)
      if (rows.column + 8 * j < depth) visit(state[j / 8] + j % 8 * 4 + 2 * half, first + 4 * j);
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
      const int row = lane / 4 + 8 * (i / 2), column = rows.column + first + 2 * (lane % 4) + i % 2;
      front[i] = state[0][i];
      if (row < rows.count && column < depth) visit(front[i], (rows.first + row) * depth + rows.gaps + column);
    }
    UNROLL for (int i = 4; i < COUNT + 4; ++i)
      state[(i - 4) / 32][(i - 4) % 32] = i < COUNT ? state[i % COUNT / 32][i % 32] : front[i % 4];
  }
}

DEVICE void load_initial_state(State& state, const Problem& p, const Item& item, int chain, int column = 0) {
  const DtypeCode dtype = dtype_code(p.flags, INITIAL_DTYPE);
  if (item.source < 0 || dtype == ABSENT) return;
  const void* const states = p.initial;
  const int depth = p.dstate;
  Rows rows = rows_of(p, item, chain, item.source, p.headdim);
  rows.column = column;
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
