// The shared memory of forward.cu, and the warps that fill it.
#pragma once
#include "attention/forward_tile.cuh"
#include "attention/sm90/products.cuh"
#include "attention/sm90/scheduler.cuh"
#include "ptx/tma.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, PIECE_BLOCKS = PIECE / BLOCK;
constexpr u32 Q_BYTES = PARTS * part_bytes(ROWS), BLOCK_BYTES = PARTS * part_bytes(BLOCK);
constexpr u32 TOTALS_BYTES = 16 * HEADDIM * 4;  // of one warp

struct Shared {
  char q[Q_STAGES][Q_BYTES], k[STAGES][BLOCK_BYTES], v[STAGES][BLOCK_BYTES], totals[CONSUMER_WARPS][TOTALS_BYTES];
  Tile tiles[TILES_AHEAD];
  u32 spoiled[STAGES][4];  // a bit for each key whose value was not finite
  char tile_ring[Ring<TILES_AHEAD>::BYTES], q_ring[Ring<Q_STAGES>::BYTES];
  char k_ring[Ring<STAGES>::BYTES], v_ring[Ring<STAGES>::BYTES];
  u64 v_landed[STAGES];  // TMA completes this barrier, and the screener then completes v's full barrier
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the route declares too little shared memory");

struct Pipeline {
  Shared& shared;
  TileQueue queue;
  Ring<Q_STAGES> q;
  Ring<STAGES> k;
  Ring<STAGES, true> v;  // with `spoiled`

  DEVICE Pipeline(Shared& shared)
      : shared(shared), queue{{shared_address(shared.tile_ring)}, shared.tiles}, q{shared_address(shared.q_ring)},
        k{shared_address(shared.k_ring)}, v{shared_address(shared.v_ring)} {}

  DEVICE u32 q_stage() const { return shared_address(shared.q) + q.index() * Q_BYTES; }
  DEVICE u32 k_stage() const { return shared_address(shared.k) + k.index() * BLOCK_BYTES; }
  DEVICE u32 v_stage() const { return shared_address(shared.v) + v.index() * BLOCK_BYTES; }
  DEVICE u32 v_landed() const { return shared_address(shared.v_landed) + 8 * v.index(); }

  DEVICE void initialise() const {
    queue.ring.initialise(1, CONSUMER_WARPS + 3);
    q.initialise(1, CONSUMER_WARPS), k.initialise(1, CONSUMER_WARPS), v.initialise(32, CONSUMER_WARPS);
    UNROLL for (int stage = 0; stage < STAGES; ++stage) mbarrier_init(v_landed() + 8 * stage, 1);
  }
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
  bool are_read_once;
};

// Loads the keys or the values of every tile. Each lane takes a box, and a box with no key that the tile sees is left
// out. Starting the boxes of small pages takes a warp about as long as they take to arrive, so k and v have one each.
DEVICE void load_blocks(Pipeline& pipe, const Sequences& all, Pages pages, const TensorMap& map, bool of_values) {
  Ring<STAGES> ring{of_values ? pipe.v.barriers : pipe.k.barriers};
  const u32 stages = of_values ? pipe.v_stage() : pipe.k_stage();
  pipe.queue.for_each([&](const Tile& tile) {
    const int head = tile.head / u32(all.group), box = pages.box;
    const int end = min(min(tile.position + tile.tokens + all.ahead, tile.length), tile.end * BLOCK);
    const auto entry_of = [&](int key) {
      return pages.table.words && key < end ? pages.table.load(tile.sequence * pages.stride + key / u32(pages.size))
                                            : int2{};
    };
    int low = max(tile.begin * BLOCK, max(tile.position - all.behind, 0) & -box);
    int2 ahead = entry_of(low + lane_index() * box);
    _Pragma("unroll 1") for (int next; low < end; low = next, ++ring.step) {
      next = (low | BLOCK - 1) + 1;
      const int high = min(next, end), bytes = parts_of(all) * part_bytes(high - low + box - 1 & -box);
      const u32 barrier = of_values ? pipe.v_landed() + 8 * ring.index() : ring.full_barrier();
      int2 entry = ahead;
      ahead = entry_of(next + lane_index() * box);
      ring.wait_empty();
      if (lane_index() == 0) mbarrier_arrive_expect_tx(barrier, bytes);
      __syncwarp();
      for (int key = low + lane_index() * box; key < high;) {
        Coordinates at{0, head, tile.start + key, tile.row};
        if (pages.table.words) at = {0, head, int(key % u32(pages.size)), pages.table.clamped(entry, pages.count - 1)};
        _Pragma("unroll 1") for (int part = 0; part < parts_of(all); ++part, at.axis[0] += 64) {
          const u32 to = stages + ring.index() * BLOCK_BYTES + part * part_bytes(BLOCK) + part_bytes(key & BLOCK - 1);
          if (pages.are_read_once) tma_load_evict_first(to, map, at, barrier);
          else tma_load(to, map, at, barrier);
        }
        if ((key += 32 * box) < high) entry = entry_of(key);
      }
      __syncwarp();
    }
  });
}

// Stays 0 while every element is finite.
DEVICE u32 note_non_finite(u32 noted, const uint4& vector) {
  return fma_x2(vector.x, 0, fma_x2(vector.y, 0, fma_x2(vector.z, 0, fma_x2(vector.w, 0, noted))));
}

// A weight of 0 does not hide an Inf or NaN. So outside the interior, a value that holds one is replaced by zeros, and
// its key is marked, for the queries that do see it. That also covers stale pages, and boxes that were not loaded.
DEVICE void screen_values(Pipeline& pipe, const Sequences& all) {
  const int lane = lane_index();
  pipe.queue.for_each([&](const Tile& tile) {
    const Interior interior(all, tile);
    _Pragma("unroll 1") for (int block = tile.begin, end = tile.end; block < end; ++block, ++pipe.v.step) {
      mbarrier_wait(pipe.v_landed(), pipe.v.step / STAGES);
      if (interior.holds(block)) {
        mbarrier_arrive_unfenced(pipe.v.full_barrier());
        continue;
      }
      _Pragma("unroll 1") for (int key = lane; key < BLOCK; key += 32) {
        const u32 values = pipe.v_stage();
        const auto vector = [&](int i) { return values + i / 8 * part_bytes(BLOCK) + swizzle_128b(key, i % 8); };
        const int place = block * BLOCK + key;
        u32 noted[2] = {};
        if (place < interior.first_key || place >= interior.end_key)
          _Pragma("unroll 4") for (int i = 0; i < 8 * PARTS; ++i)
            noted[i % 2] = note_non_finite(noted[i % 2], ld_shared_v4(vector(i)));
        const bool is_spoiled = noted[0] | noted[1];
        if (is_spoiled) _Pragma("unroll 1") for (int i = 0; i < 8 * PARTS; ++i) st_shared_zero_v4(vector(i));
        const u32 marks = __ballot_sync(~0u, is_spoiled);
        if (lane == 0) pipe.shared.spoiled[pipe.v.index()][key / 32] = marks;
      }
      mbarrier_arrive(pipe.v.full_barrier());
    }
  });
}
