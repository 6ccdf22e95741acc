// The register layout of a 64×64 tile, and ldmatrix and stmatrix, which move it from and to shared memory.
//
// A warpgroup holds the tile as 16 pairs of elements in each thread. Pair i lies in row 16·warp + lane/4 + 8·(i%2), at
// column 8·(i/2) + 2·(lane%4) and the next. wgmma's accumulator (two floats for each pair) and its A fragment (one
// packed word for each pair) share this order, so a result becomes an operand without leaving its thread.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

using Accumulator = float[32];
using Fragment = u32[16];

DEVICE int row_of_pair(int i) { return 16 * warp_in_warpgroup() + lane_index() / 4 + 8 * (i % 2); }
DEVICE int column_of_pair(int i) { return 8 * (i / 2) + 2 * (lane_index() % 4); }

// The address that this lane gives ldmatrix or stmatrix for columns 16·k to 16·k + 15 of a fragment.
DEVICE u32 matrix_address(u32 smem_tile, int k) {
  return smem_tile + swizzle_128b(16 * warp_in_warpgroup() + lane_index() % 16, 2 * k + lane_index() / 16);
}

DEVICE u32 matrix_address_trans(u32 smem_tile, int k) {
  const int lane = lane_index();
  return smem_tile + 16 * 128 * k + swizzle_128b(lane / 16 * 8 + lane % 8, 2 * warp_in_warpgroup() + lane / 8 % 2);
}

DEVICE void ldmatrix(Fragment& f, u32 smem_tile) {
  UNROLL for (int k = 0; k < 4; ++k)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[4 * k]), "=r"(f[4 * k + 1]), "=r"(f[4 * k + 2]), "=r"(f[4 * k + 3])
                 : "r"(matrix_address(smem_tile, k)) : "memory");
}

// The x4 forms move 16 columns of a fragment, which is four pairs for each thread.
DEVICE void ldmatrix_x4(u32* pairs, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(from) : "memory");
}

DEVICE void ldmatrix_x4_trans(u32* pairs, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(from) : "memory");
}

DEVICE void ldmatrix_trans(Fragment& f, u32 smem_tile) {
  UNROLL for (int k = 0; k < 4; ++k) ldmatrix_x4_trans(f + 4 * k, matrix_address_trans(smem_tile, k));
}

DEVICE void stmatrix_x4_trans(const u32* pairs, u32 to) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
               ::"r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(to) : "memory");
}

DEVICE void stmatrix_x4(const u32* pairs, u32 to) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               ::"r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(to) : "memory");
}

DEVICE void stmatrix_trans(const Fragment& f, u32 smem_tile) {
  UNROLL for (int k = 0; k < 4; ++k) stmatrix_x4_trans(f + 4 * k, matrix_address_trans(smem_tile, k));
}

DEVICE void stmatrix(const Fragment& f, u32 smem_tile) {
  UNROLL for (int k = 0; k < 4; ++k) stmatrix_x4(f + 4 * k, matrix_address(smem_tile, k));
}
