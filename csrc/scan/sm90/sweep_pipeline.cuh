// What the warpgroups of sweep.cu share: the buffers and mbarriers in shared memory.
#pragma once
#include "common/store_tile.cuh"
#include "scan/sm90/sweep_item.cuh"

constexpr int QUEUED_ITEMS = 4, CONSUMERS = THREADS - 128, SCHEDULER_WARP = 3;
static_assert(STAGES <= SCHEDULER_WARP, "each stage has a warp of the producer");

struct Maps { const TensorMap &values, &keys, &queries, &gate, &out; };

constexpr u32 HALF_STAGE_BYTES = (CHAINS + STATE_TILES) * SMEM_TILE_BYTES;
constexpr u32 MIXED_AT = STAGES * 2 * HALF_STAGE_BYTES;
constexpr u32 SCRATCH_AT = MIXED_AT + (HAS_OUTPUT ? CHAINS * SMEM_TILE_BYTES : 0);
constexpr u32 DECAYS_AT = SCRATCH_AT + 4 * CHAINS * WARP_SCRATCH_BYTES;
constexpr u32 ITEMS_AT = DECAYS_AT + STAGES * CHAINS * sizeof(Decays);
constexpr u32 BARRIERS_AT = ITEMS_AT + QUEUED_ITEMS * sizeof(Item);
constexpr int BUFFERS = STAGES + CHAINS + QUEUED_ITEMS;
static_assert(BARRIERS_AT + 16 * BUFFERS <= SHARED_BYTES, "the route declares too little shared memory");

// Each buffer has a full and an empty barrier.
DEVICE u32 barriers_of(u32 buffer) { return shared_address(shared) + BARRIERS_AT + 16 * buffer; }

// A stage of the pipeline has two halves of the same shape. It holds one block with output, whose queries and output
// take the second half, or two blocks with none. Every consumer warp waits for every stage and releases it, even if it
// has no work there, or it could miss a phase.
struct Stage {
  u32 iteration;
  DEVICE u32 index() const { return iteration % STAGES; }
  DEVICE u32 phase() const { return iteration / STAGES; }
  DEVICE u32 values(int chain, int half = 0) const {
    return shared_address(shared) + (2 * index() + half) * HALF_STAGE_BYTES + chain * SMEM_TILE_BYTES;
  }
  DEVICE u32 keys(int half = 0) const { return values(CHAINS, half); }
  DEVICE u32 queries() const { return keys(1); }
  DEVICE u32 out(int chain) const { return values(chain, 1); }  // holds the gate until the output replaces it
  DEVICE Decays& decays(int chain) const {
    return reinterpret_cast<Decays*>(shared + DECAYS_AT)[index() * CHAINS + chain];
  }
  DEVICE Factors& factors(int chain, int half) const { return reinterpret_cast<Factors*>(&decays(chain))[half]; }
  DEVICE u32 full_barrier() const { return barriers_of(index()); }
  DEVICE u32 empty_barrier() const { return full_barrier() + 8; }
  DEVICE void wait() const { mbarrier_wait(full_barrier(), phase()); }

  // Passes over `count` stages that hold nothing for this warp.
  DEVICE void skip(int count) {
    _Pragma("unroll 1") for (; count > 0; --count, ++iteration) {
      wait();
      mbarrier_arrive_unfenced(empty_barrier());
    }
  }
};

// A chain's `mixed`, on its way from the mix consumer to the state consumer. `phase` counts those handed over so far.
struct Mixed {
  int chain;
  u32 phase = 0;
  DEVICE u32 smem_tile() const { return shared_address(shared) + MIXED_AT + chain * SMEM_TILE_BYTES; }
  DEVICE u32 full_barrier() const { return barriers_of(STAGES + chain); }
  DEVICE u32 empty_barrier() const { return full_barrier() + 8; }
};

// A place in the queue from the scheduler to all other warps. Items stay in shared memory, which saves registers.
struct Queued {
  u32 count;
  DEVICE u32 phase() const { return count / QUEUED_ITEMS; }
  DEVICE Item& item() const { return reinterpret_cast<Item*>(shared + ITEMS_AT)[count % QUEUED_ITEMS]; }
  DEVICE u32 full_barrier() const { return barriers_of(STAGES + CHAINS + count % QUEUED_ITEMS); }
  DEVICE u32 empty_barrier() const { return full_barrier() + 8; }
};

DEVICE void init_barriers() {
  const u32 buffer = lane_index();
  if (buffer >= BUFFERS) return;
  const bool is_stage = buffer < STAGES, is_mixed = !is_stage && buffer < STAGES + CHAINS;
  mbarrier_init(barriers_of(buffer), is_mixed ? 4 : is_stage ? 32 : 1);
  mbarrier_init(barriers_of(buffer) + 8, is_mixed ? 4 : CONSUMERS + (is_stage ? 0 : 32 * STAGES));
}

template <class Body>
DEVICE void for_each_item(Body body) {
  _Pragma("unroll 1") for (Queued queued{0};; ++queued.count) {
    mbarrier_wait(queued.full_barrier(), queued.phase());
    if (queued.item().chains == 0) return;
    body(queued.item());
    mbarrier_arrive_unfenced(queued.empty_barrier());  // neither TMA nor wgmma touches an item
  }
}
