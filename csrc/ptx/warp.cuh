// A thread's place in its warp and warpgroup (four warps), and instructions that act on a whole warp.
#pragma once
#include "common/base.cuh"

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_in_warpgroup() { return threadIdx.x / 32 % 4; }

// Returns `value` through a shuffle that the optimiser cannot see through, so that it neither moves nor repeats the
// work that depends on it. The whole warp must call it. ptxas does see through it if all lanes have the same value.
DEVICE int opaque(int value) { return __shfl_sync(~0u, value, threadIdx.x); }

// Returns true in exactly one lane of the warp.
DEVICE bool elect_one_sync() {
  u32 one;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}" : "=r"(one));
  return one;
}

// These raise or lower the warpgroup's registers to COUNT for each thread.
template <int COUNT>
DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
