// Stores a warp's 16 rows of a tile of halves in global memory.
#pragma once
#include "ptx/ldmatrix.cuh"

// Where the warp's first row goes, the elements between rows, and how many rows and columns exist. The last two may
// exceed the tile's, or be negative. Rows are aligned, whole vectors.
struct Place { u16* first; i64 stride; int rows, columns; };

constexpr u32 WARP_SCRATCH_BYTES = 1024;

// A fragment holds a row in pieces of 16 bytes. Passing it through `scratch` in shared memory, 32 columns at a time,
// lets the stores fill whole sectors.
DEVICE void store_through(u32 scratch, const Fragment& tile, const Place& to) {
  const int lane = opaque(lane_index());
  const auto swizzled = [&](int row, int vector) { return scratch + 64 * row + 16 * (vector ^ row / 2 % 4); };
  uint4 lines[4];
  UNROLL for (int part = 0; part < 2; ++part) {
    __syncwarp();
    UNROLL for (int k = 0; k < 2; ++k) stmatrix_x4(tile + 8 * part + 4 * k, swizzled(lane % 16, 2 * k + lane / 16));
    __syncwarp();
    UNROLL for (int half = 0; half < 2; ++half)
      lines[2 * part + half] = ld_shared_v4(swizzled(lane / 4 + 8 * half, lane % 4));
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + 8 * (i % 2), column = 8 * (lane % 4) + 32 * (i / 2);
    if (row < to.rows && column < to.columns) *reinterpret_cast<uint4*>(to.first + row * to.stride + column) = lines[i];
  }
}
