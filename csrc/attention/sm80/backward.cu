// The gradients of attention with mma.sync: dq, or with OF_KEYS, dk and dv. attention/backward_kernel.py has the
// equations and the names.
//
// A thread block takes one tile and owns its gradients, so nothing is atomic. Each warp keeps STRIPS strips of 16 rows
// of its own pair of operands in registers, while the other pair streams through two stages of shared memory.
#include "attention/backward_tile.cuh"
#include "attention/sm80/results.cuh"
#include "ptx/mbarrier.cuh"

constexpr int STRIPS = ROWS / 64;
static_assert(BLOCK == 64 && THREADS == 2 * BLOCK, "a thread copies one statistic of one query");

enum Role { SCORED, PAIRED };  // of an operand, and of the statistic that goes with its products: the lse, or the mean

struct Stage {
  u8 tiles[2][PARTS][SMEM_TILE_BYTES];
  float statistics[2][BLOCK];
};
static_assert(2 * sizeof(Stage) <= SHARED_BYTES, "the route declares too little shared memory");

extern __shared__ __align__(1024) unsigned char shared[];
DEVICE Stage& stage(int step) { return reinterpret_cast<Stage*>(shared)[step & 1]; }

DEVICE int own_row(int strip, int row) { return 16 * (threadIdx.x / 32 * STRIPS + strip) + row_in_square(row); }

// A warp's rows.
struct Own {
  Fragment operands[2][STRIPS][PARTS];
  float statistics[2][STRIPS][2];  // only queries have them
  Accumulator sums[2][STRIPS][PARTS] = {};  // of dq or dk, and of dv

  DEVICE void load(Role role, const Operand& from, const float* statistic, const Sequences& all, const Tile& tile) {
    UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
      const int token = tile.token + min(own_row(i / 2, i), tile.tokens - 1);
      const u32* const row = reinterpret_cast<const u32*>(from.at(tile.row, token, tile.head)) + lane_index() % 4;
      UNROLL for (int j = 0; j < 8 * PARTS; ++j)
        operands[role][i / 2][j / 8][j % 8 * 2 + i % 2] = 8 * j < all.width ? __ldg(row + 4 * j) : 0;
      if (!OF_KEYS)
        statistics[role][i / 2][i % 2] = __ldg(statistic + (tile.row * all.heads + tile.head) * all.queries + token);
    }
  }

  // Meets SQUARES squares of the other side's tokens, from square `first` on. is_seen(strip, row, column) is asked only
  // if `is_edge`.
  template <class Seen>
  DEVICE void meet(const Stage& other, int first, float scale, bool is_edge, Seen is_seen) {
    float products[2][STRIPS][SQUARES][8] = {};
    u32 right[4];
    UNROLL for (int k = 0; k < 4 * PARTS; ++k)
      UNROLL for (int i = 0; i < 2 * SQUARES; ++i) {
        load_right_transposed(right, shared_address(other.tiles[i % 2][k / 4]), first + i / 2, k % 4);
        UNROLL for (int s = 0; s < STRIPS; ++s)
          multiply_square(products[i % 2][s][i / 2], operands[i % 2][s][k / 4] + k % 4 * 4, right);
      }
    if (is_edge)
      UNROLL for (int i = 0; i < 8 * SQUARES * STRIPS; ++i) {
        const int s = i / 8 / SQUARES, j = i / 8 % SQUARES;
        const int column = 16 * (first + j) + column_of_pair(i % 8 / 2) + i % 2;
        if (!is_seen(s, i / 2 % 2, column)) products[SCORED][s][j][i % 8] = __uint_as_float(0xff800000);
      }
    UNROLL for (int j = 0; j < SQUARES; ++j) {
      u32 factors[2][STRIPS][4];  // the slopes, and the weights
      UNROLL for (int i = 0; i < 4; ++i)
        UNROLL for (int s = 0; s < STRIPS; ++s) {
          const auto statistic = [&](Role role) {
            const float* const of_column = other.statistics[role] + 16 * (first + j) + column_of_pair(i);
            if (OF_KEYS) return *reinterpret_cast<const float2*>(of_column);
            return float2{statistics[role][s][i % 2], statistics[role][s][i % 2]};
          };
          const float2 lse = statistic(SCORED), mean = statistic(PAIRED);
          const float *const scores = products[SCORED][s][j] + 2 * i, *const pairs = products[PAIRED][s][j] + 2 * i;
          const float first_weight = exp2_fast(fmaf(scores[0], scale, -lse.x));
          const float second_weight = exp2_fast(fmaf(scores[1], scale, -lse.y));
          factors[SCORED][s][i] = pack(first_weight * (pairs[0] - mean.x), second_weight * (pairs[1] - mean.y));
          factors[PAIRED][s][i] = pack(first_weight, second_weight);
        }
      UNROLL for (int role = OF_KEYS; role >= 0; --role)
        UNROLL for (int n = 0; n < 4 * PARTS; ++n) {
          load_right(right, shared_address(other.tiles[role][n / 4]), first + j, n % 4);
          UNROLL for (int s = 0; s < STRIPS; ++s)
            multiply_square(sums[role][s][n / 4] + n % 4 * 8, factors[role][s], right);
        }
    }
  }

  DEVICE void store(Role role, u16* gradient, float factor, i64 share_size, const Sequences& all, const Tile& tile) {
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      for_elements(sums[role][s], [&](float& sum, int, int) { sum = fmaf(sum, factor, 0.f); });
      Fragment rounded[PARTS];
      narrow(rounded, sums[role][s]);
      UNROLL for (int row = 0; row < 2; ++row) {
        const i64 token = i64(tile.row) * (OF_KEYS ? all.capacity : all.queries) + tile.token + own_row(s, row);
        const i64 at = (token * own_heads(all) + tile.head) * all.width;
        const int width = own_row(s, row) < tile.tokens ? all.width : 0;
        if (squads_of(all) == 1) store_rounded_row(gradient + at, rounded, row, width);
        else store_row(reinterpret_cast<float*>(gradient) + tile.piece * share_size + at, sums[role][s], row, width);
      }
    }
  }
};

// `gradient` is dq or dk. With several squads, it and `dv` hold a share of `share_size` floats for each.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_backward_mma(
    OPERAND(own_scored), OPERAND(own_paired), OPERAND(other_scored), OPERAND(other_paired),
    u16* gradient, u16* dv, const float* lse, const float* means, float scale, float gradient_scale,
    SEQUENCES_PARAMETERS, ORDER_PARAMETERS, i64 share_size) {
  const Sequences all{SEQUENCES_ARGUMENTS};
  const Order order{ORDER_ARGUMENTS};
  const Tile tile = locate(all, order, order[blockIdx.x]);
  if (!tile.tokens) return;
  const int first_head = OF_KEYS ? tile.head * group + tile.piece * SQUAD : tile.head / u32(group);
  const auto request = [&](const Steps& steps) {
    const int head = first_head + steps.turn, token = tile.start + steps.block * BLOCK;
    const int count = tile.length - steps.block * BLOCK;
    Stage& to = stage(steps.left);
    UNROLL for (int role = 0; role < 2; ++role) {
      const Operand from = role == SCORED ? OF(other_scored) : OF(other_paired);
      const TileCopier copier({from.at(tile.row, token, head), from.token, count, width});
      UNROLL for (int part = 0; part < PARTS; ++part)
        copier.request(shared_address(to.tiles[role][part]), 0, 64 * part);
    }
    const int at = (tile.row * heads + head) * queries + token + min(int(threadIdx.x % BLOCK), count - 1);
    const int role = threadIdx.x / BLOCK;
    if (OF_KEYS) cp_async_4(to.statistics[role] + threadIdx.x % BLOCK, (role == SCORED ? lse : means) + at);
    cp_async_commit();
  };

  Steps steps(all, tile.piece, tile.begin, tile.end);
  request(steps);
  Own own;
  own.load(SCORED, OF(own_scored), lse, all, tile), own.load(PAIRED, OF(own_paired), means, all, tile);
  _Pragma("unroll 1") while (steps.left) {
    const Stage& other = stage(steps.left);
    const int position = tile.position - steps.block * BLOCK, last = tile.length - 1 - steps.block * BLOCK;
    const int from = position - reach_of(all).before, to = position + reach_of(all).after;
    const bool is_edge = from + ROWS - 1 > 0 || min(to, last) < BLOCK - 1;
    cp_async_wait<0>();
    sync_block_unfenced();
    if (steps.advance()) request(steps);
    _Pragma("unroll 1") for (int square = 0; square < 4; square += SQUARES)
      own.meet(other, square, scale, is_edge, [&](int strip, int row, int column) {
        return column >= from + own_row(strip, row) & column <= min(to + own_row(strip, row), last);
      });
  }
  own.store(SCORED, gradient, gradient_scale, share_size, all, tile);
  if (OF_KEYS) own.store(PAIRED, dv, 1.f, share_size, all, tile);
}
