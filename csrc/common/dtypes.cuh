// Loads and stores for tensors whose dtype is given at run time by a dtype code.
#pragma once
#include "ptx/math.cuh"

enum DtypeCode { ABSENT, FP32, BFLOAT16, FLOAT16 };

// The host packs a two-bit code for each tensor into `flags`. DT_DTYPE and its like are their bit positions.
DEVICE DtypeCode dtype_code(int flags, int position) { return DtypeCode(flags >> position & 3); }

// One element of a tensor whose dtype is known only at run time. The constructor starts the load, and nothing waits for
// it until `value` is called. An absent tensor reads as 0.
struct LazyLoad {
  DtypeCode dtype;
  u32 bits = 0;
  LazyLoad() = default;
  DEVICE LazyLoad(const void* tensor, DtypeCode dtype, i64 at) : dtype(dtype) {
    asm volatile(
        "{\n.reg .pred single, half;\nsetp.eq.s32 single, %2, 1;\nsetp.gt.s32 half, %2, 1;\n"
        "@single ld.global.nc.u32 %0, [%1];\n@half ld.global.nc.u16 %0, [%1];\n}"
        : "+r"(bits) : "l"(static_cast<const char*>(tensor) + at * (dtype == FP32 ? 4 : 2)), "r"(int(dtype)));
  }
  DEVICE float value() const {
    float value;
    asm("{\n.reg .pred is_bf16, is_fp16;\n.reg .b16 low, high;\n"
        "setp.eq.s32 is_bf16, %2, 2;\nsetp.eq.s32 is_fp16, %2, 3;\n"
        "mov.b32 %0, %1;\nmov.b32 {low, high}, %1;\n@is_bf16 shl.b32 %0, %1, 16;\n@is_fp16 cvt.f32.f16 %0, low;\n}"
        : "=&f"(value) : "r"(bits), "r"(int(dtype)));
    return value;
  }
};

DEVICE void store_any(void* tensor, DtypeCode dtype, i64 at, float value) {
  if (dtype == FP32) static_cast<float*>(tensor)[at] = value;
  else static_cast<u16*>(tensor)[at] = u16(pack(value, 0.f, dtype == BFLOAT16));
}
