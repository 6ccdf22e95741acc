// The frame of both convolution kernels, which are persistent and warp-specialised.
//
// PRODUCERS warpgroups take turns to fill a ring of stages, and run ahead into the next tile. A stage holds a block of
// 64 terms of a tile's sums: first the images' side, which gather.cuh collects, and then the other side, which TMA
// loads. In a pointwise convolution the images are a plain matrix, and one warp loads both sides by TMA.
#pragma once
#include "conv2d/sm90/gather.cuh"
#include "conv2d/sm90/sums.cuh"
#include "ptx/tma.cuh"

constexpr int THREADS = CONSUMERS + 128 * PRODUCERS;
constexpr u32 IMAGES_BYTES = TILE_M * 128, STAGE_BYTES = IMAGES_BYTES + TILE_N * 128;
constexpr u32 RING_BYTES = STAGES * STAGE_BYTES, BARRIERS_START = SHARED_BYTES - 16 * STAGES;
static_assert(RING_BYTES <= BARRIERS_START, "the route declares too little shared memory");

// A stage is full when the bytes of TMA and of every gathering thread have arrived, and empty when every consumer warp
// has finished with it.
struct Ring {
  u32 start, index = 0, phase = 0;

  DEVICE u32 stage() const { return start + index * STAGE_BYTES; }
  DEVICE u32 full_barrier() const { return start + BARRIERS_START + 16 * index; }
  DEVICE u32 empty_barrier() const { return full_barrier() + 8; }
  DEVICE void advance() { if (++index == STAGES) index = 0, phase ^= 1; }
};

// Takes this thread block through its share of `count` tiles. A `Job` has these members:
//
//   tile_at(index)                       the tile, with its count of `blocks`, which is at least 1
//   aim(tile)                            prepares a gathering thread for a tile
//   gather(tile, block, stage)           starts that thread's copies
//   fetch(tile, block, stage, barrier)   announces and starts TMA's loads, in one thread
//   finish(tile, sums, row)              stores a consumer warp's sums, which start at that row of the tile
template <typename Job>
DEVICE void run_tiles(Job& job, u32 shared, u32 count, bool is_pointwise) {
  Ring ring{shared};
  if (threadIdx.x < STAGES) {
    mbarrier_init(ring.full_barrier() + 16 * threadIdx.x, is_pointwise ? 1 : 1 + 128);
    mbarrier_init(ring.empty_barrier() + 16 * threadIdx.x, CONSUMERS / 32);
    fence_mbarrier_init();
  }
  sync_block();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the compiler then knows that branches on it are uniform
  if (warp >= CONSUMERS / 32) {
    if (is_pointwise && warp != CONSUMERS / 32) return;
    u32 turn = warp / 4;
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
      const auto tile = job.tile_at(index);
      if (!is_pointwise) job.aim(tile);
      _Pragma("unroll 1") for (int block = 0; block < tile.blocks; ++block, ring.advance()) {
        if (!is_pointwise && turn++ % PRODUCERS) continue;
        mbarrier_wait(ring.empty_barrier(), ring.phase ^ 1);  // this passes at once while the ring is first filled
        if (warp % 4 == 0 && elect_one_sync()) job.fetch(tile, block, ring.stage(), ring.full_barrier());
        __syncwarp();
        if (!is_pointwise) job.gather(tile, block, ring.stage()), mbarrier_arrive_after_cp_async(ring.full_barrier());
      }
    }
    cp_async_wait_all();
  } else {
    const int first_row = warp / 4 * ROW_BLOCKS * 64;
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
      const auto tile = job.tile_at(index);
      Sums sums;
      u32 previous = 0;
      _Pragma("unroll 1") for (int block = 0; block < tile.blocks; ++block, ring.advance()) {
        mbarrier_wait(ring.full_barrier(), ring.phase);
        if (!is_pointwise) fence_proxy_async();  // cp.async wrote through the generic proxy
        sums.add(ring.stage() + first_row * 128, ring.stage() + IMAGES_BYTES);
        wgmma_wait<1>();
        if (block) mbarrier_arrive_warp<1, false>(previous);
        previous = ring.empty_barrier();
      }
      sums.complete();
      mbarrier_arrive_warp<1, false>(previous);
      job.finish(tile, sums, first_row + warp % 4 * 16);
    }
    tma_store_wait();
  }
}
