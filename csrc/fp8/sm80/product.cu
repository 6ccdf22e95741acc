// out = epilogue(Σ over blocks of a_scale·b_scale·(a·bᵀ)) by mma.sync and cp.async, for NVIDIA GPUs other than Hopper.
//
// A thread block owns a 128×128 tile, and each of its eight warps 64×32 of that. A stage holds two pieces of 32 terms.
// A block is four pieces, or one if either operand has a scale for each 32. Its sum starts from zero, and then
//     total = fma(sum, a_scale·b_scale, total)
// in ascending order, so m has no say in a row's bits.
#include "fp8/sm80/piece.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mbarrier.cuh"

constexpr int TILE = 128, PIECE = 32, PIECES = 2, STAGE_TERMS = PIECES * PIECE;

struct Stage {
  u8 values[2][TILE * STAGE_TERMS];  // of a, and of b
  float scales[PIECES][2][TILE];     // only of a piece that ends a block
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES, "the route declares too little shared memory");

struct Terms {
  int count, block;

  DEVICE bool ends_block(int first) const { return ((first + PIECE) & (block - 1)) == 0 || first + PIECE >= count; }
};

// A thread copies a vector from each of two rows of an operand. What lies past an edge becomes zeros.
struct ValueLoader {
  const u8* from;
  i64 stride;
  int rows;

  DEVICE ValueLoader(const Input* matrix, i64 offset, i64 stride, int rows)
      : from(reinterpret_cast<const u8*>(matrix) + offset + threadIdx.x / 4 * stride + threadIdx.x % 4 * 16),
        stride(stride), rows(rows - threadIdx.x / 4) {}

  DEVICE void load(u8* to, int first, int count) const {
    const u32 place = shared_address(to) + swizzle_64b(threadIdx.x / 4, threadIdx.x % 4);
    const bool has_terms = first + int(threadIdx.x % 4 * 16) < count;
    UNROLL for (int row = 0; row < TILE; row += TILE / 2)
      cp_async_16(place + row * STAGE_TERMS, from + row * stride + first, has_terms && row < rows);
  }
};

// Half of the threads copy a scale of a each, and the others one of b. Those past an edge meet no sum that is stored.
struct ScaleLoader {
  const float* from;
  i64 unit;
  int shift;
  bool exists;

  DEVICE ScaleLoader(const Scales& scales, int shift, int matrix, int first, int rows)
      : from(scales.of(matrix, first + threadIdx.x % TILE)), unit(scales.unit), shift(shift),
        exists(int(threadIdx.x % TILE) < rows) {}

  DEVICE void load(float (&to)[2][TILE], int first) const {
    if (exists) cp_async_4(&to[threadIdx.x / TILE][threadIdx.x % TILE], from + (first >> shift) * unit);
  }
};

// Adds a block's sums to the totals, and clears them. `a` and `b` are the scales of the thread's first row and column.
DEVICE void promote(float (&totals)[64], Sums& sums, const float* a, const float* b, int rows, float unit) {
  UNROLL for (int i = 0; i < 4; ++i) {
    if (i > 0 && 16 * i >= rows) break;
    UNROLL for (int at = 0; at < 16; ++at) {
      float &sum = sums[i][at / 4][at % 4], &total = totals[16 * i + at];
      total = __fmaf_rn(sum * unit, a[16 * i + at / 2 % 2 * 8] * b[at / 4 * 8 + at % 2], total);
      sum = 0.0f;
    }
  }
}

// k is a multiple of 16, and at least that.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    scaled_gemm_mma(SCALE_PARAMETERS(a), SCALE_PARAMETERS(b), PROBLEM_PARAMETERS, int mode) {
  extern __shared__ __align__(128) Stage stages[];
  Problem p{PROBLEM_ARGUMENTS};
  if (mode & WIDE_BIAS) p.alpha = 1.0f;
  const Tiling<TILE, TILE, 8> tiling(p);
  const u32 index = blockIdx.y * gridDim.x + blockIdx.x;
  if (index >= tiling.count()) return;
  const Tile tile = tiling[index];
  if (tile.rows == 0) return;

  const Terms terms{k, 1 << min(a_term_shift, b_term_shift)};
  const ValueLoader left(a, tile.row * a_stride, a_stride, tile.rows);
  const ValueLoader right(b, tile.batch * b_step + tile.column * b_stride, b_stride, tile.columns);
  const ScaleLoader scales = threadIdx.x < TILE
      ? ScaleLoader(SCALES_OF(a), a_term_shift, 0, int(tile.row), tile.rows)
      : ScaleLoader(SCALES_OF(b), b_term_shift, tile.batch, int(tile.column), tile.columns);
  const auto load = [&](Stage& stage, int first) {
    if (first < k) left.load(stage.values[0], first, k), right.load(stage.values[1], first, k);
    UNROLL for (int piece = 0; piece < PIECES; ++piece, first += PIECE)
      if (first < k && terms.ends_block(first)) scales.load(stage.scales[piece], first);
    cp_async_commit();
  };
  _Pragma("unroll 1") for (int ahead = 0; ahead < STAGES - 1; ++ahead) load(stages[ahead], ahead * STAGE_TERMS);

  // The shuffle tells the compiler that branches on `rows` are warp-uniform.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), above = warp / 4 * 64, before = warp % 4 * 32;
  const int rows = tile.rows - above, row = above + lane_index() / 4, column = before + column_of_pair(0);
  float totals[64] = {};
  Sums sums = {};
  _Pragma("unroll 1") for (int done = 0, now = 0, last = STAGES - 1; done < k; done += STAGE_TERMS) {
    cp_async_wait<STAGES - 2>();
    sync_block_unfenced();  // this stage has arrived, and the last one has been read
    load(stages[last], done + (STAGES - 1) * STAGE_TERMS);
    const Stage& stage = stages[now];
    last = now, now = now == STAGES - 1 ? 0 : now + 1;
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      const int first = done + piece * PIECE;
      if (rows <= 0 || first >= k) break;
      const u32 of_a = shared_address(stage.values[0]), of_b = shared_address(stage.values[1]);
      Piece(of_a + above * STAGE_TERMS, of_b + before * STAGE_TERMS, piece).add_to(sums, rows, mode);
      if (terms.ends_block(first))
        promote(totals, sums, stage.scales[piece][0] + row, stage.scales[piece][1] + column, rows, Piece::unit(mode));
    }
  }

  for_pieces<16>(totals, [&](int i, float (&v)[16]) {
    const auto place = [=](int r) { return Place{row + 16 * i + r % 2 * 8, column + r / 2 * 8}; };
    if (mode & WIDE_BIAS) {
      const float* const offsets = reinterpret_cast<const float*>(bias) + tile.batch * bias_step + tile.column;
      UNROLL for (int at = 0; at < 16; ++at) {
        const int own = place(at / 2).column + at % 2;
        v[at] = alpha * v[at] + (own < tile.columns ? offsets[own] : 0.0f);
      }
    }
    apply_epilogue<2>(v, p, tile, place);
    store<2>(v, p, tile, place);
  });
}
