// The pipeline of the chunked backward kernels. A thread block has a producer warp and two consumer warpgroups. The
// consumers share operands, which saves L2 bandwidth, and one computes while the other waits for its wgmma.
#pragma once
#include "common/store_tile.cuh"
#include "ptx/cp_async.cuh"
#include "scan/sm90/chunks.cuh"
#include "scan/sm90/tile_sums.cuh"

constexpr int CONSUMERS = 2, SPARE_WARPS = 3, HALF_CHUNK = CONSUMERS * BLOCK;
static_assert(TILES == 2 * CONSUMERS, "the consumers take half a chunk at a time");

using Vectors = float[3][HALF_CHUNK];
constexpr u32 STAGE_BYTES = 4 * SMEM_TILE_BYTES, VECTORS_AT = STAGES * STAGE_BYTES;
constexpr u32 BARRIERS_AT = VECTORS_AT + STAGES * sizeof(Vectors), PIPELINE_BYTES = BARRIERS_AT + 128;
static_assert(STAGES * 16 <= 128, "room for the barriers");

// A stage holds four tiles and three vectors. Both consumers wait for every stage and release it, even one that holds
// nothing for them.
struct Stage {
  u32 index = 0, phase = 0;
  DEVICE u32 smem_tile(int n) const { return shared_address(shared) + index * STAGE_BYTES + n * SMEM_TILE_BYTES; }
  // In a cluster, the upper bits of a shared-memory address identify the thread block. wgmma does not take them.
  DEVICE u32 operand(int n) const { return (smem_tile(0) & 0xffffff) + n * SMEM_TILE_BYTES; }
  DEVICE Vectors& vectors() const { return reinterpret_cast<Vectors*>(shared + VECTORS_AT)[index]; }
  DEVICE u32 full_barrier() const { return shared_address(shared) + BARRIERS_AT + 16 * index; }
  DEVICE u32 empty_barrier() const { return full_barrier() + 8; }
  DEVICE void advance() {
    if (++index == STAGES) index = 0, ++phase;
  }

  // The producer warp fills the next stage. `tiles` runs in one lane and calls `load`; `floats` calls `load_floats`.
  template <class Tiles, class Floats>
  DEVICE void produce(Tiles tiles, Floats floats) {
    if (phase > 0) mbarrier_wait(empty_barrier(), phase - 1);
    __syncwarp();
    if (elect_one_sync()) tiles();
    __syncwarp();
    floats();
    mbarrier_arrive_after_cp_async(full_barrier());
    advance();
  }

  template <class Tiles>
  DEVICE void produce(Tiles tiles) { produce(tiles, [] {}); }

  DEVICE void load(int n, const TensorMap& map, const Coordinates& at) const {
    mbarrier_expect_tx(full_barrier(), SMEM_TILE_BYTES);
    tma_load(smem_tile(n), map, at, full_barrier());
  }

  // Loads one float for each token of half a chunk. Tokens from `end` on repeat the last one: their operands are zeros,
  // so any finite value will do.
  DEVICE void load_floats(int n, const float* from, int first, int end) const {
    UNROLL for (int t = 0; t < HALF_CHUNK; t += 32)
      cp_async_4(&vectors()[n][t + lane_index()], from + min(first + t + lane_index(), end - 1));
  }

  DEVICE void wait() const { mbarrier_wait(full_barrier(), phase); }

  // GENERIC may be false only if the consumer read the tiles through wgmma alone. TMA does not touch the vectors.
  template <bool GENERIC>
  DEVICE void release() {
    if (GENERIC) mbarrier_arrive(empty_barrier());
    else mbarrier_arrive_unfenced(empty_barrier());
    advance();
  }

  DEVICE void skip(int count) { _Pragma("unroll 1") for (; count > 0; --count) wait(), release<false>(); }
};

DEVICE void store_rounded(u32 scratch, const Accumulator& tile, const Place& to) {
  Fragment rounded;
  UNROLL for (int i = 0; i < 16; ++i) rounded[i] = pack(tile[2 * i], tile[2 * i + 1]);
  store_through(scratch, rounded, to);
}

DEVICE void init_stages() {
  if (threadIdx.x >= STAGES) return;
  mbarrier_init(Stage{threadIdx.x}.full_barrier(), 32);
  mbarrier_init(Stage{threadIdx.x}.empty_barrier(), 128 * CONSUMERS);
}

// Runs producer(stage), consumer(stage, warp among the consumers') and spare(index) in their warps.
template <class Producer, class Consumer, class Spare>
DEVICE void run_roles(Producer producer, Consumer consumer, Spare spare) {
  Stage stage;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 4) {
    setmaxnreg_dec<56>();
    if (warp == 0) producer(stage);
    else spare(warp - 1);
    cp_async_wait_all();
  } else {
    setmaxnreg_inc<224>();
    consumer(stage, warp - 4);
  }
}
