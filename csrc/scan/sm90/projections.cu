// The gradients of B and C, on Hopper. The equations and buffers are those of scan/projections_kernel.py.
//
// A work item is half a chunk of dB or dC, for one group and STATES columns. Each consumer takes one tile of tokens.
// The kernel runs beside pairs.cu, so it adds the terms that need that kernel's `d_scores` last.
#include "ptx/griddepcontrol.cuh"
#include "scan/sm90/chunk_pipeline.cuh"

constexpr int STATE_TILES = STATES / 64;
constexpr int RIGHT_TILES = CONSUMERS;  // a stage holds each consumer's A operand, then the B operand that they share
static_assert(STATE_TILES <= 2 && PIPELINE_BYTES + 4 * CONSUMERS * WARP_SCRATCH_BYTES <= SHARED_BYTES,
              "the route declares too little shared memory");

enum Vector { SUM_AT_ROW, STEP_AT_ROW, SUM_AT_END };

struct Item {
  Chunk chunk;
  u32 list;  // as for `flags_of`
  int group, first_tile, slice;
  bool of_B;
  // Within the chunk, a token's dB takes terms from later tiles, and its dC from earlier ones.
  template <class Visit>
  DEVICE void for_each_other(Visit visit) const {
    const int end = of_B ? chunk.tiles() : min(first_tile + CONSUMERS, chunk.tiles());
    _Pragma("unroll 1") for (int other = of_B ? first_tile : 0; other < end; ++other) visit(other);
  }
  DEVICE int flags() const { return (chunk.tiles() > 2 ? QUADRANTS : 1) * QUADRANT_FLAGS; }
  DEVICE bool meets(int tile, int other) const {
    return tile < chunk.tiles() && (of_B ? other >= tile : other <= tile);
  }
  // The other terms cross the chunk's boundary, through the state or its gradient there.
  DEVICE bool at_edge() const { return of_B ? chunk.end == chunk.span.end : chunk.first == chunk.span.start; }
  DEVICE int slot() const {
    if (at_edge()) return of_B ? chunk.span.final_slot : chunk.span.initial_slot;
    return checkpoint_slot(of_B ? chunk.end : chunk.first);
  }
  DEVICE bool has_state(int edges) const { return !at_edge() || (slot() >= 0 && edges >> of_B & 1); }
};

template <class Body>
DEVICE void for_each_item(const Shape& shape, const Piece& piece, u32 slices, Body body) {
  piece.for_each_item<4>(slices * shape.groups * shape.chunk_numbers(), [&](u32 kind, u32 rest) {
    const u32 list = rest / slices;
    const Item item{shape.chunk(list / shape.groups), list, int(list % shape.groups), int(kind % 2 * CONSUMERS),
                    int(rest % slices), kind >= 2};
    if (item.first_tile < item.chunk.tiles()) body(item);
  });
}

// Starts d = left · right, or adds that, with a commit for each of the tiles.
template <bool TRANSPOSE_LEFT>
DEVICE void start_multiplying(Accumulator (&d)[STATE_TILES], const Stage& stage, int own, bool add) {
  wgmma_fence();
  UNROLL for (int n = 0; n < STATE_TILES; ++n) {
    wgmma_ss<TRANSPOSE_LEFT, AS_IS>(d[n], stage.operand(own), stage.operand(RIGHT_TILES + n), add);
    wgmma_commit();
  }
}

template <bool TRANSPOSE_LEFT>
DEVICE void add_product(Accumulator (&d)[STATE_TILES], const Stage& stage, int own) {
  start_multiplying<TRANSPOSE_LEFT>(d, stage, own, true);
  wgmma_wait<0>();
  UNROLL for (int n = 0; n < STATE_TILES; ++n) fence_operand(d[n]);
}

// `edges` has bit 0 if there are initial states, and bit 1 if the last states have a gradient. `ready` is null if the
// kernel before this one raises no flags.
extern "C" __global__ void __launch_bounds__(THREADS, 1) ssd_projections_hopper(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
    const __grid_constant__ TensorMap B, const __grid_constant__ TensorMap C,
    const __grid_constant__ TensorMap states, const __grid_constant__ TensorMap initial,
    const __grid_constant__ TensorMap d_states, const __grid_constant__ TensorMap d_final,
    const __grid_constant__ TensorMap d_scores, int edges,
    const float* states_scale, const float* initial_scale, const float* d_states_scale, const float* d_final_scale,
    const float* decays, float* crossings, u16* dB, u16* dC,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate, u8* ready) {
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  const int slices = (dstate + STATES - 1) / STATES, width = padded(headdim), depth = padded(dstate);
  const i64 tokens = shape.tokens();
  const Piece piece(shape, 0x7fffffff);
  // A tile that would lie past the tensors' columns repeats the first. Its results are dropped.
  const auto is_live = [&](const Item& item, int n) { return item.slice * STATES + 64 * n < depth; };
  const auto column_of = [&](const Item& item, int n) { return item.slice * STATES + (is_live(item, n) ? 64 * n : 0); };

  const auto producer = [&](Stage& stage) {
    for_each_item(shape, piece, slices, [&](const Item& item) {
      const Chunk& chunk = item.chunk;
      const auto load_projection = [&](int to, const TensorMap& map, int tile) {
        UNROLL for (int n = 0; n < STATE_TILES; ++n)
          stage.load(to + n, map, chunk.at(tile, item.group, column_of(item, n)));
      };
      stage.produce([&] {
        UNROLL for (int own = 0; own < CONSUMERS; ++own)
          if (item.first_tile + own < chunk.tiles()) load_projection(2 * own, item.of_B ? B : C, item.first_tile + own);
      });

      const TensorMap& state = item.at_edge() ? (item.of_B ? d_final : initial) : (item.of_B ? d_states : states);
      if (item.has_state(edges)) piece.for_each_p_block(shape, item.group, [&](int head, int channel) {
        const auto load_tiles = [&] {
          UNROLL for (int own = 0; own < CONSUMERS; ++own)
            if (item.first_tile + own < chunk.tiles())
              stage.load(own, item.of_B ? x : dy, chunk.at(item.first_tile + own, head, channel));
          UNROLL for (int n = 0; n < STATE_TILES; ++n)
            stage.load(RIGHT_TILES + n, state,
                       ragged(column_of(item, n), item.slot(), channel, min(BLOCK_P, width - channel), head));
        };
        stage.produce(load_tiles, [&] {
          const float *steps = decays + head * tokens, *running = steps + heads * tokens;
          stage.load_floats(SUM_AT_ROW, running, chunk.first_of(item.first_tile), chunk.end);
          if (!item.of_B) return;
          stage.load_floats(STEP_AT_ROW, steps, chunk.first_of(item.first_tile), chunk.end);
          if (lane_index() == 0) cp_async_4(stage.vectors()[SUM_AT_END], running + chunk.end - 1);
        });
      });

      if (ready) wait_for_flags(flags_of(ready, item.list) + lane_index() % item.flags()), fence_proxy_async_global();
      else griddepcontrol_wait();
      item.for_each_other([&](int other) {
        stage.produce([&] {
          UNROLL for (int own = 0; own < CONSUMERS; ++own) {
            const int tile = item.first_tile + own, r = item.of_B ? other : tile, c = item.of_B ? tile : other;
            if (item.meets(tile, other))
              stage.load(own, d_scores, ragged(BLOCK * c, item.group, chunk.first_of(r), chunk.live_in(r), 0));
          }
          load_projection(RIGHT_TILES, item.of_B ? C : B, other);
        });
      });
    });
    if (blockIdx.x + 1 == gridDim.x) griddepcontrol_wait();
  };

  const auto consumer = [&](Stage& stage, int warp) {
    const int own = warp / 4;
    for_each_item(shape, piece, slices, [&](const Item& item) {
      const Chunk& chunk = item.chunk;
      const int tile = item.first_tile + own, p_blocks = item.has_state(edges) ? piece.count : 0;
      if (tile >= chunk.tiles()) {
        item.for_each_other([&](int) { stage.skip(1); });
        return stage.skip(1 + p_blocks);
      }
      const bool of_B = item.of_B;

      Accumulator total[STATE_TILES] = {};
      Fragment packed[STATE_TILES];
      stage.wait();
      UNROLL for (int n = 0; n < STATE_TILES; ++n) ldmatrix(packed[n], stage.smem_tile(2 * own + n));
      stage.release<true>();
      Accumulator projection[STATE_TILES];  // this tile of B for dB, or of C for dC
      const u32 zero = opaque(lane_index()) / 32;  // or the compiler would widen it again in every step
      UNROLL for (int i = 0; i < 32 * STATE_TILES; ++i) {
        const float2 pair = unpack(packed[i / 32][i % 32 / 2]);
        projection[i / 32][i % 32] = (i % 2 ? pair.y : pair.x) + __uint_as_float(zero);
      }

      const float* const scales = item.at_edge() ? (of_B ? d_final_scale : initial_scale)
          : (of_B ? d_states_scale : states_scale);
      const int first_p_block = item.group * piece.per_group;
      const int row_of_lane = row_of_pair(lane_index());
      const i64 plane = (i64(of_B) * heads * shape.p_blocks() + first_p_block - 1) * slices + item.slice;
      Cursor to_crossings{crossings + plane * tokens + chunk.first_of(tile) + row_of_lane,
                          lane_index() % 4 < 2 && row_of_lane < chunk.live_in(tile)};

      // Each tile of a term is used while the wgmma of the next tile runs, so a term is finished in the next step.
      Accumulator term[STATE_TILES];
      if (STATE_TILES == 2) UNROLL for (int i = 0; i < 32; ++i) term[STATE_TILES - 1][i] = 0.f;
      float decay[2] = {}, weight[2] = {}, crossing[2] = {};
      const auto start_tile = [&](int n) {
        wgmma_fence();
        wgmma_ss<AS_IS, AS_IS>(term[n], stage.operand(own), stage.operand(RIGHT_TILES + n), false);
        wgmma_commit();
      };
      const auto use_tile = [&](int n) {
        UNROLL for (int half = 0; half < 2; ++half) {
          float2 dot = {};
          UNROLL for (int i = half; i < 16; i += 2) {
            dot.x = fmaf(term[n][2 * i], projection[n][2 * i], dot.x);
            dot.y = fmaf(term[n][2 * i + 1], projection[n][2 * i + 1], dot.y);
            total[n][2 * i] = fmaf(term[n][2 * i], weight[half], total[n][2 * i]);
            total[n][2 * i + 1] = fmaf(term[n][2 * i + 1], weight[half], total[n][2 * i + 1]);
          }
          crossing[half] = n == 0 ? dot.x + dot.y : crossing[half] + (is_live(item, n) ? dot.x + dot.y : 0.f);
        }
        fence_operand(total[n]);
      };
      const auto finish_term = [&](int step) {
        if (STATE_TILES == 2) use_tile(STATE_TILES - 1);
        const float sum = fold(decay[0] * crossing[0], decay[1] * crossing[1], 1);
        to_crossings.store(sum + __shfl_xor_sync(~0u, sum, 2), step >= 0, slices * tokens);
      };
      _Pragma("unroll 1") for (int step = 0; step < p_blocks; ++step) {
        const float scale = BF16 ? 1.f
            : __ldg(scales + i64(item.slot()) * heads + (first_p_block + step) / shape.p_blocks());
        stage.wait();
        start_tile(0);
        finish_term(step - 1);
        wgmma_wait<0>();
        fence_operand(term[0]);
        if (STATE_TILES == 2) start_tile(STATE_TILES - 1);
        const Vectors& vectors = stage.vectors();
        UNROLL for (int half = 0; half < 2; ++half) {
          const int row = BLOCK * own + row_of_pair(half);
          const float sum = vectors[SUM_AT_ROW][row], end = vectors[SUM_AT_END][0], size = vectors[STEP_AT_ROW][row];
          decay[half] = exp2_fast(of_B ? end - sum : sum) * scale;
          weight[half] = of_B ? decay[half] * size : decay[half];
        }
        use_tile(0);
        wgmma_wait<0>();
        if (STATE_TILES == 2) fence_operand(term[STATE_TILES - 1]);
        stage.release<false>();
      }
      finish_term(p_blocks - 1);

      item.for_each_other([&](int other) {
        stage.wait();
        if (item.meets(tile, other) && of_B) add_product<TRANSPOSED>(total, stage, own);
        else if (item.meets(tile, other)) add_product<AS_IS>(total, stage, own);
        stage.release<false>();
      });

      const int row = 16 * warp_in_warpgroup();
      UNROLL for (int n = 0; n < STATE_TILES; ++n) {
        const int column = item.slice * STATES + 64 * n;
        u16* const to = (of_B ? dB : dC) + (i64(chunk.first_of(tile) + row) * groups + item.group) * depth + column;
        store_rounded(shared_address(shared) + PIPELINE_BYTES + warp * WARP_SCRATCH_BYTES, total[n],
                      {to, i64(groups) * depth, chunk.live_in(tile) - row, depth - column});
      }
    });
  };
  init_stages();
  sync_block();
  run_roles(producer, consumer, [](int) {});
}
