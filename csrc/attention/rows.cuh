// A thread's share of two rows of scores or sums, which are cut into accumulators of 64 columns.
#pragma once
#include "ptx/ldmatrix.cuh"
#include "ptx/math.cuh"

constexpr int PARTS = HEADDIM / 64;

// Calls visit(element, row, column) for each element that this thread holds. Its two rows are numbered 0 and 1, and the
// column leaves out `column_of_pair(0)`, so that both are compile-time constants.
template <int COUNT, typename Visit>
DEVICE void for_elements(Accumulator (&d)[COUNT], Visit visit) {
  UNROLL for (int i = 0; i < 32 * COUNT; ++i) visit(d[i / 32][i % 32], i / 2 % 2, i / 4 * 8 + i % 2);
}

template <int COUNT>
DEVICE void narrow(Fragment (&to)[COUNT], const Accumulator (&from)[COUNT]) {
  UNROLL for (int i = 0; i < 16 * COUNT; ++i)
    to[i / 16][i % 16] = pack(from[i / 16][i % 16 * 2], from[i / 16][i % 16 * 2 + 1]);
}

template <int COUNT>
DEVICE void clear(Accumulator (&d)[COUNT]) { for_elements(d, [](float& each, int, int) { each = 0.f; }); }

// Stores this thread's part of one of its rows, up to `width`. `to` is the row's start.
DEVICE void store_row(float* to, const Accumulator (&d)[PARTS], int row, int width) {
  float2* const pairs = reinterpret_cast<float2*>(to + column_of_pair(0));
  UNROLL for (int i = 0; i < 8 * PARTS; ++i)
    if (8 * i < width) pairs[4 * i] = {d[i / 8][i % 8 * 4 + 2 * row], d[i / 8][i % 8 * 4 + 2 * row + 1]};
}

// Sets the columns before `first[row]`, or after `last[row]`, to `hidden`.
template <int COUNT>
DEVICE void hide_before(Accumulator (&d)[COUNT], const int (&first)[2], float hidden) {
  const int edge[2] = {first[0] - column_of_pair(0), first[1] - column_of_pair(0)};
  for_elements(d, [&](float& each, int row, int column) { each = column < edge[row] ? hidden : each; });
}

template <int COUNT>
DEVICE void hide_after(Accumulator (&d)[COUNT], const int (&last)[2], float hidden) {
  const int edge[2] = {last[0] - column_of_pair(0), last[1] - column_of_pair(0)};
  for_elements(d, [&](float& each, int row, int column) { each = column > edge[row] ? hidden : each; });
}
