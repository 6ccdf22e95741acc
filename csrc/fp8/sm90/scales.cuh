// The scales that travel with each stage of product.cu, and the warp that fetches them.
//
// They come by cp.async, one float at a time, so they may have any strides and a group may start at any row. TMA would
// need 16-byte alignment. Only the generic proxy touches them, so no proxy fence is needed.
#pragma once
#include "ptx/cp_async.cuh"

// These values must match those of fp8/routes.py.
enum Mode { A_E5M2 = 1, B_E5M2 = 2, WIDE_BIAS = 4, B_SCALE_LAST = 8 };

// The scale of a matrix's row r and block j is start[matrix·step + (r >> shift)·stride + j·unit].
struct Scales {
  const float* start;
  i64 step, stride, unit;
  int shift;

  DEVICE const float* of(int matrix, int row) const { return start + matrix * step + (row >> shift) * stride; }
};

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

  DEVICE ScaleLoader(const Scales& scales, int matrix, int first, int rows)
      : from(scales.of(matrix, first + lane_index() * EVERY)), turn((32 >> scales.shift) * scales.stride),
        unit(scales.unit), rows(rows - lane_index() * EVERY) {
    static_assert(TURNS == 1 || EVERY == 1, "a later turn takes the scales of single rows");
  }

  DEVICE void load_next(float* to) {
    UNROLL for (int i = 0; i < TURNS; ++i)
      if (32 * i < rows) cp_async_4(to + 32 * i + lane_index(), from + i * turn);
    from += unit;
  }
};
