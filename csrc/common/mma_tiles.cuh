// What kernels built on mma.sync and cp.async share. A warp works in "squares" of 16×16 elements, which it reads from
// the swizzled 64×64 tiles of ptx/memory.cuh.
//
// A thread has four pairs of a square. Pair i lies in row lane/4 + 8·(i%2), at column 8·(i/2) + 2·(lane%4) and the
// next. A result has that order, and so has a left operand.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/mma.cuh"

DEVICE int row_in_square(int pair) { return lane_index() / 4 + 8 * (pair % 2); }

// d += a·b for 8 columns, which are four floats of `d` and two words of `b`.
DEVICE void multiply_half(float* d, const u32* a, const u32* b) {
  float sum[4] = {d[0], d[1], d[2], d[3]};
  mma_m16n8k16(sum, {a[0], a[1], a[2], a[3]}, {b[0], b[1]});
  UNROLL for (int i = 0; i < 4; ++i) d[i] = sum[i];
}

DEVICE void multiply_square(float* d, const u32* a, const u32* b) {
  multiply_half(d, a, b), multiply_half(d + 4, a, b + 2);
}

// A lane's address for square (row, column) of a tile. ldmatrix takes the square's quarters in one of two orders.
DEVICE u32 quarters_down(u32 smem_tile, int row, int column) {
  return smem_tile + 16 * 128 * row + (swizzle_128b(lane_index() % 16, lane_index() / 16) ^ 32 * column);
}

DEVICE u32 quarters_across(u32 smem_tile, int row, int column) {
  const int lane = lane_index();
  return smem_tile + 16 * 128 * row + (swizzle_128b(lane / 16 * 8 + lane % 8, lane / 8 % 2) ^ 32 * column);
}

// These load a square, or its transpose, as the left or the right operand of `multiply_square`.
DEVICE void load_left(u32* a, u32 tile, int row, int column) { ldmatrix_x4(a, quarters_down(tile, row, column)); }

DEVICE void load_left_transposed(u32* a, u32 tile, int row, int column) {
  ldmatrix_x4_trans(a, quarters_across(tile, row, column));
}

DEVICE void load_right(u32* b, u32 tile, int row, int column) {
  ldmatrix_x4_trans(b, quarters_down(tile, row, column));
}

DEVICE void load_right_transposed(u32* b, u32 tile, int row, int column) {
  ldmatrix_x4(b, quarters_across(tile, row, column));
}

// A tensor's address, and its strides between batch rows, tokens and heads.
struct Operand {
  const u16* data;
  i64 row, token, head;
  DEVICE const u16* at(int in_batch, int in_row, int of_head) const {
    return data + (in_batch * row + in_row * token + of_head * head);
  }
};

// A kernel's parameters for one operand, and the Operand that they make.
#define OPERAND(name) const u16* name##_data, i64 name##_row, i64 name##_token, i64 name##_head
#define OF(name) Operand{name##_data, name##_row, name##_token, name##_head}

// Where a tile lies in global memory, and how many of its rows and columns exist. Rows are aligned, whole vectors.
struct TileSource { const u16* first; i64 stride; int rows, columns; };

// A thread's share of the 128 threads' copies of a tile, and of others that lie at a distance from it.
struct TileCopier {
  const u16* own;
  i64 stride;
  int rows, columns;

  DEVICE explicit TileCopier(const TileSource& from) : stride(from.stride), columns(from.columns) {
    const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    own = from.first + row * stride + column, rows = from.rows - row;
  }

  // Keeps the address in registers. The compiler would add up its terms again for each tile.
  DEVICE void hold() { asm volatile("" : "+l"(own)); }

  // Starts the copy, from column `first` on. What does not exist becomes zeros.
  DEVICE void request(u32 smem_tile, i64 distance = 0, int first = 0) const {
    const u32 to = smem_tile + swizzle_128b(threadIdx.x / 8, threadIdx.x % 8);
    const int present = first + int(threadIdx.x % 8 * 8) < columns ? rows : 0;
    const u16* at = own + (distance + first);
    UNROLL for (int i = 0; i < 64; i += 16, at += 16 * stride)
      cp_async_16(to + 128 * i, at, i < present);
  }
};

DEVICE void request_tile(u32 smem_tile, const TileSource& from) { TileCopier(from).request(smem_tile); }

// Adds up each of COUNT terms over COUNT lanes that are APART apart. The lane at place i among them gets sum i.
template <int APART, int COUNT>
DEVICE float sum_and_deal(float (&terms)[COUNT]) {
  UNROLL for (int half = COUNT / 2; half > 0; half /= 2) {
    const bool is_upper = lane_index() & APART * half;
    UNROLL for (int i = 0; i < COUNT / 2; ++i) {
      if (i >= half) continue;
      const float kept = is_upper ? terms[i + half] : terms[i], sent = is_upper ? terms[i] : terms[i + half];
      terms[i] = kept + __shfl_xor_sync(~0u, sent, APART * half);
    }
  }
  return terms[0];
}

// Transposes the 4×4 words of each four neighbouring lanes. Four pairs of one row become a vector of 8 columns.
DEVICE uint4 transpose_quad(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = lane_index() & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = __shfl_xor_sync(~0u, is_upper ? words[i] : words[i | bit], bit);
      words[i] = is_upper ? received : words[i], words[i | bit] = is_upper ? words[i | bit] : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}
