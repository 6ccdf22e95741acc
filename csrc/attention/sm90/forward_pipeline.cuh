// The shared memory of forward.cu, and the warps that fill it.
#pragma once
#include "attention/sm90/products.cuh"
#include "attention/sm90/scheduler.cuh"
#include "attention/sm90/sequences.cuh"
#include "ptx/tma.cuh"

constexpr int ROWS = 64 * WARPGROUPS, CONSUMER_WARPS = 4 * WARPGROUPS, PIECE_BLOCKS = PIECE / BLOCK;
constexpr int SCREENERS = 2;  // warps
constexpr u32 Q_BYTES = PARTS * part_bytes(ROWS), BLOCK_BYTES = PARTS * part_bytes(BLOCK);
constexpr u32 TOTALS_BYTES = 16 * HEADDIM * 4;  // of one warp

struct Shared {
  char q[Q_STAGES][Q_BYTES], k[STAGES][BLOCK_BYTES], v[STAGES][BLOCK_BYTES], totals[CONSUMER_WARPS][TOTALS_BYTES];
  Tile tiles[TILES_AHEAD];
  u32 spoiled[STAGES][4];  // a bit for each key whose value was not finite
  char tile_ring[Ring<TILES_AHEAD>::BYTES], q_ring[Ring<Q_STAGES>::BYTES];
  char k_ring[Ring<STAGES>::BYTES], v_ring[Ring<STAGES>::BYTES];
  u64 v_landed[STAGES];  // TMA completes this barrier, and the screeners then complete v's full barrier
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the route declares too little shared memory");

struct Pipeline {
  Shared& shared;
  TileQueue queue;
  Ring<Q_STAGES> q;
  Ring<STAGES> k, v;

  DEVICE Pipeline(Shared& shared)
      : shared(shared), queue{{shared_address(shared.tile_ring)}, shared.tiles}, q{shared_address(shared.q_ring)},
        k{shared_address(shared.k_ring)}, v{shared_address(shared.v_ring)} {}

  DEVICE u32 q_stage() const { return shared_address(shared.q) + q.index() * Q_BYTES; }
  DEVICE u32 k_stage() const { return shared_address(shared.k) + k.index() * BLOCK_BYTES; }
  DEVICE u32 v_stage() const { return shared_address(shared.v) + v.index() * BLOCK_BYTES; }
  DEVICE u32 v_landed() const { return shared_address(shared.v_landed) + 8 * v.index(); }

  DEVICE void initialise() const {
    queue.ring.initialise(1, CONSUMER_WARPS + SCREENERS + 1);
    q.initialise(1, CONSUMER_WARPS), k.initialise(1, CONSUMER_WARPS), v.initialise(SCREENERS, CONSUMER_WARPS);
    UNROLL for (int stage = 0; stage < STAGES; ++stage) mbarrier_init(v_landed() + 8 * stage, 1);
  }
};

// The blocks from `begin` to before `end` are seen whole by every query of a tile. The others are its edges.
struct Interior {
  int begin, end;

  DEVICE Interior(const Sequences& all, const Tile& tile)
      : begin(u32(max(tile.position + tile.tokens - 1 - all.behind, 0) + BLOCK - 1) / BLOCK),
        end(u32(max(min(tile.position + all.ahead + 1, tile.length), 0)) / BLOCK) {}

  DEVICE bool holds(int block) const { return block >= begin && block < end; }
};

// The parts that hold a channel. TMA fills the rest of the last with zeros.
DEVICE int parts_of(const Sequences& all) { return PARTS > 2 ? (all.width + 63) / 64 : PARTS; }

DEVICE void load_queries(Pipeline& pipe, const Sequences& all, const TensorMap& map, const Tile& tile, int box_rows) {
  if (tile.begin == tile.end) return;
  const int part = lane_index();
  const Coordinates at{64 * part, tile.head, tile.token, tile.row};
  if (Q_STAGES == 1 && pipe.q.step && part < parts_of(all)) tma_prefetch_l2(map, at);
  pipe.q.wait_empty();
  if (part == 0) mbarrier_arrive_expect_tx(pipe.q.full_barrier(), parts_of(all) * part_bytes(box_rows));
  __syncwarp();
  if (part < parts_of(all)) tma_load(pipe.q_stage() + part * part_bytes(ROWS), map, at, pipe.q.full_barrier());
  ++pipe.q.step;
}

// A paged cache. A box of `box` keys, which is a power of two, never straddles a page. Keys in a row have no table.
struct Pages {
  Integers table;
  i64 stride;
  int size, count, box;
};

// Loads the blocks of one tile. Each lane takes a box, and a box that holds no key that the tile sees is left out.
struct KeyLoader {
  const Pages& pages;
  int parts, head, row, start, first, length;
  i64 entries;

  DEVICE KeyLoader(const Sequences& all, const Pages& pages, const Tile& tile)
      : pages(pages), parts(parts_of(all)), head(tile.head / u32(all.group)), row(tile.row), start(tile.start),
        first(max(tile.position - all.behind, 0) & -pages.box),
        length(min(tile.position + tile.tokens + all.ahead, tile.length)), entries(tile.sequence * pages.stride) {}

  DEVICE Coordinates place_of(int key) const {
    if (!pages.table.words) return {0, head, start + key, row};
    const int entry = key / u32(pages.size);
    return {0, head, key - entry * pages.size, pages.table.clamped(entries + entry, 0, pages.count - 1)};
  }

  DEVICE void load(Ring<STAGES>& ring, u32 stage, u32 barrier, const TensorMap& map, int block) const {
    const int low = max(block * BLOCK, first), high = min((block + 1) * BLOCK, length);
    int key = low + lane_index() * pages.box;
    Coordinates at = place_of(key < high ? key : low);  // the table is read during the wait
    ring.wait_empty();
    if (lane_index() == 0) mbarrier_arrive_expect_tx(barrier, parts * part_bytes(high - low + pages.box - 1 & -pages.box));
    __syncwarp();
    while (key < high) {
      UNROLL for (int part = 0; part < PARTS; ++part) {
        at.axis[0] = 64 * part;
        if (part < parts) tma_load(stage + part * part_bytes(BLOCK) + part_bytes(key - block * BLOCK), map, at, barrier);
      }
      if ((key += 32 * pages.box) < high) at = place_of(key);
    }
    __syncwarp();
    ++ring.step;
  }
};

DEVICE void load_keys(Pipeline& pipe, const Sequences& all, const Pages& pages, const TensorMap& k, const TensorMap& v) {
  pipe.queue.for_each([&](const Tile& tile) {
    const KeyLoader loader(all, pages, tile);
    const int begin = tile.begin, end = tile.end;
    _Pragma("unroll 1") for (int block = begin; block <= end; ++block) {  // in the order in which they are needed
      if (block < end) loader.load(pipe.k, pipe.k_stage(), pipe.k.full_barrier(), k, block);
      if (block > begin) loader.load(pipe.v, pipe.v_stage(), pipe.v_landed(), v, block - 1);
    }
  });
}

// Stays 0 while every element is finite.
DEVICE u32 note_non_finite(u32 noted, const uint4& vector) {
  return fma_x2(vector.x, 0, fma_x2(vector.y, 0, fma_x2(vector.z, 0, fma_x2(vector.w, 0, noted))));
}

// A weight of 0 does not hide an Inf or NaN. So in an edge block, a value that holds one is replaced by zeros, and its
// key is marked, for the queries that do see it. That also covers stale pages, and boxes that were not loaded.
DEVICE void screen_values(Pipeline& pipe, const Sequences& all, int warp) {
  constexpr int KEYS = BLOCK / SCREENERS;
  const int lane = lane_index();
  pipe.queue.for_each([&](const Tile& tile) {
    const Interior interior(all, tile);
    _Pragma("unroll 1") for (int block = tile.begin, end = tile.end; block < end; ++block, ++pipe.v.step) {
      mbarrier_wait(pipe.v_landed(), pipe.v.step / STAGES);
      if (interior.holds(block)) {
        mbarrier_arrive_warp_unfenced(pipe.v.full_barrier());
        continue;
      }
      _Pragma("unroll 1") for (int key = warp * KEYS + lane; key < (warp + 1) * KEYS; key += 32) {
        const auto vector = [&](int i) { return pipe.v_stage() + i / 8 * part_bytes(BLOCK) + swizzle_128b(key, i % 8); };
        u32 noted[2] = {};
        _Pragma("unroll 4") for (int i = 0; i < 8 * PARTS; ++i)
          noted[i % 2] = note_non_finite(noted[i % 2], ld_shared_v4(vector(i)));
        const bool is_spoiled = noted[0] | noted[1];
        if (is_spoiled) _Pragma("unroll 1") for (int i = 0; i < 8 * PARTS; ++i) st_shared_zero_v4(vector(i));
        const u32 marks = __ballot_sync(~0u, is_spoiled);
        if (lane == 0) pipe.shared.spoiled[pipe.v.index()][key / 32] = marks;
      }
      mbarrier_arrive_warp(pipe.v.full_barrier());
    }
  });
}
