// How the mma.sync kernels of attention store a thread's rows.
#pragma once
#include "attention/rows.cuh"
#include "common/mma_tiles.cuh"

// Stores one of the thread's two rows, up to `width`, in whole vectors. `to` is the row's start. Every lane calls this.
DEVICE void store_rounded_row(u16* to, const Fragment (&rounded)[PARTS], int row, int width) {
  UNROLL for (int i = 0; i < 2 * PARTS; ++i) {
    u32 words[4];
    UNROLL for (int j = 0; j < 4; ++j) words[j] = rounded[i / 2][i % 2 * 8 + 2 * j + row];
    const int column = 32 * i + lane_index() % 4 * 8;
    st_global_v4_if(to + column, transpose_quad(words), column < width);
  }
}
