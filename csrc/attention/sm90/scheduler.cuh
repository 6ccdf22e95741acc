// Hands the tiles of a call to the thread blocks of a persistent grid, and within a block to each of its warps.
#pragma once
#include "attention/tile.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

// A position in a ring of buffers. Each has a full barrier, and then an empty one. It is GENERIC if the consumers read
// part of a buffer with ordinary loads. TMA must not fill that part.
template <int COUNT, bool GENERIC = false>
struct Ring {
  static constexpr u32 BYTES = 16 * COUNT;
  u32 barriers, step = 0;

  DEVICE u32 index() const { return step % COUNT; }
  DEVICE u32 full_barrier() const { return barriers + 16 * index(); }
  DEVICE u32 empty_barrier() const { return full_barrier() + 8; }
  DEVICE void wait_full() const { mbarrier_wait(full_barrier(), step / COUNT); }
  DEVICE void wait_empty() const { mbarrier_wait(empty_barrier(), step / COUNT + 1); }  // at once in the first round

  DEVICE void release() {
    if (GENERIC) mbarrier_arrive_unfenced(empty_barrier());
    else mbarrier_arrive_warp_unfenced(empty_barrier());
    ++step;
  }

  DEVICE void initialise(u32 producers, u32 consumer_warps) const {
    const u32 consumers = consumer_warps * (GENERIC ? 32 : 1);
    UNROLL for (int i = 0; i < COUNT; ++i)
      mbarrier_init(barriers + 16 * i, producers), mbarrier_init(barriers + 16 * i + 8, consumers);
  }
};

constexpr int TILES_AHEAD = 4;

struct TileQueue {
  Ring<TILES_AHEAD, true> ring;
  Tile* tiles;

  DEVICE const Tile& front() const { return tiles[ring.index()]; }

  // Calls visit(tile) for each tile of the thread block.
  template <typename Visit>
  DEVICE void for_each(Visit visit) {
    for (ring.wait_full(); __shfl_sync(~0u, front().tokens, 0); ring.release(), ring.wait_full()) visit(front());
  }

  DEVICE void push(const Tile& tile, bool is_mine) {
    ring.wait_empty();
    if (is_mine) tiles[ring.index()] = tile, mbarrier_arrive_unfenced(ring.full_barrier());
    __syncwarp();
  }
};

#define SCHEDULE_PARAMETERS u32 *counter, ORDER_PARAMETERS
#define SCHEDULE_ARGUMENTS {ORDER_ARGUMENTS}, counter

struct Schedule : Order {
  u32* counter;

  // Run by one warp. `locate` gives an item's tile, or one with no tokens, and `begin` follows each tile's publication.
  //
  // Thread blocks take items in turn, forth and back. With a counter, they do so only twice, and then take the next
  // that is free. Each lane locates an item of its own, so that a run of empty ones costs little.
  template <typename Locate, typename Begin>
  DEVICE void run(TileQueue queue, Locate locate, Begin begin) const {
    const u32 lane = lane_index(), blocks = gridDim.x;
    for (u32 round = 0, count = counter ? 2 : 32;; round += 32) {
      u32 index = (round + lane) * blocks + (lane % 2 ? blocks - 1 - blockIdx.x : blockIdx.x);
      if (counter && round) index = 2 * blocks + __shfl_sync(~0u, lane ? 0 : atomicAdd(counter, count), 0) + lane;
      if (__shfl_sync(~0u, index, 0) >= items) break;
      Tile tile{};
      if (lane < count && index < items) tile = locate((*this)[index]);
      u32 found = __ballot_sync(~0u, tile.tokens > 0);
      if (counter) count = found ? 1 : min(2 * count, 32u);
      for (; found; found &= found - 1, ++queue.ring.step) {
        queue.push(tile, lane == __ffs(found) - 1);
        begin(queue.front());
      }
    }
    queue.push(Tile{}, lane == 0);
  }
};
