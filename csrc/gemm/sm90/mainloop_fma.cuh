// The mainloop of gemm.cu for exact float32: one FMA for each value of k, in ascending order, on the CUDA cores.
//
// The consumers form a THREADS_M × THREADS_N grid, which is repeated over the tile. A warp covers 4 × 8 of that grid,
// so each of its 16-byte reads touches at most 8 lines, which the swizzle puts in different banks.
#pragma once

struct Mainloop {
  static constexpr int THREADS_M = CONSUMERS / THREADS_N, ROWS = TILE_M / THREADS_M, COLUMNS = TILE_N / THREADS_N;
  static constexpr int IN_FLIGHT = 0;
  static constexpr bool GENERIC_READS = true;
  static_assert(ROWS * THREADS_M == TILE_M && COLUMNS * THREADS_N == TILE_N,
      "the grid of threads must divide the tile");
  static_assert(THREADS_M % 8 == 0 || ROWS == 1, "all rows of a thread must have the same swizzle");
  float d[ROWS * COLUMNS] = {};

  DEVICE static int own_row() { return threadIdx.x / (4 * THREADS_N) * 4 + threadIdx.x / 8 % 4; }
  DEVICE static int own_column() { return threadIdx.x / 32 % (THREADS_N / 8) * 8 + threadIdx.x % 8; }

  DEVICE static Run<float, 4> read(u32 address) { return *(const Run<float, 4>*)__cvta_shared_to_generic(address); }

  DEVICE void add(u32 stage, u32) {
    // The loop is unrolled as far as the instruction cache allows.
    constexpr int TOGETHER = ROWS * COLUMNS > 64 ? 2 : ROWS * COLUMNS > 8 ? 8 : 8 * K_BLOCKS;
#pragma unroll TOGETHER
    for (int vector = 0; vector < 8 * K_BLOCKS; ++vector) {
      const u32 block = stage + vector / 8 * K_BLOCK_BYTES;
      const u32 a_first = block + swizzle_128b(own_row(), vector % 8);
      const u32 b_first = block + A_BYTES + swizzle_128b(own_column(), vector % 8);
      Run<float, 4> a[ROWS];
      UNROLL for (int i = 0; i < ROWS; ++i) a[i] = read(a_first + i * THREADS_M * 128);
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        const Run<float, 4> b = read(b_first + j * THREADS_N * 128);
        UNROLL for (int t = 0; t < 4; ++t)
          UNROLL for (int i = 0; i < ROWS; ++i) d[i * COLUMNS + j] = __fmaf_rn(a[i].at[t], b.at[t], d[i * COLUMNS + j]);
      }
    }
  }

  DEVICE void complete() {}

  DEVICE void finish(const Problem& p, const Tile& tile, const TensorMap&, u32, int) {
    for_pieces<COLUMNS>(d, [&](int i, float (&v)[COLUMNS]) {
      const auto place = [=](int j) { return Place{own_row() + i * THREADS_M, own_column() + j * THREADS_N}; };
      apply_epilogue<1>(v, p, tile, place);
      store<1>(v, p, tile, place);
    });
  }
};
