// A consumer warpgroup's ROW_BLOCKS blocks of 64 rows of a tile, on the tensor cores. If MN_MAJOR, the sum runs down
// the rows of both operands' shared-memory tiles, and otherwise along them.
#pragma once
#include "ptx/wgmma.cuh"

constexpr int ROW_BLOCKS = TILE_M / (CONSUMERS / 2);

// The names of an asm statement's operands, ten at a time.
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define THIRTY_TWO(d, i) EIGHT("+f", d, i), EIGHT("+f", d, i + 8), EIGHT("+f", d, i + 16), EIGHT("+f", d, i + 24)
#define WGMMA_OF_WIDTH(n, operands, ...)                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." HALF "." HALF " {" TEN() TEN(1) TEN(2) operands \
               ";" : __VA_ARGS__ : "l"(a), "l"(b), "n"(MN_MAJOR))

// Starts the 64×TILE_N×16 product d += a·bᵀ, from the operands' descriptors.
DEVICE void wgmma_step(float (&d)[TILE_N / 2], u64 a, u64 b) {
#if TILE_N == 64
  WGMMA_OF_WIDTH(64, "%30, %31}, %32, %33, 1, 1, 1, %34, %34", THIRTY_TWO(d, 0));
#elif TILE_N == 128
  WGMMA_OF_WIDTH(128, TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, %64, %65, 1, 1, 1, %66, %66",
                 THIRTY_TWO(d, 0), THIRTY_TWO(d, 32));
#else
  WGMMA_OF_WIDTH(256, TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
                 "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1, 1, 1, %130, %130",
                 THIRTY_TWO(d, 0), THIRTY_TWO(d, 32), THIRTY_TWO(d, 64), THIRTY_TWO(d, 96));
#endif
}

struct Sums {
  float d[ROW_BLOCKS][TILE_N / 2] = {};

  DEVICE void fence_operands() {
    UNROLL for (auto& block : d) UNROLL for (float& sum : block) asm volatile("" : "+f"(sum)::"memory");
  }

  // Starts adding 64 terms, as one group of wgmmas.
  DEVICE void add(u32 a, u32 b) {
    constexpr u32 LEADING = MN_MAJOR ? SMEM_TILE_BYTES : 1024;
    fence_operands();
    wgmma_fence();
    UNROLL for (int step = 0; step < 4; ++step)
      UNROLL for (int block = 0; block < ROW_BLOCKS; ++block)
        wgmma_step(d[block], smem_descriptor(a, block * SMEM_TILE_BYTES + k_stride(MN_MAJOR) * step, LEADING),
                   smem_descriptor(b, k_stride(MN_MAJOR) * step, LEADING));
    wgmma_commit();
  }

  DEVICE void complete() {
    wgmma_wait<0>();
    fence_operands();
  }
};
