// mma.sync: a warp's matrix product on the tensor cores, with all operands in registers.
#pragma once
#include "ptx/math.cuh"

#define MMA_SYNC(shape, types)                                                                                      \
  asm("mma.sync.aligned." shape ".row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "         \
      "{%0, %1, %2, %3};"                                                                                           \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]),     \
          "r"(b[1]))

// d += a·b, where `a` is 16×16 and `b` is 16×8.
DEVICE void mma_m16n8k16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) { MMA_SYNC("m16n8k16", HALF "." HALF); }
DEVICE void mma_m16n8k16_fp16(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) { MMA_SYNC("m16n8k16", "f16.f16"); }

// The same for 32 terms of FP8, from sm_89 on. An operand that is not e5m2 is e4m3.
template <bool A_IS_E5M2, bool B_IS_E5M2>
DEVICE void mma_m16n8k32(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (A_IS_E5M2 && B_IS_E5M2) MMA_SYNC("m16n8k32", "e5m2.e5m2");
  else if constexpr (A_IS_E5M2) MMA_SYNC("m16n8k32", "e5m2.e4m3");
  else if constexpr (B_IS_E5M2) MMA_SYNC("m16n8k32", "e4m3.e5m2");
  else MMA_SYNC("m16n8k32", "e4m3.e4m3");
}
