// A consumer of pairs.cu. It holds one column of a quadrant's tiles, and adds up the group's P blocks in its registers.
//
// Sums across threads are slow, because shuffles and shared memory wait behind the running wgmmas. So a step's sums are
// added and stored during the next step's wgmma, when the consumer has nothing else to do.
#pragma once
#include "scan/sm90/pairs_exchange.cuh"

enum Vector { SUM_AT_ROW, SUM_AT_COLUMN, STEP_AT_COLUMN };
constexpr int ROW_TILES = 0, COLUMN_TILES = 2;  // where a stage holds the two tiles of each operand

// r and c are its first tile's row and column, and `list` is as for `flags_of`.
struct Quadrant { Chunk chunk; u32 list; int group, kind, r, c; };
struct Results { u16* d_scores; float *self_scores, *sums; };

// What a consumer's warps hand to each other. Steps take turns with two of these, so one barrier a step is enough.
// A "square" is 16 columns of a warp's 16 rows. A thread has four of its columns, which lie side by side here.
struct Scratch {
  float4 column_sums[4][4][32];  // by warp, square and lane
  float4 weights[4][4], factors[4][4], sums[4][4], steps[4][4];  // of the columns, by square and place in a quad
};
static_assert(EXCHANGE_END + 2 * CONSUMERS * sizeof(Scratch) <= SHARED_BYTES,
              "the route declares too little shared memory");

DEVICE float& at(float4& vector, int i) { return (&vector.x)[i]; }

// The element of an accumulator in a thread's column `j` of square `k`.
DEVICE constexpr int element(int k, int j, int half) { return 8 * k + j / 2 * 4 + 2 * half + j % 2; }

// COUNT tiles. If DIAGONAL, the first of them lies on the diagonal.
template <int COUNT, bool DIAGONAL>
struct Column {
  static constexpr bool BELOW = COUNT > DIAGONAL;  // whether some tile lies below the diagonal
  int own, first;  // its column within the quadrant, and its first row
  Accumulator scores[COUNT] = {}, total[COUNT] = {};
  float rows[2][2] = {};  // this thread's share of the step's row sums, by tile and half

  DEVICE Scratch& scratch(int step) const {
    return reinterpret_cast<Scratch*>(shared + EXCHANGE_END)[2 * own + (step & 1)];
  }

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
  // takes an exponential for each row and column, not for each pair. `later` has the rows' factors.
  DEVICE void add_below(float4 (&columns)[4], const Accumulator (&pair)[COUNT], const float (&later)[COUNT][2],
                        const Scratch& scratch) {
    UNROLL for (int k = 0; k < 4; ++k) {
      float4 weights = scratch.weights[k][lane_index() % 4];
      UNROLL for (int j = 0; j < 4; ++j)
        UNROLL for (int t = DIAGONAL; t < COUNT; ++t)
          UNROLL for (int half = 0; half < 2; ++half) {
            const int i = element(k, j, half);
            const float decayed = pair[t][i] * later[t][half], weighted = decayed * scores[t][i];
            total[t][i] = fmaf(decayed, at(weights, j), total[t][i]);
            rows[t][half] = k + j == 0 ? weighted * at(weights, j) : fmaf(weighted, at(weights, j), rows[t][half]);
            at(columns[k], j) = t == DIAGONAL && half == 0 ? weighted : at(columns[k], j) + weighted;
          }
      if (DIAGONAL) {
        float4 factors = scratch.factors[k][lane_index() % 4];
        UNROLL for (int j = 0; j < 4; ++j) at(columns[k], j) *= at(factors, j);
      }
    }
  }

  // The squares after a warp's own are empty, so each warp has code of its own. Gives the diagonal of `pair` too.
  template <int WARP>
  DEVICE void add_diagonal(float4 (&columns)[4], float (&diagonal)[2], const Accumulator& pair, const float (&later)[2],
                           const Scratch& scratch) {
    const int lag = lane_index() / 4 - column_of_pair(0);
    rows[0][0] = rows[0][1] = 0.f;
    UNROLL for (int j = 0; j < 4 * (WARP + 1); j += 2) {
      float4 sums = scratch.sums[j / 4][lane_index() % 4], steps = scratch.steps[j / 4][lane_index() % 4];
      UNROLL for (int e = 0; e < 2; ++e)
        UNROLL for (int half = 0; half < 2; ++half) {
          const int i = 2 * j + 2 * half + e, ahead = j / 2 - (2 * WARP + half);  // in blocks of 8 × 8
          if (ahead > 0) continue;
          const float step = at(steps, j % 4 + e);
          const float term = pair[i] * exp2_fast(later[half] - at(sums, j % 4 + e));
          const float decayed = ahead < 0 || lag >= e ? term : 0.f, weighted = decayed * scores[0][i];
          total[0][i] = fmaf(decayed, step, total[0][i]);
          rows[0][half] = fmaf(weighted, step, rows[0][half]);
          at(columns[j / 4], j % 4 + e) += weighted;
        }
    }
    UNROLL for (int half = 0; half < 2; ++half)
      diagonal[half] = lag % 2 ? pair[8 * WARP + 6 * half + 1] : pair[8 * WARP + 6 * half];
  }

  // Lane l of a quad gets the sum of rows[l / 2][l % 2].
  DEVICE float sum_of_rows() const {
    const float top = fold(rows[0][0], rows[0][1], 1);
    return COUNT == 1 ? top + __shfl_xor_sync(~0u, top, 2) : fold(top, fold(rows[1][0], rows[1][1], 1), 2);
  }

  // Each warp adds up one square's columns. Lanes l and l + 16 get the sum of column `own_column`.
  DEVICE static int own_column() {
    const int lane = lane_index();
    return 16 * warp_in_warpgroup() + lane / 2 % 2 * 8 + lane / 4 % 4 * 2 + lane % 2;
  }

  DEVICE static float sum_of_columns(const Scratch& scratch) {
    float sums[4];
    UNROLL for (int warp = 0; warp < 4; ++warp) {
      const float* const parts = &scratch.column_sums[warp][warp_in_warpgroup()][0].x + lane_index();
      sums[warp] = (parts[0] + parts[32]) + (parts[64] + parts[96]);
    }
    const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return sum + __shfl_xor_sync(~0u, sum, 16);
  }

  DEVICE void run(Stage& stage, Exchange& exchange, const Shape& shape, const Piece& piece, const Quadrant& q,
                  const Results& results) {
    const Chunk& chunk = q.chunk;
    const int r = q.r + first, c = q.c + own, lane = lane_index(), warp = __shfl_sync(~0u, warp_in_warpgroup(), 0);
    const i64 tokens = shape.tokens(), planes = (TILES + 2) * tokens, stride = planes << piece.split;
    _Pragma("unroll 1") for (int n = 0; n < shape.dstate; n += 64) {
      start_multiplying(scores, stage, true);
      finish_multiplying(scores);
      stage.release<false>();
    }
    if (DIAGONAL) {
      if (piece.first == 0)
        store_diagonal(results.self_scores + q.group * tokens + chunk.first_of(r), scores[0], chunk.live_in(r));
      UNROLL for (int i = 0; i < 32; ++i) scores[0][i] = lag(i / 2, i % 2) > 0 ? scores[0][i] : 0.f;
    }

    float* const sums = results.sums + (q.group * piece.per_group + piece.first) * planes + chunk.first;
    const auto cursor = [&](int plane, int token, bool owns, bool is_late) {
      return Cursor{sums + plane * tokens + token - is_late * stride, owns && token < chunk.end - chunk.first};
    };
    // The first tile's plane gets the column sums of both, and the second's gets zeros.
    Cursor to_rows = cursor(c, BLOCK * (r + lane / 2 % 2) + row_of_pair(lane), lane / 2 % 2 < COUNT, true);
    Cursor to_columns = cursor(r + 1 + lane / 16, BLOCK * c + own_column(), lane / 16 < COUNT, true);
    Cursor to_diagonal = cursor(TILES + 1, BLOCK * r + row_of_pair(lane ^ lane / 8), lane / 2 % 2 == lane / 16, false);
    float factor = 0.f;  // of `own_column`
    const auto store_sums = [&](int step) {
      to_rows.store(sum_of_rows(), step >= 0, stride);
      sync_warpgroup_unfenced(1 + own);  // neither TMA nor wgmma touches the scratch
      const float sum = sum_of_columns(scratch(step));
      to_columns.store(lane >= 16 ? 0.f : DIAGONAL ? sum : sum * factor, step >= 0, stride);
    };

    _Pragma("unroll 1") for (int step = 0; step < piece.count; ++step) {
      Accumulator pair[COUNT];
      start_multiplying(pair, stage, false);
      const Vectors& vectors = stage.vectors();
      const float middle = vectors[SUM_AT_COLUMN][BLOCK * own + BLOCK - 1];
      float later[COUNT][2];  // a running sum on the diagonal, and a factor below it
      UNROLL for (int i = 0; i < 2 * COUNT; ++i) {
        const float sum = vectors[SUM_AT_ROW][BLOCK * (first + i / 2) + row_of_pair(i)];
        later[i / 2][i % 2] = DIAGONAL && i < 2 ? sum : exp2_fast(sum - middle);
      }
      const float sum = vectors[SUM_AT_COLUMN][BLOCK * own + own_column()], next_factor = exp2_fast(middle - sum);
      const float size = vectors[STEP_AT_COLUMN][BLOCK * own + own_column()];
      const int place = lane / 16 * BLOCK + lane % 16;  // the upper lanes write the array that follows
      if (BELOW) (&scratch(step).weights[warp][0].x)[place] = lane < 16 ? next_factor * size : next_factor;
      if (DIAGONAL) (&scratch(step).sums[warp][0].x)[place] = lane < 16 ? sum : size;
      store_sums(step - 1);
      factor = next_factor;
      finish_multiplying(pair);
      stage.release<false>();

      float4 columns[4] = {};
      if (BELOW) add_below(columns, pair, later, scratch(step));
      if (DIAGONAL) {
        float diagonal[2];
        if (warp == 3) add_diagonal<3>(columns, diagonal, pair[0], later[0], scratch(step));
        else if (warp == 2) add_diagonal<2>(columns, diagonal, pair[0], later[0], scratch(step));
        else if (warp == 1) add_diagonal<1>(columns, diagonal, pair[0], later[0], scratch(step));
        else add_diagonal<0>(columns, diagonal, pair[0], later[0], scratch(step));
        const float lower = __shfl_xor_sync(~0u, diagonal[1], 1);
        to_diagonal.store(lane % 4 == lane / 8 ? diagonal[0] : lower, true, stride);
      }
      UNROLL for (int k = 0; k < 4; ++k) scratch(step).column_sums[warp][k][lane] = columns[k];
    }
    store_sums(piece.count - 1);
    exchange.store(total, piece, [&](int t) {
      u16* const to = results.d_scores + (q.group * tokens + chunk.first_of(r + t) + 16 * warp) * CHUNK + BLOCK * c;
      return Place{to, CHUNK, chunk.live_in(r + t) - 16 * warp, BLOCK};
    });
  }
};
