// The two products of attention, for the 64 rows of a warpgroup.
//
// An operand in shared memory is cut into parts of 64 channels. A part holds all the operand's ROWS rows, 128 bytes
// each, with the 128-byte swizzle.
#pragma once
#include "attention/rows.cuh"
#include "ptx/wgmma.cuh"

DEVICE constexpr u32 part_bytes(int rows) { return rows * 128; }

template <typename Registers, int COUNT>
DEVICE void fence_operands(Registers (&all)[COUNT]) { UNROLL for (Registers& each : all) fence_operand(each); }

#define THIRTY_TWO(how, d) EIGHT(how, d, 0), EIGHT(how, d, 8), EIGHT(how, d, 16), EIGHT(how, d, 24)
#define WGMMA_N128(how, left, right, operands, ...)                                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." HALF "." HALF                                         \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "  \
               "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, "    \
               "%40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, "    \
               "%59, %60, %61, %62, %63}, " operands : THIRTY_TWO(how, left), THIRTY_TWO(how, right) : __VA_ARGS__)

// Starts and commits d = a·bᵀ, summed over the channels. `a` has A_ROWS rows, and `b` has 64 for each accumulator.
template <int A_ROWS, int COUNT>
DEVICE void start_scores(Accumulator (&d)[COUNT], u32 a, u32 b) {
  static_assert(COUNT <= 2, "a block has at most 128 rows");
  wgmma_fence();
  UNROLL for (int part = 0; part < PARTS; ++part)
    UNROLL for (int k = 0; k < 4; ++k) {
      const u64 left = smem_descriptor(a, part * part_bytes(A_ROWS) + 32 * k);
      const u64 right = smem_descriptor(b, part * part_bytes(64 * COUNT) + 32 * k);
      if constexpr (COUNT == 1) {
        WGMMA(part || k, d[0], "%33, %34, %32, 1, 1, 0, 0;", "l"(left), "l"(right));
      } else if (part || k) {
        WGMMA_N128("+f", d[0], d[1], "%64, %65, 1, 1, 1, 0, 0;", "l"(left), "l"(right));
      } else {
        WGMMA_N128("=f", d[0], d[1], "%64, %65, 0, 1, 1, 0, 0;", "l"(left), "l"(right));
      }
    }
  wgmma_commit();
}

// Starts and commits d += weights·b, summed over the rows of `b` in ascending order.
template <int COUNT>
DEVICE void start_weighted_sum(Accumulator (&d)[PARTS], Fragment (&weights)[COUNT], u32 b) {
  constexpr u32 PART = part_bytes(64 * COUNT);
  fence_operands(d), fence_operands(weights);
  wgmma_fence();
  UNROLL for (int k = 0; k < 4 * COUNT; ++k)
    UNROLL for (int part = 0; part < PARTS; part += 2) {
      const u32* a = weights[k / 4] + 4 * (k % 4);
      const u64 right = smem_descriptor(b, part * PART + k * k_stride(true), PART);
      if constexpr (PARTS == 1) {
        WGMMA_AS("+f", 1, d[0], "{%33, %34, %35, %36}, %37, %32, 1, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                 "r"(a[3]), "l"(right));
      } else {
        WGMMA_N128("+f", d[part], d[part + 1], "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;", "r"(a[0]), "r"(a[1]),
                   "r"(a[2]), "r"(a[3]), "l"(right));
      }
    }
  wgmma_commit();
}
