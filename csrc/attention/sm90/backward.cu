// The gradients of attention on Hopper: dq, or with OF_KEYS, dk and dv. attention/backward_kernel.py has the equations.
//
// A tile is 128 tokens of one head, and owns their gradients, so nothing is atomic. It keeps its own pair of operands,
// (q, d_out) or (k, v), in shared memory, while the other pair streams past in blocks. The kernel is persistent. One
// warp schedules tiles and loads their own pair, one loads the blocks, and each of two warpgroups owns 64 tokens.
#include "attention/backward_tile.cuh"
#include "attention/sm90/products.cuh"
#include "attention/sm90/scheduler.cuh"
#include "common/store_tile.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/tma.cuh"

constexpr int CONSUMER_WARPS = 8;
constexpr u32 OWN_BYTES = PARTS * part_bytes(ROWS), BLOCK_BYTES = PARTS * part_bytes(BLOCK);

struct Shared {
  char own[OWN_STAGES][2][OWN_BYTES], other[STAGES][2][BLOCK_BYTES], scratch[CONSUMER_WARPS][WARP_SCRATCH_BYTES];
  float statistics[STAGES][2][BLOCK];  // the lse and the mean of a block's queries
  Tile tiles[TILES_AHEAD];
  char tile_ring[Ring<TILES_AHEAD>::BYTES], own_ring[Ring<OWN_STAGES>::BYTES], other_ring[Ring<STAGES>::BYTES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the route declares too little shared memory");

// Loads TOKENS rows of both operands of a pair, a box for each lane. Only `count` tokens belong to the sequence. The
// rest of a box is zeros, and a box with none of them repeats the first, so that no neighbour's NaN gets in.
template <int TOKENS>
DEVICE void load_pair(u32 to, u32 barrier, const TensorMap& first, const TensorMap& second, int row, int head,
                      int token, int count) {
  constexpr int BOXES = TOKENS / 64;
  const int lane = lane_index(), box = lane % BOXES, part = lane / BOXES;
  if (lane == 0) mbarrier_arrive_expect_tx(barrier, 2 * PARTS * part_bytes(TOKENS));
  __syncwarp();
  const int skipped = 64 * box < count ? 64 * box : 0, held = min(count - skipped, 64);
  const Coordinates at{64 * part, 64 - held, token + skipped + held, head, row};
  if (part < PARTS) {
    tma_load(to + lane * SMEM_TILE_BYTES, first, at, barrier);
    tma_load(to + lane * SMEM_TILE_BYTES + PARTS * part_bytes(TOKENS), second, at, barrier);
  }
  __syncwarp();
}

DEVICE void store(Shared& shared, const Sequences& all, const Tile tile, int warp, Accumulator (&sums)[PARTS],
                  float factor, u16* gradient, i64 share_size) {
  const int heads = own_heads(all), tokens = OF_KEYS ? all.capacity : all.queries;
  const i64 first = ((i64(tile.row) * tokens + tile.token + 16 * warp) * heads + tile.head) * all.width;
  const i64 stride = i64(heads) * all.width;
  for_elements(sums, [&](float& sum, int, int) { sum = fmaf(sum, factor, 0.f); });
  if (squads_of(all) > 1) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = lane_index() / 4 + 8 * half;
      float* const share = reinterpret_cast<float*>(gradient) + tile.piece * share_size + first + row * stride;
      if (16 * warp + row < tile.tokens) store_row(share, sums, half, all.width);
    }
    return;
  }
  Fragment rounded[PARTS];
  narrow(rounded, sums);
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const Place place{gradient + first + 64 * part, stride, tile.tokens - 16 * warp, all.width - 64 * part};
    store_through(shared_address(shared.scratch[warp]), rounded[part], place);
  }
}

// `own_scored` and `other_scored` are q and k, in either order, and `own_paired` and `other_paired` are d_out and v.
// `gradient` is dq or dk. With several squads, it and `dv` hold a share of `share_size` floats for each.
extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_backward_hopper(
    const __grid_constant__ TensorMap own_scored, const __grid_constant__ TensorMap own_paired,
    const __grid_constant__ TensorMap other_scored, const __grid_constant__ TensorMap other_paired,
    u16* gradient, u16* dv, const float* lse, const float* means, float scale, float gradient_scale,
    SEQUENCES_PARAMETERS, SCHEDULE_PARAMETERS, i64 share_size) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Sequences all{SEQUENCES_ARGUMENTS};
  TileQueue queue{{shared_address(shared.tile_ring)}, shared.tiles};
  Ring<OWN_STAGES> own{shared_address(shared.own_ring)};
  Ring<STAGES, OF_KEYS> other{shared_address(shared.other_ring)};
  const auto own_stage = [&] { return shared_address(shared.own) + own.index() * 2 * OWN_BYTES; };
  const auto other_stage = [&] { return shared_address(shared.other) + other.index() * 2 * BLOCK_BYTES; };
  if (threadIdx.x == 0) {
    queue.ring.initialise(1, CONSUMER_WARPS + 1), own.initialise(1, CONSUMER_WARPS);
    other.initialise(OF_KEYS ? 33 : 1, CONSUMER_WARPS);
  }
  sync_block();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = lane_index();
  if (warp >= CONSUMER_WARPS) {
    setmaxnreg_dec<40>();
    if (warp == CONSUMER_WARPS) {
      const Schedule schedule{SCHEDULE_ARGUMENTS};
      schedule.run(queue, [&](Schedule::Item item) { return locate(all, schedule, item); }, [&](const Tile& tile) {
        own.wait_empty();
        load_pair<ROWS>(own_stage(), own.full_barrier(), own_scored, own_paired, tile.row, tile.head, tile.token,
                        tile.tokens);
        ++own.step;
      });
    } else if (warp == CONSUMER_WARPS + 1) {
      queue.for_each([&](const Tile& tile) {
        const int first_head = OF_KEYS ? tile.head * group + tile.piece * SQUAD : tile.head / u32(group);
        Steps steps(all, tile.piece, tile.begin, tile.end);
        _Pragma("unroll 1") do {
          const int head = first_head + steps.turn, token = tile.start + steps.block * BLOCK;
          const int count = tile.length - steps.block * BLOCK;
          other.wait_empty();
          load_pair<BLOCK>(other_stage(), other.full_barrier(), other_scored, other_paired, tile.row, head, token,
                           count);
          UNROLL for (int i = 0; i < OF_KEYS * BLOCK / 32; ++i) {
            const int query = 32 * i + lane, at = (tile.row * heads + head) * queries + token + min(query, count - 1);
            float(&to)[2][BLOCK] = shared.statistics[other.index()];
            cp_async_4(to[0] + query, lse + at), cp_async_4(to[1] + query, means + at);
          }
          if (OF_KEYS) mbarrier_arrive_after_cp_async(other.full_barrier());
          ++other.step;
        } while (steps.advance());
      });
      cp_async_wait_all();
    }
  } else {
    setmaxnreg_inc<232>();
    queue.for_each([&](const Tile& tile) {
      const auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };
      const int begin = uniform(tile.begin), end = uniform(tile.end), length = uniform(tile.length);
      const int first = uniform(tile.position) + 64 * (warp / 4);  // the warpgroup's first position
      const int place = 16 * (warp % 4) + lane / 4;                // and this thread's first row in it
      const Reach reach = reach_of(all);
      float2 of_rows[2];
      if (!OF_KEYS) UNROLL for (int row = 0; row < 2; ++row) {
        const int token = tile.token + min(16 * warp + lane / 4 + 8 * row, tile.tokens - 1);
        const int at = (tile.row * heads + tile.head) * queries + token;
        of_rows[row] = {__ldg(lse + at), __ldg(means + at)};
      }
      Accumulator sums[PARTS], value_sums[PARTS];
      clear(sums), clear(value_sums);
      own.wait_full();
      Steps steps(all, uniform(tile.piece), begin, end);
      _Pragma("unroll 1") do {
        const int block = steps.block;
        const u32 mine = own_stage() + warp / 4 * part_bytes(64), theirs = other_stage();
        const auto statistic = [&](int which, int row, int column) {
          if (!OF_KEYS) return which ? of_rows[row].y : of_rows[row].x;
          const float2 two = reinterpret_cast<float2*>(shared.statistics[other.index()][which])[column / 2 + lane % 4];
          return column % 2 ? two.y : two.x;
        };
        Accumulator weights[BLOCK / 64], slopes[BLOCK / 64];
        other.wait_full();
        start_scores<ROWS>(weights, mine, theirs);
        start_scores<ROWS>(slopes, mine + OWN_BYTES, theirs + BLOCK_BYTES);
        wgmma_wait<1>();
        fence_operands(weights);
        for_elements(weights, [&](float& score, int row, int column) {
          score = exp2_fast(fmaf(score, scale, -statistic(0, row, column)));
        });
        const int from = first - reach.before - block * BLOCK, to = first + reach.after - block * BLOCK;
        const int last = length - 1 - block * BLOCK;
        if (from + 63 > 0) hide_before(weights, {from + place, from + place + 8}, 0.f);
        if (min(to, last) < BLOCK - 1) hide_after(weights, {min(to + place, last), min(to + place + 8, last)}, 0.f);
        fence_operands(weights);
        wgmma_wait<0>();
        fence_operands(slopes);
        if (steps.left == 1) own.release();
        for_elements(slopes, [&](float& slope, int row, int column) {
          const int i = column / 8 * 4 + 2 * row + column % 2;
          slope = weights[i / 32][i % 32] * (slope - statistic(1, row, column));
        });
        Fragment rounded_weights[BLOCK / 64], rounded_slopes[BLOCK / 64];
        narrow(rounded_slopes, slopes);
        if (OF_KEYS) narrow(rounded_weights, weights), fence_operands(rounded_weights);
        start_weighted_sum(sums, rounded_slopes, theirs);
        if (OF_KEYS) start_weighted_sum(value_sums, rounded_weights, theirs + BLOCK_BYTES);
        wgmma_wait<0>();
        fence_operands(sums), fence_operands(rounded_slopes);
        if (OF_KEYS) fence_operands(value_sums), fence_operands(rounded_weights);
        other.release();
      } while (steps.advance());
      store(shared, all, tile, warp, sums, gradient_scale, gradient, share_size);
      if (OF_KEYS) store(shared, all, tile, warp, value_sums, 1.f, dv, share_size);
    });
  }
}
