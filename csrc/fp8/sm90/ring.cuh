// The shared memory of product.cu, and a warp's position in its ring of stages. Each stage has three barriers:
//
//   full      TMA and the 32 lanes of the warp that fetches the scales have delivered
//   empty     every consumer warp of the cluster has finished with the values
//   read      every consumer thread of this block has read the scales. They do so while their wgmmas run.
#pragma once
#include "fp8/sm90/scales.cuh"
#include "ptx/mbarrier.cuh"

constexpr u32 A_BYTES = TILE_M * 128, K_BLOCK_BYTES = A_BYTES + TILE_N * 128, STAGE_BYTES = K_BLOCKS * K_BLOCK_BYTES;

struct Shared {
  char stages[STAGES][STAGE_BYTES];
  char out[CONSUMERS / 32 * OUT_BUFFERS * 16 * 128 + 16];  // an array may not be empty
  StageScales scales[STAGES];
  u64 barriers[STAGES][4];  // nothing arrives at the fourth, so a wait for the phase before its first always passes
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the route declares too little shared memory");

struct Ring {
  Shared& shared;
  u32 index = 0, phase = 0;

  DEVICE u32 stage() const { return shared_address(shared.stages) + index * STAGE_BYTES; }
  DEVICE StageScales& scales() const { return shared.scales[index]; }
  DEVICE u32 full() const { return shared_address(shared.barriers) + index * 32; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 read() const { return full() + 16; }
  DEVICE void advance() { if (++index == STAGES) index = 0, phase ^= 1; }

  // Of this position's stage.
  DEVICE void init_barriers() const {
    mbarrier_init(full(), 1 + 32), mbarrier_init(empty(), CONSUMERS / 32 * CLUSTER);
    mbarrier_init(read(), CONSUMERS), mbarrier_init(full() + 24, 1);
  }

  // A branch on `is_needed` would keep ptxas from asking the barrier early, among the FMAs before this.
  DEVICE void wait_until_full(bool is_needed = true) const {
    mbarrier_wait(is_needed ? full() : full() + 24, is_needed ? phase : 1);
  }

  DEVICE void has_read() const { mbarrier_arrive_unfenced(read()); }

  // These pass at once in the first round.
  DEVICE void wait_until_empty() const { mbarrier_wait(empty(), phase ^ 1); }
  DEVICE void wait_until_read() const { mbarrier_wait(read(), phase ^ 1); }
};
