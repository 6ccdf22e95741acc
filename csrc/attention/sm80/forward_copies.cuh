// The shared memory of forward.cu, and how its threads fill it. Each copies one vector of every 16th row of a tile.
#pragma once
#include "attention/forward_tile.cuh"
#include "attention/sm80/results.cuh"
#include "ptx/mbarrier.cuh"

enum Side { KEYS, VALUES };

struct Memory {
  u8 queries[ROWS / 64][PARTS][SMEM_TILE_BYTES], blocks[2][PARTS][SMEM_TILE_BYTES];  // the latter for each side
  i64 places[2][2][BLOCK];  // for two blocks in turn and each side: where a key's row lies, or -8 if there is none
  u8 marks[THREADS];        // a bit for each of a thread's rows of the values in which it found an Inf or NaN
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "the route declares too little shared memory");
static_assert(BLOCK == 64 && THREADS == 2 * BLOCK, "a thread finds one key's row on one side");

extern __shared__ __align__(1024) unsigned char shared[];
DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared); }

DEVICE int copied_column() { return threadIdx.x % 8 * 8; }
DEVICE u32 copied_vector(const void* tiles, int i, int part) {
  return shared_address(tiles) + swizzle_128b(threadIdx.x / 8, threadIdx.x % 8) + 16 * 128 * i + part * SMEM_TILE_BYTES;
}

// Starts copying this thread's share of its row `i`. What does not exist becomes zeros.
DEVICE void request_row(const void* tiles, int i, const u16* row, bool exists, int width) {
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int column = 64 * part + copied_column();
    cp_async_16(copied_vector(tiles, i, part), row + column, exists & column < width);
  }
}

DEVICE void request_block(Side side, const u16* tensor, int block, int width) {
  i64 places[4];
  UNROLL for (int i = 0; i < 4; ++i) places[i] = memory().places[block & 1][side][threadIdx.x / 8 + 16 * i];
  UNROLL for (int i = 0; i < 4; ++i) request_row(memory().blocks[side], i, tensor + places[i], places[i] >= 0, width);
  cp_async_commit();
}

// With few rows, a block's arithmetic is too short to hide the latency of its values.
DEVICE void prefetch_values(const u16* tensor, int block, int width) {
  const i64 place = memory().places[block & 1][VALUES][threadIdx.x % BLOCK];
  const int column = threadIdx.x / BLOCK * 64;
  if (place >= 0 && column < width) prefetch_l2(tensor + place + column);
}

// Finds the rows of a tile's keys and values, with pages or without. `request` starts reading the table.
struct Finder {
  const Tile& tile;
  Integers table;
  i64 table_stride;
  int page_size, page_count;
  i64 row_stride, token_stride;  // of this thread's side

  DEVICE int key(int block) const { return block * BLOCK + threadIdx.x % BLOCK; }

  DEVICE int2 request(int block) const {
    if (!table.words || key(block) >= tile.length) return {};
    return table.load(tile.sequence * table_stride + u32(key(block)) / page_size);
  }

  DEVICE void store(int block, int2 entry) const {
    int row = tile.row, token = tile.start + key(block);
    if (table.words) row = table.clamped(entry, page_count - 1), token = u32(key(block)) % page_size;
    const i64 place = key(block) < tile.length ? row * row_stride + token * token_stride : -8;
    memory().places[block & 1][threadIdx.x / BLOCK][threadIdx.x % BLOCK] = place;
  }
};

// A weight of 0 would not hide an Inf or NaN. So a thread clears those among the values that it has copied, and marks
// their rows.
DEVICE void screen_values() {
  u32 marks = 0;
  UNROLL for (int i = 0; i < 4 * PARTS; ++i) {
    const u32 at = copied_vector(memory().blocks[VALUES], i % 4, i / 4);
    const uint4 words = ld_shared_v4(at);
    if (fma_x2(words.x, 0, fma_x2(words.y, 0, fma_x2(words.z, 0, fma_x2(words.w, 0, 0)))))
      st_shared_zero_v4(at), marks |= 1 << i % 4;
  }
  memory().marks[threadIdx.x] = marks;
}

DEVICE bool is_any_marked() { return __any_sync(~0u, reinterpret_cast<const u32*>(memory().marks)[lane_index()]); }

DEVICE bool is_marked(int key) {
  return reinterpret_cast<const u64*>(memory().marks)[key % 16] >> key / 16 & 0x0101010101010101;
}
