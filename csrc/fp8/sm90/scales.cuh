// The scales that travel with each stage of product.cu, and the warp that fetches them.
//
// They come by cp.async, one float at a time, so they may have any strides and a group may start at any row. TMA would
// need 16-byte alignment. Only the generic proxy touches them, so no proxy fence is needed.
#pragma once
#include "fp8/problem.cuh"
#include "ptx/cp_async.cuh"

// SEGMENT adjacent columns of a tile share a scale of b.
constexpr int SEGMENTS = TILE_N / SEGMENT;
// TERMS terms share a scale, so a k-block is one block of scales, or four with MX scales.
constexpr int PIECES = 128 / TERMS, SCALED_BLOCKS = K_BLOCKS * PIECES;
static_assert(K_BLOCKS == 1 || PIECES == 1, "the mainloop adds either whole k-blocks or the pieces of one");

struct alignas(16) StageScales {
  int4 tile;  // its row, column, group and rows, which saves the consumers the scheduler's divisions
  float a[SCALED_BLOCKS][TILE_M];
  float b[SCALED_BLOCKS][(SEGMENTS + 3) / 4 * 4];
};

// Copies COUNT scales for each block, which are those of every EVERY-th row of one operand's tile. Those past the
// edge are left as they are, since they meet only sums that are never stored. If rows share a scale and there are
// more than 32 to copy, the tile must lie within one block.
template <int COUNT, int EVERY>
struct ScaleLoader {
  static constexpr int TURNS = (COUNT + 31) / 32;
  const float* from;
  i64 turn, unit;
  int rows;
  bool in_vectors;  // one copy of 16 bytes in each lane takes them all

  DEVICE ScaleLoader(const Scales& scales, int matrix, int first, int rows)
      : from(scales.of(matrix, first + lane_index() * EVERY)), turn((32 >> scales.shift) * scales.stride),
        unit(scales.unit), rows(rows - lane_index() * EVERY) {
    const u64 bytes = reinterpret_cast<u64>(scales.of(matrix, first)) | 4 * unit | 4 * rows;
    in_vectors = TURNS > 1 && scales.stride == 1 && scales.shift == 0 && bytes % 16 == 0;
    if (in_vectors) from += 3 * lane_index(), this->rows -= 3 * lane_index();
    static_assert(TURNS == 1 || EVERY == 1, "a later turn takes the scales of single rows");
  }

  DEVICE void load_next(float* to) {
    if (!in_vectors) {
      UNROLL for (int i = 0; i < TURNS; ++i)
        if (32 * i < rows) cp_async_4(to + 32 * i + lane_index(), from + i * turn);
    } else if (rows > 0) {
      cp_async_16(shared_address(to + 4 * lane_index()), from, true);
    }
    from += unit;
  }
};
