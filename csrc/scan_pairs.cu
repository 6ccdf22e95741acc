// scan/pairs_kernel.py for Hopper: its equations, buffers and grid.
#include "scan_chunks.cuh"

using Copies = Pipeline<2>;
using ColumnSums = float[4][BLOCK];  // one row a warp
static_assert(Copies::BYTES + 2 * sizeof(ColumnSums) <= SHARED_BYTES, "the route declares too little shared memory");

enum Vector { SUM_AT_ROW, SUM_AT_COLUMN, STEP_AT_COLUMN };

// Two, in turn, so that one barrier a step separates their writers from their readers.
DEVICE ColumnSums& column_sums(int step) { return reinterpret_cast<ColumnSums*>(shared + Copies::BYTES)[step % 2]; }

DEVICE int lag(int i, int e) { return row_of_pair(i) - column_of_pair(i) - e; }

DEVICE void multiply_stage(Accumulator& d, const Copies::Stage& stage, bool add) {
  products_begin();
  multiply_panels<AS_IS, TRANSPOSED>(d, stage.panel(0), stage.panel(1), add);
  products_commit();
  products_wait<0>();
  pin(d);
}

DEVICE void store_diagonal(float* to, const Accumulator& tile, int live) {
  float diagonal[2] = {};
  UNROLL for (int i = 0; i < 32; ++i) diagonal[i / 2 % 2] = lag(i / 2, i % 2) == 0 ? tile[i] : diagonal[i / 2 % 2];
  UNROLL for (int half = 0; half < 2; ++half)
    if (lane_index() % 4 == lane_index() / 8 && row_of_pair(half) < live) to[row_of_pair(half)] = diagonal[half];
}

// Adds each column over a warp's rows. Lanes trade half of what they hold, until lane l has columns 2l and 2l + 1.
DEVICE float2 sum_of_columns(float (&values)[16]) {
  UNROLL for (int round = 0; round < 3; ++round) {
    const int kept = 8 >> round;
    const bool upper = lane_index() & 2 * kept;
    UNROLL for (int v = 0; v < 8; ++v) {
      if (v >= kept) continue;
      const float low = values[v], high = values[v + kept];
      values[v] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 2 * kept);
    }
  }
  return {values[0], values[1]};
}

template <bool ON_DIAGONAL>
DEVICE void add_lane(Accumulator& total, float (&rows)[2], float (&columns)[16], const Accumulator& pair,
                     const Accumulator& scores, const Copies::Vectors& vectors) {
  UNROLL for (int i = 0; i < 16; ++i) {
    const float later = vectors[SUM_AT_ROW][row_of_pair(i)];
    const float2 earlier = pair_at(vectors[SUM_AT_COLUMN], i), steps = pair_at(vectors[STEP_AT_COLUMN], i);
    UNROLL for (int e = 0; e < 2; ++e) {
      const float step = e ? steps.y : steps.x;
      float decayed = pair[2 * i + e] * exp2_fast(later - (e ? earlier.y : earlier.x));
      if (ON_DIAGONAL && lag(i, e) < 0) decayed = 0.f;
      total[2 * i + e] = fmaf(decayed, step, total[2 * i + e]);
      const float weighted = decayed * scores[2 * i + e];
      rows[i % 2] = fmaf(weighted, step, rows[i % 2]);
      columns[i / 2 * 2 + e] = i % 2 ? columns[i / 2 * 2 + e] + weighted : weighted;
    }
  }
}

extern "C" __global__ void __launch_bounds__(128, 3) ssd_pairs_hopper(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
    const __grid_constant__ TensorMap B, const __grid_constant__ TensorMap C,
    const float* decays, u16* d_scores, float* self_scores, float* sums,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate) {
  constexpr int SQUARES = TILES * (TILES + 1) / 2;
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  int r = 0, c = blockIdx.x % SQUARES;
  while (c > r) c -= ++r;
  const int group = blockIdx.x / SQUARES % groups, first_lane = group * shape.lanes_per_group();
  const i64 tokens = shape.tokens();
  Copies copies;

  for_each_chunk(shape, blockIdx.x / SQUARES / groups, [&](const Chunk& chunk) {
    if (r >= chunk.tiles()) return;
    const int live = chunk.live_in(r);
    Accumulator scores = {};
    copies.run(
        (dstate + 63) / 64,
        [&](int step, const Copies::Stage& stage) {
          stage.load(0, C, chunk.at(r, group, 64 * step));
          stage.load(1, B, chunk.at(c, group, 64 * step));
        },
        [&](int, const Copies::Stage& stage) { multiply_stage(scores, stage, true); });
    if (r == c) {
      store_diagonal(self_scores + group * tokens + chunk.first_of(r), scores, live);
      UNROLL for (int i = 0; i < 32; ++i) scores[i] = lag(i / 2, i % 2) > 0 ? scores[i] : 0.f;
    }

    Accumulator total = {};
    const auto sums_of = [&](int step, int slot) {
      return sums + (i64(first_lane + step) * (TILES + 2) + slot) * tokens;
    };
    int head = first_lane / shape.parts(), channel = 0;  // of the next lane to request
    copies.run(
        shape.lanes_per_group(),
        [&](int, const Copies::Stage& stage) {
          stage.load(0, dy, chunk.at(r, head, channel));
          stage.load(1, x, chunk.at(c, head, channel));
          const float *steps = decays + head * tokens, *running = steps + heads * tokens;
          stage.load_vector(SUM_AT_ROW, running, chunk.first_of(r), chunk.end);
          stage.load_vector(SUM_AT_COLUMN, running, chunk.first_of(c), chunk.end);
          stage.load_vector(STEP_AT_COLUMN, steps, chunk.first_of(c), chunk.end);
          channel += 64;
          if (channel >= headdim) channel = 0, ++head;
        },
        [&](int step, const Copies::Stage& stage) {
          Accumulator pair;
          multiply_stage(pair, stage, false);
          float rows[2] = {}, columns[16];
          if (r == c) {
            store_diagonal(sums_of(step, TILES + 1) + chunk.first_of(r), pair, live);
            add_lane<true>(total, rows, columns, pair, scores, stage.vectors());
          } else {
            add_lane<false>(total, rows, columns, pair, scores, stage.vectors());
          }
          store_by_row(sums_of(step, c) + chunk.first_of(r), {sum_of_row(rows[0]), sum_of_row(rows[1])}, live);
          reinterpret_cast<float2*>(column_sums(step)[warp_in_group()])[lane_index()] = sum_of_columns(columns);
        },
        [&](int step) {
          const int t = int(threadIdx.x) - BLOCK;  // the upper warps, since the first one issues the copies
          if (t < 0 || t >= chunk.live_in(c)) return;
          const ColumnSums& parts = column_sums(step);
          sums_of(step, r + 1)[chunk.first_of(c) + t] = (parts[0][t] + parts[1][t]) + (parts[2][t] + parts[3][t]);
        });
    store_tile(d_scores + (group * tokens + chunk.first_of(r)) * CHUNK + BLOCK * c, CHUNK, total, live, BLOCK);
  });
}
