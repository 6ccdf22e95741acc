// The row sums, column sums and diagonal of a tile in registers.
#pragma once
#include "ptx/ldmatrix.cuh"

// Sums over the four lanes that share a row of a fragment.
DEVICE float sum_of_row(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

// Adds two values each across the two lanes that differ in `bit`. The one without that bit gets the sum of `low`.
DEVICE float fold(float low, float high, int bit) {
  const bool upper = lane_index() & bit;
  return (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, bit);
}

// A thread's place in a tensor of sums, which moves on with each store. The store is predicated, since ptxas would wait
// for a running wgmma at a branch.
struct Cursor {
  float* address;
  bool live;
  DEVICE void store(float value, bool ready, i64 stride) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %2, 0;\n@p st.global.f32 [%0], %1;\n}"
                 ::"l"(address), "f"(value), "r"(int(live && ready)));
    address += stride;
  }
};

// Stores one value for each live row of a fragment. All four lanes of a row must hold that value.
DEVICE void store_by_row(float* to, const float (&values)[2], int live) {
  const int half = lane_index() % 2;
  if (lane_index() % 4 < 2 && row_of_pair(half) < live) to[row_of_pair(half)] = half ? values[1] : values[0];
}

DEVICE int lag(int i, int e) { return row_of_pair(i) - column_of_pair(i) - e; }

DEVICE void store_diagonal(float* to, const Accumulator& tile, int live) {
  const int warp = warp_in_warpgroup(), lane = lane_index();
  UNROLL for (int half = 0; half < 2; ++half) {
    float value = 0.f;
    UNROLL for (int k = 0; k < 4; ++k)
      if (k == warp) value = lane / 4 % 2 ? tile[8 * k + 6 * half + 1] : tile[8 * k + 6 * half];
    if (lane % 4 == lane / 8 && row_of_pair(half) < live) to[row_of_pair(half)] = value;
  }
}

// Sums each column over a warp's rows. In each round, lanes exchange half of their values, until lane l holds the sums
// of columns 2l and 2l + 1.
DEVICE float2 sum_of_columns(float (&values)[16]) {
  UNROLL for (int round = 0; round < 3; ++round) {
    const int kept = 8 >> round;
    UNROLL for (int v = 0; v < 8; ++v)
      if (v < kept) values[v] = fold(values[v], values[v + kept], 2 * kept);
  }
  return {values[0], values[1]};
}
