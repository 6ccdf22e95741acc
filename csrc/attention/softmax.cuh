// The running softmax of a thread's two rows. attention/forward_kernel.py gives the order of its sums.
#pragma once
#include "attention/rows.cuh"

DEVICE float sum_of_quad(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

DEVICE float max_of_quad(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}

struct Softmax {
  // Of the open piece: weights are 2^(score - peak), and `sum` adds those of this thread's columns.
  float peak[2] = {LOWEST, LOWEST}, sum[2] = {};
  float total_peak[2] = {LOWEST, LOWEST}, total[2] = {};  // of the closed pieces

  // Turns scores into weights. Returns whether a peak of the warp has moved, which scales the earlier sums by `kept`.
  // A peak moves only when a score exceeds it by SLACK, so after a piece's first blocks hardly any does.
  template <int COUNT>
  DEVICE bool weigh(Accumulator (&scores)[COUNT], float scale, float (&kept)[2]) {
    float highest[2][2] = {}, sums[2][2] = {};
    for_elements(scores, [&](float score, int row, int column) {
      highest[row][column % 2] = column < 2 ? score : fmaxf(highest[row][column % 2], score);
    });
    bool has_moved = false;
    UNROLL for (int row = 0; row < 2; ++row) {
      const float top = max_of_quad(fmaxf(highest[row][0], highest[row][1])) * scale, before = peak[row];
      if (top > before + SLACK) peak[row] = top, has_moved = true;
      kept[row] = exp2_fast(before - peak[row]);
    }
    for_elements(scores, [&](float& score, int row, int column) {
      score = exp2_fast(fmaf(score, scale, -peak[row]));
      sums[row][column % 2] = column < 2 ? score : sums[row][column % 2] + score;
    });
    UNROLL for (int row = 0; row < 2; ++row) sum[row] = fmaf(sum[row], kept[row], sums[row][0] + sums[row][1]);
    return __any_sync(~0u, has_moved);
  }

  // The factors of the closed pieces' sums and of the open one's, as the latter joins them.
  struct Shares { float closed[2], open[2]; };

  DEVICE Shares close_piece() {
    Shares shares;
    UNROLL for (int row = 0; row < 2; ++row) {
      const float joint = fmaxf(total_peak[row], peak[row]);
      shares.closed[row] = exp2_fast(total_peak[row] - joint), shares.open[row] = exp2_fast(peak[row] - joint);
      total[row] = fmaf(sum_of_quad(sum[row]), shares.open[row], total[row] * shares.closed[row]);
      total_peak[row] = joint, peak[row] = LOWEST, sum[row] = 0.f;
    }
    return shares;
  }
};

// The weighted values of the closed pieces wait in memory, since there are no registers for them.
template <int APART>
struct Totals {
  float4* vectors;  // this thread's first, and the next are APART apart

  DEVICE void add_to(Accumulator (&sums)[PARTS], const Softmax::Shares& shares) const {
    UNROLL for (int i = 0; i < 8 * PARTS; ++i) {
      const float4 vector = vectors[APART * i];
      const float closed[4] = {vector.x, vector.y, vector.z, vector.w};
      float* open = sums[i / 8] + i % 8 * 4;
      UNROLL for (int j = 0; j < 4; ++j) open[j] = fmaf(open[j], shares.open[j / 2], closed[j] * shares.closed[j / 2]);
    }
  }

  DEVICE void take(Accumulator (&sums)[PARTS]) const {
    UNROLL for (int i = 0; i < 8 * PARTS; ++i) {
      const float* open = sums[i / 8] + i % 8 * 4;
      vectors[APART * i] = {open[0], open[1], open[2], open[3]};
    }
    clear(sums);
  }
};
