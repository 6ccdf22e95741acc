// Approximate functions, and conversions to and from half precision. BF16 must be defined as 1, or as 0 for fp16.
#pragma once
#include "common/base.cuh"

#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

DEVICE float exp2_fast(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float log2_fast(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float reciprocal_fast(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float rsqrt_fast(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// These return NaN if either argument is NaN.
DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float from_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u32 pack(float low, float high, bool bf16 = BF16) {
  u32 pair;
  if (bf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Gives bf16's largest value where `pack` would give an infinity. A NaN stays one.
DEVICE u32 pack_bf16_satfinite(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 unpack(u32 pair, bool bf16 = BF16) {
  if (bf16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  return {from_fp16(u16(pair)), from_fp16(u16(pair >> 16))};
}

// Arithmetic on packed pairs.
DEVICE u32 neg_x2(u32 a) {
  asm("neg." HALF "x2 %0, %0;" : "+r"(a));
  return a;
}

DEVICE u32 add_x2(u32 a, u32 b) {
  asm("add.rn." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 mul_x2(u32 a, u32 b) {
  asm("mul.rn." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 fma_x2(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE u32 with_positive_zeros(u32 pair) { return add_x2(pair, 0); }
