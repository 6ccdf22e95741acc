// Shared-memory addresses, plain loads and stores, and prefetches. A shared-memory address is a 32-bit offset.
#pragma once
#include "common/base.cuh"

// A shared-memory tile is 64 rows of 128 bytes, or 64×64 halves. It has the 128-byte swizzle that TMA and wgmma expect:
// the 16-byte vectors of each row are permuted by the low three bits of the row's index.
constexpr u32 SMEM_TILE_BYTES = 64 * 128;

DEVICE u32 swizzle_128b(u32 row, u32 vector) { return row * 128 + ((vector ^ (row & 7)) << 4); }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE uint4 ld_shared_v4(u32 from) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(from) : "memory");
  return v;
}

DEVICE void st_shared_v2(u32 to, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(x), "f"(y) : "memory");
}

DEVICE void st_shared_zero_v4(u32 to) { asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};" ::"r"(to) : "memory"); }

// Stores under a predicate, where the compiler would branch.
DEVICE void st_global_if(float* to, float value, bool condition) {
  asm volatile("{\n.reg .pred p;\nsetp.gt.s32 p, %2, 0;\n@p st.global.f32 [%0], %1;\n}"
               ::"l"(to), "f"(value), "r"(int(condition)));
}

DEVICE void st_global_v2_if(void* to, uint2 v, bool condition) {
  asm volatile("{\n.reg .pred p;\nsetp.gt.s32 p, %3, 0;\n@p st.global.v2.u32 [%0], {%1, %2};\n}"
               ::"l"(to), "r"(v.x), "r"(v.y), "r"(int(condition)));
}

DEVICE void st_global_v4_if(void* to, uint4 v, bool condition) {
  asm volatile("{\n.reg .pred p;\nsetp.gt.s32 p, %5, 0;\n@p st.global.v4.u32 [%0], {%1, %2, %3, %4};\n}"
               ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int(condition)));
}

DEVICE void prefetch_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

DEVICE float2 ld_shared_v2(u32 from) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from) : "memory");
  return v;
}
