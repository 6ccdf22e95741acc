// The Tensor Memory Accelerator (TMA): asynchronous copies between global and shared memory by cp.async.bulk.
#pragma once
#include "common/base.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };
struct Coordinates { int axis[5]; };

// Loads one box of a 5-D tensor map. Its bytes count towards the transaction that `barrier` expects.
DEVICE void tma_load(u32 smem_tile, const TensorMap& map, const Coordinates& at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(smem_tile), "l"(&map), "r"(barrier),
      "r"(at.axis[0]), "r"(at.axis[1]), "r"(at.axis[2]), "r"(at.axis[3]), "r"(at.axis[4]) : "memory");
}

// The same for a box that nothing reads again, so that it does not push other lines out of L2.
DEVICE void tma_load_evict_first(u32 smem_tile, const TensorMap& map, const Coordinates& at, u32 barrier) {
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], policy;\n}" ::"r"(smem_tile), "l"(&map), "r"(barrier),
      "r"(at.axis[0]), "r"(at.axis[1]), "r"(at.axis[2]), "r"(at.axis[3]), "r"(at.axis[4]) : "memory");
}

#define TMA_LOAD_3D(modifiers, operands)                                                                \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers  \
               " [%0], [%1, {%3, %4, %5}], [%2]" operands ";" ::"r"(to), "l"(&map), "r"(barrier),       \
               "r"(x), "r"(y), "r"(z), "h"(receivers), "l"(policy) : "memory")

// Loads one box of a 3-D tensor map, and multicasts it to the first BLOCKS thread blocks of the cluster.
// An explicit evict_normal policy is slower than no cache hint, so there are separate forms without a hint.
template <int BLOCKS>
DEVICE void tma_load_3d(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier, bool evict_first) {
  const u16 receivers = (1 << BLOCKS) - 1;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if (BLOCKS > 1 && evict_first) TMA_LOAD_3D(".multicast::cluster.L2::cache_hint", ", %6, %7");
  else if (BLOCKS > 1) TMA_LOAD_3D(".multicast::cluster", ", %6");
  else if (evict_first) TMA_LOAD_3D(".L2::cache_hint", ", %7");
  else TMA_LOAD_3D("", "");
}

// Stores one box of a 5-D tensor map, and commits it as a bulk group of its own. `tma_store_3d` does the same in 3-D.
DEVICE void tma_store(u32 smem_tile, const TensorMap& map, const Coordinates& at) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(smem_tile), "l"(&map),
      "r"(at.axis[0]), "r"(at.axis[1]), "r"(at.axis[2]), "r"(at.axis[3]), "r"(at.axis[4]) : "memory");
}

DEVICE void tma_store_3d(u32 from, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(from), "l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}

// Waits until all but PENDING of this thread's TMA stores have read their source, which may then be overwritten.
template <int PENDING = 0>
DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

DEVICE void tma_prefetch_l2(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

DEVICE void tma_prefetch_l2(const TensorMap& map, const Coordinates& at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at.axis[0]), "r"(at.axis[1]), "r"(at.axis[2]), "r"(at.axis[3]), "r"(at.axis[4]) : "memory");
}

DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
