// A warp's product of 32 FP8 terms, for 64 rows by 32 columns. Sum [i][j] is the 16×8 tile at row 16·i and column 8·j.
//
// With WIDENS, the values become fp16 in registers, without loss, for a GPU whose code has no FP8 instructions.
#pragma once
#include "fp8/problem.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/mma.cuh"

using Sums = float[4][4][4];

// A row of a stage is 64 bytes. Two rows span the banks, so the swizzle changes with every second one.
DEVICE u32 swizzle_64b(int row, int vector) { return 64 * row + 16 * (vector ^ row / 2 % 4); }

// Four codes as two pairs of fp16: the even ones, and the odd ones. Both operands take that order, so their terms meet.
// e5m2 is the upper byte of fp16. e4m3 lies one bit lower, where it reads as 2^-8 of its value.
template <bool IS_E5M2>
DEVICE uint2 widened(u32 codes) {
  if (IS_E5M2) return {codes << 8 & 0xff00ff00, codes & 0xff00ff00};
  u32 sizes = codes & 0x7f7f7f7f;
  sizes |= (sizes + 0x01010101) & 0x80808080;  // 0x7f is NaN, and only it carries into the exponent's spare bit
  return {(sizes << 7 & 0x7f807f80) | (codes << 8 & 0x80008000), (sizes >> 1 & 0x7f807f80) | (codes & 0x80008000)};
}

struct Piece {
  u32 a[4][4], b[4][2];

  // `left` and `right` are the warp's first rows of a and b in a stage, and `index` is the piece's place there.
  DEVICE Piece(u32 left, u32 right, int index) {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < 4; ++i) ldmatrix_x4(a[i], left + swizzle_64b(16 * i + lane % 16, 2 * index + lane / 16));
    UNROLL for (int j = 0; j < 4; j += 2)
      ldmatrix_x4(b[j], right + swizzle_64b(8 * (j + lane / 16) + lane % 8, 2 * index + lane / 8 % 2));
  }

  // What a sum must be multiplied by.
  DEVICE static float unit(int mode) { return WIDENS ? (mode & A_E5M2 ? 1 : 256) * (mode & B_E5M2 ? 1 : 256) : 1; }

  // Tiles past the warp's `rows` are skipped, which is most of the work in decoding.
  template <bool LEFT_E5M2, bool RIGHT_E5M2>
  DEVICE void add_as(Sums& sums, int rows) const {
#if WIDENS
    uint2 right[4][2];
    UNROLL for (int j = 0; j < 8; ++j) right[j / 2][j % 2] = widened<RIGHT_E5M2>(b[j / 2][j % 2]);
#endif
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i > 0 && 16 * i >= rows) break;
#if WIDENS
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint2 upper = widened<LEFT_E5M2>(a[i][2 * half]), lower = widened<LEFT_E5M2>(a[i][2 * half + 1]);
        UNROLL for (int j = 0; j < 4; ++j)
          mma_m16n8k16_fp16(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, {right[j][half].x, right[j][half].y});
      }
#else
      UNROLL for (int j = 0; j < 4; ++j) mma_m16n8k32<LEFT_E5M2, RIGHT_E5M2>(sums[i][j], a[i], b[j]);
#endif
    }
  }

  DEVICE void add_to(Sums& sums, int rows, int mode) const {
    if (!(mode & (A_E5M2 | B_E5M2))) add_as<false, false>(sums, rows);
    else if (!(mode & B_E5M2)) add_as<true, false>(sums, rows);
    else if (!(mode & A_E5M2)) add_as<false, true>(sums, rows);
    else add_as<true, true>(sums, rows);
  }
};
