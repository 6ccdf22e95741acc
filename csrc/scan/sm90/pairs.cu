// The gradient of C·Bᵀ for each pair of tokens within a chunk, on Hopper. The equations and buffers are those of
// scan/pairs_kernel.py.
//
// A work item is one group and one of the three quadrants of a chunk's pairs that are not above the diagonal. A
// quadrant is 2×2 tiles. Each consumer takes one column of them, and adds up the group's heads in its registers.
#include "ptx/griddepcontrol.cuh"
#include "scan/sm90/chunk_pipeline.cuh"
#include "scan/sm90/overlaps.cuh"

using ColumnSums = float[4][BLOCK];  // one row for each warp
static_assert(PIPELINE_BYTES + 2 * CONSUMERS * sizeof(ColumnSums) <= SHARED_BYTES,
              "the route declares too little shared memory");

enum Vector { SUM_AT_ROW, SUM_AT_COLUMN, STEP_AT_COLUMN };
constexpr int ROW_TILES = 0, COLUMN_TILES = 2;  // where a stage holds the two tiles of each operand

struct Quadrant { Chunk chunk; int group, r, c; };  // r and c are its first tile's row and column
struct Results { u16* d_scores; float *self_scores, *sums; };

template <class Body>
DEVICE void for_each_quadrant(const Shape& shape, const Piece& piece, Body body) {
  piece.for_each_item<3>(shape.groups * shape.chunk_numbers(), [&](u32 kind, u32 rest) {
    const Quadrant quadrant{shape.chunk(rest / shape.groups), int(rest % shape.groups), kind > 0 ? 2 : 0,
        kind > 1 ? 2 : 0};
    if (quadrant.r < quadrant.chunk.tiles()) body(quadrant);
  });
}

DEVICE void load_operands(const Stage& stage, const Quadrant& q, const TensorMap& by_row, const TensorMap& by_column,
                          int head, int column) {
  UNROLL for (int i = 0; i < 2; ++i) {
    if (q.r + i < q.chunk.tiles()) stage.load(ROW_TILES + i, by_row, q.chunk.at(q.r + i, head, column));
    if (q.c + i < q.chunk.tiles()) stage.load(COLUMN_TILES + i, by_column, q.chunk.at(q.c + i, head, column));
  }
}

// A consumer's COUNT tiles in one column. If DIAGONAL, the first of them lies on the diagonal.
template <int COUNT, bool DIAGONAL>
struct Column {
  int own, first;  // its column within the quadrant, and its first row
  Accumulator scores[COUNT] = {}, total[COUNT] = {};

  DEVICE void start_multiplying(Accumulator (&d)[COUNT], const Stage& stage, bool add) const {
    stage.wait();
    wgmma_fence();
    UNROLL for (int t = 0; t < COUNT; ++t)
      wgmma_ss<AS_IS, TRANSPOSED>(d[t], stage.operand(ROW_TILES + first + t), stage.operand(COLUMN_TILES + own), add);
    wgmma_commit();
  }

  DEVICE static void finish_multiplying(Accumulator (&d)[COUNT]) {
    wgmma_wait<0>();
    UNROLL for (int t = 0; t < COUNT; ++t) fence_operand(d[t]);
  }

  // Below the diagonal a pair's decay is the product of two factors, which meet at the column tile's last token. That
  // takes an exponential for each row and column, not for each pair.
  DEVICE void add_p_block(float (&rows)[COUNT][2], float (&columns)[16], const Accumulator (&pair)[COUNT],
                          const Vectors& vectors, u32 causal) {
    const float *const earlier_sums = vectors[SUM_AT_COLUMN] + BLOCK * own,
        *const steps = vectors[STEP_AT_COLUMN] + BLOCK * own;
    const float middle = earlier_sums[BLOCK - 1];
    float later[COUNT][2];  // a running sum on the diagonal, and a factor below it
    UNROLL for (int t = 0; t < COUNT; ++t)
      UNROLL for (int half = 0; half < 2; ++half) {
        const float sum = vectors[SUM_AT_ROW][BLOCK * (first + t) + row_of_pair(half)];
        later[t][half] = DIAGONAL && t == 0 ? sum : exp2_fast(sum - middle);
        rows[t][half] = 0.f;
      }
    UNROLL for (int j = 0; j < 8; ++j) {
      const float2 earlier_pair = pair_at(earlier_sums, 2 * j), step_pair = pair_at(steps, 2 * j);
      UNROLL for (int e = 0; e < 2; ++e) {
        const float earlier = e ? earlier_pair.y : earlier_pair.x, step = e ? step_pair.y : step_pair.x;
        const auto add = [&](int t, int half, float decayed, float weight) {
          const int i = 4 * j + 2 * half + e;
          const float weighted = decayed * scores[t][i];
          total[t][i] = fmaf(decayed, weight, total[t][i]);
          rows[t][half] = fmaf(weighted, weight, rows[t][half]);
          return weighted;
        };
        float& column = columns[2 * j + e];
        if (COUNT > DIAGONAL) {
          const float factor = exp2_fast(middle - earlier), weight = factor * step;
          UNROLL for (int t = DIAGONAL; t < COUNT; ++t)
            UNROLL for (int half = 0; half < 2; ++half) {
              const float weighted = add(t, half, pair[t][4 * j + 2 * half + e] * later[t][half], weight);
              column = t == DIAGONAL && half == 0 ? weighted : column + weighted;
            }
          column *= factor;
        }
        if (DIAGONAL) UNROLL for (int half = 0; half < 2; ++half) {
          const float decayed = pair[0][4 * j + 2 * half + e] * exp2_fast(later[0][half] - earlier);
          const float weighted = add(0, half, causal >> 4 * j + 2 * half + e & 1 ? decayed : 0.f, step);
          column = COUNT == 1 && half == 0 ? weighted : column + weighted;
        }
      }
    }
  }

  // Adds a P block's sums across threads, and stores them. The warps' sums are double-buffered, so one barrier in each
  // step separates their writers from their readers.
  DEVICE void store_sums(float* sums, i64 tokens, const Quadrant& q, int step, float (&rows)[COUNT][2],
      float (&columns)[16]) const {
    const int r = q.r + first, c = q.c + own;
    ColumnSums& parts = reinterpret_cast<ColumnSums*>(shared + PIPELINE_BYTES)[2 * own + step % 2];
    reinterpret_cast<float2*>(parts[warp_in_warpgroup()])[lane_index()] = sum_of_columns(columns);
    UNROLL for (int t = 0; t < COUNT; ++t)
      store_by_row(sums + c * tokens + BLOCK * (r + t), {sum_of_row(rows[t][0]), sum_of_row(rows[t][1])},
          q.chunk.live_in(r + t));
    sync_warpgroup_unfenced(1 + own);  // neither TMA nor wgmma touches the sums
    // The first tile's slot gets the column sums of both, and the second's gets zeros.
    const int token = threadIdx.x % BLOCK, t = threadIdx.x / BLOCK % 2;
    const float sum = (parts[0][token] + parts[1][token]) + (parts[2][token] + parts[3][token]);
    if (t < COUNT && token < q.chunk.live_in(c)) sums[(r + t + 1) * tokens + BLOCK * c + token] = t ? 0.f : sum;
  }

  DEVICE void run(Stage& stage, Exchange& exchange, const Shape& shape, const Piece& piece, const Quadrant& q,
      const Results& results) {
    const Chunk& chunk = q.chunk;
    const int r = q.r + first, c = q.c + own;
    const i64 tokens = shape.tokens(), p_block_stride = (TILES + 2) * tokens;
    _Pragma("unroll 1") for (int n = 0; n < shape.dstate; n += 64) {
      start_multiplying(scores, stage, true);
      finish_multiplying(scores);
      stage.release<false>();
    }
    u32 causal = 0;  // a bit for each element on or below the diagonal
    if (DIAGONAL) {
      if (piece.first == 0)
        store_diagonal(results.self_scores + q.group * tokens + chunk.first_of(r), scores[0], chunk.live_in(r));
      UNROLL for (int i = 0; i < 32; ++i) {
        scores[0][i] = lag(i / 2, i % 2) > 0 ? scores[0][i] : 0.f;
        causal |= u32(lag(i / 2, i % 2) >= 0) << i;
      }
      causal = opaque(causal);
    }

    float* sums = results.sums + (q.group * piece.per_group + piece.first) * p_block_stride + chunk.first;
    _Pragma("unroll 1") for (int step = 0; step < piece.count; ++step, sums += p_block_stride) {
      Accumulator pair[COUNT];
      float rows[COUNT][2], columns[16];
      start_multiplying(pair, stage, false);
      finish_multiplying(pair);
      if (DIAGONAL) store_diagonal(sums + (TILES + 1) * tokens + BLOCK * r, pair[0], chunk.live_in(r));
      add_p_block(rows, columns, pair, stage.vectors(), causal);
      stage.release<false>();
      store_sums(sums, tokens, q, step, rows, columns);
    }
    sync_warpgroup_unfenced(1 + own);  // the next item begins with the first buffer
    const int row = 16 * warp_in_warpgroup();
    exchange.store(total, piece, [&](int t) {
      u16* const to = results.d_scores + (q.group * tokens + chunk.first_of(r + t) + row) * CHUNK + BLOCK * c;
      return Place{to, CHUNK, chunk.live_in(r + t) - row, BLOCK};
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(2, 1, 1) ssd_pairs_hopper(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
    const __grid_constant__ TensorMap B, const __grid_constant__ TensorMap C,
    const uint4* states, const uint4* initial, const uint4* d_states, const uint4* d_final,
    const float* decays, u16* d_scores, float* self_scores, float* sums, float* overlaps,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate) {
  griddepcontrol_launch_dependents();
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  const Piece piece(shape);
  const auto producer = [&](Stage& stage) {
    for_each_quadrant(shape, piece, [&](const Quadrant& q) {
      _Pragma("unroll 1") for (int n = 0; n < dstate; n += 64)
        stage.produce([&] { load_operands(stage, q, C, B, q.group, n); });
      piece.for_each_p_block(shape, q.group, [&](int head, int channel) {
        stage.produce([&] { load_operands(stage, q, dy, x, head, channel); }, [&] {
          const float *steps = decays + head * shape.tokens(), *running = steps + heads * shape.tokens();
          stage.load_floats(SUM_AT_ROW, running, q.chunk.first_of(q.r), q.chunk.end);
          stage.load_floats(SUM_AT_COLUMN, running, q.chunk.first_of(q.c), q.chunk.end);
          stage.load_floats(STEP_AT_COLUMN, steps, q.chunk.first_of(q.c), q.chunk.end);
        });
      });
    });
  };
  const auto consumer = [&](Stage& stage, Exchange& exchange, int own) {
    const Results results{d_scores, self_scores, sums};
    for_each_quadrant(shape, piece, [&](const Quadrant& q) {
      const bool diagonal = q.r == q.c;
      const int first = diagonal ? own : 0, count = min(q.chunk.tiles() - q.r, 2) - first;
      if (count == 0) stage.skip((dstate + 63) / 64 + piece.count);
      else if (diagonal && count == 1) Column<1, true>{own, first}.run(stage, exchange, shape, piece, q, results);
      else if (diagonal) Column<2, true>{own, 0}.run(stage, exchange, shape, piece, q, results);
      else if (count == 1) Column<1, false>{own, 0}.run(stage, exchange, shape, piece, q, results);
      else Column<2, false>{own, 0}.run(stage, exchange, shape, piece, q, results);
    });
  };
  run_roles(piece, producer, consumer, [&](int warp) {
    compute_overlaps(overlaps, {states, initial, d_states, d_final}, shape, warp * gridDim.x + blockIdx.x,
                     SPARE_WARPS * gridDim.x);
  });
}
