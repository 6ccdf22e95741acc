// Flags in global memory, by which a thread block tells another that its earlier writes can be read.
#pragma once
#include "common/base.cuh"

// Sets each lane's flag, if it has one, after all that the warp has written.
DEVICE void raise_flags(u8* flag, bool exists) {
  __syncwarp();
  if (exists) asm volatile("st.release.gpu.global.u8 [%0], 1;" ::"l"(flag) : "memory");
}

// Waits until every lane's flag is set. The whole warp can then read what they stand for.
DEVICE void wait_for_flags(const u8* flag) {
  u32 is_set;
  do asm volatile("ld.acquire.gpu.global.u8 %0, [%1];" : "=r"(is_set) : "l"(flag) : "memory");
  while (!__all_sync(~0u, is_set));
  __syncwarp();
}
