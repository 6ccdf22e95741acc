// mbarriers, and synchronisation of a warp, a thread block and a cluster.
//
// TMA and wgmma reach shared memory through the async proxy, and all other instructions through the generic proxy. A
// barrier alone does not order the two: a TMA load can overwrite a tile that an earlier ldmatrix has yet to read, and
// wgmma can miss an earlier store. So the helpers that hand a buffer over start with a proxy fence, and kernels use no
// barrier of their own. A helper that leaves the fence out says when that is safe.
//
// Where both sides of a buffer use the generic proxy, every thread arrives for itself. compute-sanitizer's racecheck
// does not follow an order that passes through __syncwarp and then another lane's arrival, and would report a race.
#pragma once
#include "common/base.cuh"

DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders this thread's accesses to global memory before those that TMA makes later.
DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DEVICE void sync_block() {
  fence_proxy_async();
  __syncthreads();
}

// Keeps two warps in step. It orders nothing that TMA or wgmma touches.
DEVICE void sync_two_warps(int name) { asm volatile("bar.sync %0, 64;" ::"r"(name) : "memory"); }

// Two warpgroups meet at the barrier `name`, and only one of them waits. This orders their work, not their accesses.
DEVICE void wait_for_turn(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }
DEVICE void pass_turn(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }

// Synchronises a warp, so that one lane can then arrive or start a TMA store on behalf of all.
DEVICE void sync_warp() {
  fence_proxy_async();
  __syncwarp();
}

// The same as `sync_block`, but one warp only arrives. The others see its writes, and it need not wait for theirs.
DEVICE void sync_block_but(int warp) {
  sync_warp();
  asm volatile("{\n.reg .pred p;\nsetp.eq.s32 p, %0, %1;\n@p bar.arrive 0, %2;\n@!p bar.sync 0, %2;\n}"
               ::"r"(threadIdx.x / 32), "r"(warp), "r"(blockDim.x) : "memory");
}

// For a kernel that uses neither TMA nor wgmma.
DEVICE void sync_block_unfenced() { __syncthreads(); }

// Orders a warpgroup's accesses to a buffer that neither TMA nor wgmma touches. `name` is from 1 to 15, and differs
// between warpgroups.
DEVICE void sync_warpgroup_unfenced(int name) { asm volatile("bar.sync %0, 128;" ::"r"(name) : "memory"); }

DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Use this only if the thread made no generic-proxy access to the buffer, or has already fenced those that it made.
DEVICE void mbarrier_arrive_unfenced(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_arrive(u32 barrier) {
  fence_proxy_async();
  mbarrier_arrive_unfenced(barrier);
}

// Arrives once for the whole warp, which accessed the buffer through wgmma alone or not at all.
DEVICE void mbarrier_arrive_warp_unfenced(u32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) mbarrier_arrive_unfenced(barrier);
}

// Arrives, and waits for the phase that the arrival counts towards. It is for a kernel that uses neither TMA nor wgmma.
DEVICE void mbarrier_arrive_and_wait_unfenced(u32 barrier) {
  u64 phase;
  u32 complete;
  asm volatile("mbarrier.arrive.shared::cta.b64 %0, [%1];" : "=l"(phase) : "r"(barrier) : "memory");
  do {
#if __CUDA_ARCH__ >= 900
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.shared::cta.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
                 : "=r"(complete) : "r"(barrier), "l"(phase) : "memory");
#else
    asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.shared::cta.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
                 : "=r"(complete) : "r"(barrier), "l"(phase) : "memory");
#endif
  } while (!complete);
  __syncwarp();
}

// Arrives when this thread's earlier cp.async copies have completed. The barrier's count must include this arrival.
DEVICE void mbarrier_arrive_after_cp_async(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// The producer arrives at a full barrier, which then also waits for TMA to deliver `bytes`.
DEVICE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once for the whole warp, at this barrier in each of the cluster's BLOCKS thread blocks. GENERIC may be false
// only if the warp accessed the buffer through wgmma alone.
template <int BLOCKS = 1, bool GENERIC = true>
DEVICE void mbarrier_arrive_warp(u32 barrier) {
  if (GENERIC) sync_warp();
  const int lane = threadIdx.x % 32;
  if (lane >= BLOCKS) return;
  if (BLOCKS == 1) return mbarrier_arrive_unfenced(barrier);
  asm volatile(
      "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(barrier), "r"(lane) : "memory");
}

DEVICE void mbarrier_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits until the barrier has completed phase number `phase`, counted from 0. Only the parity is compared.
DEVICE void mbarrier_wait(u32 barrier, u32 phase) {
  asm volatile(
      "{\n.reg .pred complete;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 complete, [%0], %1;\n"
      "@!complete bra again;\n}" ::"r"(barrier), "r"(phase & 1) : "memory");
}

// Returns whether the barrier has completed that phase, to the whole warp, without waiting.
DEVICE bool mbarrier_test(u32 barrier, u32 phase) {
  u32 complete;
  asm volatile(
      "{\n.reg .pred complete;\nmbarrier.test_wait.parity.shared::cta.b64 complete, [%1], %2;\n"
      "selp.b32 %0, 1, 0, complete;\n}" : "=r"(complete) : "r"(barrier), "r"(phase & 1) : "memory");
  return __all_sync(~0u, complete);
}

// Returns the address that a shared-memory address has in the cluster's thread block number `rank`.
DEVICE u32 mapa(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrives once for the whole warp, at a barrier whose address is from `mapa`.
DEVICE void mbarrier_arrive_remote(u32 barrier) {
  sync_warp();
  if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Stores four floats in another thread block, where they count towards the transaction that `barrier` expects.
DEVICE void st_async_v4(u32 to, const float* values, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier) : "memory");
}

// `mbarrier_wait`, for a barrier that another thread block of the cluster completes.
DEVICE void mbarrier_wait_cluster(u32 barrier, u32 phase) {
  asm volatile(
      "{\n.reg .pred complete;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 complete, [%0], %1;\n"
      "@!complete bra again;\n}" ::"r"(barrier), "r"(phase & 1) : "memory");
}

// Makes this thread's `mbarrier_init` visible to the cluster, once `cluster_sync_relaxed` has followed it.
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Waits for every thread of the cluster. The arrival is relaxed, so it publishes no other writes.
DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}
