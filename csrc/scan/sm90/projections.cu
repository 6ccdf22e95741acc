// The gradients of B and C, on Hopper. The equations and buffers are those of scan/projections_kernel.py.
//
// A work item is half a chunk of dB or dC, for one group and STATES columns. Each consumer takes one tile of tokens.
// The kernel runs beside pairs.cu, so it adds the terms that need that kernel's `d_scores` last.
#include "ptx/griddepcontrol.cuh"
#include "scan/sm90/chunk_pipeline.cuh"

constexpr int STATE_TILES = STATES / 64;
constexpr int RIGHT_TILES = CONSUMERS;  // a stage holds each consumer's A operand, then the B operand that they share
static_assert(STATE_TILES <= 2 && PIPELINE_BYTES <= SHARED_BYTES, "the route declares too little shared memory");

enum Vector { SUM_AT_ROW, STEP_AT_ROW, SUM_AT_END };

struct Item {
  Chunk chunk;
  int group, first_tile, slice;
  bool of_B;
  // Within the chunk, a token's dB takes terms from later tiles, and its dC from earlier ones.
  template <class Visit>
  DEVICE void for_each_other(const Piece& piece, Visit visit) const {
    const int split = piece.is_split(), end = of_B ? chunk.tiles() : min(first_tile + CONSUMERS, chunk.tiles());
    _Pragma("unroll 1") for (int other = (of_B ? first_tile : 0) + split * piece.rank; other < end; other += 1 + split)
      visit(other);
  }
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
  const u32 numbers = shape.chunk_numbers();
  piece.for_each_item<4>(slices * shape.groups * numbers, [&](u32 kind, u32 rest) {
    // A row's first chunk usually has no state for dC, and its last none for dB. Both come last, to even out the SMs.
    const bool of_B = kind >= 2;
    const u32 number = rest / slices / shape.groups + (of_B || shape.spans ? 0 : shape.batch);
    const Item item{shape.chunk(number - (number >= numbers ? numbers : 0)), int(rest / slices % shape.groups),
                    int(kind % 2 * CONSUMERS), int(rest % slices), of_B};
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

// `edges` has bit 0 if there are initial states, and bit 1 if the last states have a gradient.
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(2, 1, 1) ssd_projections_hopper(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
    const __grid_constant__ TensorMap B, const __grid_constant__ TensorMap C,
    const __grid_constant__ TensorMap states, const __grid_constant__ TensorMap initial,
    const __grid_constant__ TensorMap d_states, const __grid_constant__ TensorMap d_final,
    const __grid_constant__ TensorMap d_scores, int edges,
    const float* states_scale, const float* initial_scale, const float* d_states_scale, const float* d_final_scale,
    const float* decays, float* crossings, u16* dB, u16* dC,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate) {
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  const int slices = (dstate + STATES - 1) / STATES, width = padded(headdim), depth = padded(dstate);
  const i64 tokens = shape.tokens();
  const Piece piece(shape);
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

      griddepcontrol_wait();
      item.for_each_other(piece, [&](int other) {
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
  };

  const auto consumer = [&](Stage& stage, Exchange& exchange, int own) {
    for_each_item(shape, piece, slices, [&](const Item& item) {
      const Chunk& chunk = item.chunk;
      const int tile = item.first_tile + own, p_blocks = item.has_state(edges) ? piece.count : 0;
      if (tile >= chunk.tiles()) {
        item.for_each_other(piece, [&](int) { stage.skip(1); });
        return stage.skip(1 + p_blocks);
      }
      const bool of_B = item.of_B;

      Accumulator total[STATE_TILES] = {};
      Fragment projection[STATE_TILES];  // this tile of B for dB, or of C for dC
      stage.wait();
      UNROLL for (int n = 0; n < STATE_TILES; ++n) ldmatrix(projection[n], stage.smem_tile(2 * own + n));
      stage.release<true>();

      const float* const scales = item.at_edge() ? (of_B ? d_final_scale : initial_scale)
          : (of_B ? d_states_scale : states_scale);
      const int first_p_block = item.group * piece.per_group + piece.first;
      float* crossings_at = crossings + chunk.first_of(tile) +
                            ((i64(of_B) * heads * shape.p_blocks() + first_p_block) * slices + item.slice) * tokens;
      _Pragma("unroll 1") for (int step = 0; step < p_blocks; ++step, crossings_at += slices * tokens) {
        const float scale = BF16 ? 1.f
            : __ldg(scales + i64(item.slot()) * heads + (first_p_block + step) / shape.p_blocks());
        Accumulator term[STATE_TILES];
        float decay[2], weight[2], crossing[2];
        stage.wait();
        const Vectors& vectors = stage.vectors();
        UNROLL for (int half = 0; half < 2; ++half) {
          const int row = BLOCK * own + row_of_pair(half);
          const float sum = vectors[SUM_AT_ROW][row], end = vectors[SUM_AT_END][0], size = vectors[STEP_AT_ROW][row];
          decay[half] = exp2_fast(of_B ? end - sum : sum) * scale;
          weight[half] = of_B ? decay[half] * size : decay[half];
        }
        start_multiplying<AS_IS>(term, stage, own, false);
        UNROLL for (int n = 0; n < STATE_TILES; ++n) {
          if (n + 1 < STATE_TILES) wgmma_wait<1>();
          else wgmma_wait<0>(), stage.release<false>();
          fence_operand(term[n]);
          UNROLL for (int half = 0; half < 2; ++half) {
            float2 dot = {};
            UNROLL for (int i = half; i < 16; i += 2) {
              dot.x = fmaf(term[n][2 * i], unpack(projection[n][i]).x, dot.x);
              dot.y = fmaf(term[n][2 * i + 1], unpack(projection[n][i]).y, dot.y);
              total[n][2 * i] = fmaf(term[n][2 * i], weight[half], total[n][2 * i]);
              total[n][2 * i + 1] = fmaf(term[n][2 * i + 1], weight[half], total[n][2 * i + 1]);
            }
            crossing[half] = n == 0 ? dot.x + dot.y : crossing[half] + (is_live(item, n) ? dot.x + dot.y : 0.f);
          }
        }
        store_by_row(crossings_at, {decay[0] * sum_of_row(crossing[0]), decay[1] * sum_of_row(crossing[1])},
            chunk.live_in(tile));
      }

      item.for_each_other(piece, [&](int other) {
        stage.wait();
        if (item.meets(tile, other) && of_B) add_product<TRANSPOSED>(total, stage, own);
        else if (item.meets(tile, other)) add_product<AS_IS>(total, stage, own);
        stage.release<false>();
      });

      const int row = 16 * warp_in_warpgroup();
      exchange.store(total, piece, [&](int n) {
        const int column = item.slice * STATES + 64 * n;
        u16* const to = (of_B ? dB : dC) + (i64(chunk.first_of(tile) + row) * groups + item.group) * depth + column;
        return Place{to, i64(groups) * depth, chunk.live_in(tile) - row, depth - column};
      });
    });
  };
  run_roles(piece, producer, consumer, [](int) {});
}
