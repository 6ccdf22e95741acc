// out = epilogue(op(a, b)) in bf16 or fp16, with mma.sync and cp.async. Every sum adds its terms 16 at a time, in
// ascending order, so no bit depends on the tile.
//
// A thread block of WARPS_M × WARPS_N warps owns one tile. A stage holds 64 terms of each of its lines, where a "line"
// is a row of op(a) or a column of op(b). An operand that is not contiguous along k is stored as 64×64 tiles instead.
#include "common/mma_tiles.cuh"
#include "ptx/mbarrier.cuh"

using Input = u16;
DEVICE float widen(u16 bits) { return unpack(bits).x; }

#include "gemm/problem.cuh"

DEVICE void narrow(Run<u16, 4>& run, const float* v) { (uint2&)run = {pack(v[0], v[1]), pack(v[2], v[3])}; }

constexpr int DOWN = TILE_M / WARPS_M / 16, ACROSS = TILE_N / WARPS_N / 16;  // a warp's squares
constexpr u32 A_BYTES = 128 * TILE_M, STAGE_BYTES = A_BYTES + 128 * TILE_N;
static_assert(THREADS == 32 * WARPS_M * WARPS_N && STAGES * STAGE_BYTES <= SHARED_BYTES, "the route does not fit");

extern __shared__ __align__(1024) unsigned char shared[];

// A thread's share of one operand's copies: one vector of every APART-th row in shared memory.
template <int LINES, bool K_MAJOR>
struct Loader {
  static constexpr int APART = THREADS / 8;
  static_assert(LINES % (K_MAJOR ? APART : 64) == 0, "the threads do not divide the tile");
  const u16* own;
  i64 stride;
  int lines;  // that exist from its first on

  DEVICE static int row() { return threadIdx.x / 8; }
  DEVICE static int column() { return threadIdx.x % 8 * 8; }

  DEVICE Loader(const u16* matrix, i64 stride, i64 first, int count)
      : own(matrix + (K_MAJOR ? (first + row()) * stride + column() : row() * stride + first + column())),
        stride(stride), lines(count - (K_MAJOR ? row() : column())) {}

  // Starts a quarter of the copies of the next 64 terms, of which `terms` exist. The rest become zeros, as the rows'
  // padding is.
  DEVICE void request(u32 to, int terms, int quarter) {
    constexpr int COUNT = LINES / APART, ROWS = K_MAJOR ? LINES : 64;
    UNROLL for (int i = quarter * COUNT / 4; i < (quarter + 1) * COUNT / 4; ++i) {
      const int down = i * APART % ROWS, across = i * APART / ROWS * 64;
      const bool exists = K_MAJOR ? down < lines & column() < terms : across < lines & row() + down < terms;
      cp_async_16(to + swizzle_128b(row(), threadIdx.x % 8) + 128 * APART * i, own + down * stride + across, exists);
    }
    if (quarter == 3) own += K_MAJOR ? 64 : 64 * stride;
  }
};

// The squares that a warp multiplies for 16 terms.
struct Factors {
  u32 a[DOWN][4], b[ACROSS][4];

  DEVICE void read(u32 stage, int first_row, int first_column, int k) {
    UNROLL for (int i = 0; i < DOWN; ++i) {
      if (A_K_MAJOR) load_left(a[i], stage + 16 * 128 * first_row, i, k);
      else load_left_transposed(a[i], stage + first_row / 4 * SMEM_TILE_BYTES, k, first_row % 4 + i);
    }
    UNROLL for (int j = 0; j < ACROSS; ++j) {
      if (B_K_MAJOR) load_right_transposed(b[j], stage + A_BYTES + 16 * 128 * first_column, j, k);
      else load_right(b[j], stage + A_BYTES + first_column / 4 * SMEM_TILE_BYTES, k, first_column % 4 + j);
    }
  }
};

// Finishes a strip of 16 rows. It passes through shared memory, so that a warp's stores fill whole sectors.
DEVICE void finish(float (&v)[8 * ACROSS], const Problem& p, const Tile& tile, Place corner) {
  constexpr int PITCH = 16 * ACROSS + 8, RUNS = 4 * ACROSS;  // of a row
  static_assert(THREADS / 32 * 16 * PITCH * 4 <= SHARED_BYTES, "the route declares too little shared memory");
  float* const strip = reinterpret_cast<float*>(shared) + threadIdx.x / 32 * 16 * PITCH;
  const auto within = [](int r) { return Place{(32 * r + lane_index()) / RUNS, lane_index() % RUNS * 4}; };
  __syncwarp();
  UNROLL for (int i = 0; i < 4 * ACROSS; ++i)
    *reinterpret_cast<float2*>(strip + row_in_square(i) * PITCH + column_of_pair(i)) = {v[2 * i], v[2 * i + 1]};
  __syncwarp();
  UNROLL for (int r = 0; r < 2 * ACROSS; ++r) {
    const float4 run = *reinterpret_cast<const float4*>(strip + within(r).row * PITCH + within(r).column);
    v[4 * r] = run.x, v[4 * r + 1] = run.y, v[4 * r + 2] = run.z, v[4 * r + 3] = run.w;
  }
  const auto place = [&](int r) { return Place{corner.row + within(r).row, corner.column + within(r).column}; };
  apply_epilogue<4>(v, p, tile, place);
  store<4>(v, p, tile, place);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm_mma(PROBLEM_PARAMETERS) {
  const Problem p{PROBLEM_ARGUMENTS};
  const Tiling<TILE_M, TILE_N, 8> tiling(p);
  const u32 index = blockIdx.y * gridDim.x + blockIdx.x;
  if (index >= tiling.count()) return;
  const Tile tile = tiling[index];
  if (tile.rows == 0) return;

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int first_row = u32(warp) % WARPS_M * DOWN, first_column = u32(warp) / WARPS_M * ACROSS;
  Loader<TILE_M, A_K_MAJOR> a_loader(a + tile.batch * a_step, a_stride, tile.row, tile.rows);
  Loader<TILE_N, B_K_MAJOR> b_loader(b + tile.batch * b_step, b_stride, tile.column, tile.columns);
  // Copies are spread over the steps, since those of a whole stage would hold up the reads of shared memory.
  const auto request = [&](u32 to, int terms, int quarter) {
    a_loader.request(to, terms, quarter), b_loader.request(to + A_BYTES, terms, quarter);
    if (quarter == 3) cp_async_commit();
  };
  const u32 ring = shared_address(shared), last = ring + (STAGES - 1) * STAGE_BYTES;
  _Pragma("unroll 1") for (int i = 0; i < STAGES - 1; ++i)
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) request(ring + i * STAGE_BYTES, k - 64 * i, quarter);
  request(last, k - 64 * (STAGES - 1), 0);
  cp_async_wait<STAGES - 2>();
  sync_block_unfenced();

  float sums[8 * DOWN * ACROSS] = {};
  Factors factors[2];
  u32 stage = ring, spent = last;
  factors[0].read(stage, first_row, first_column, 0);
  _Pragma("unroll 1") for (int left = k; left > 0; left -= 64)
    UNROLL for (int step = 0; step < 4; ++step) {
      if (step == 3) {  // its last factors are in registers, so the stage can be filled again
        cp_async_wait<STAGES - 2>();
        sync_block_unfenced();
        spent = stage, stage = stage == last ? ring : stage + STAGE_BYTES;
      }
      factors[(step + 1) % 2].read(stage, first_row, first_column, (step + 1) % 4);
      request(spent, left - 64 * (STAGES - (step < 3)), (step + 1) % 4);
      UNROLL for (int i = 0; i < DOWN * ACROSS; ++i)
        multiply_square(sums + 8 * i, factors[step % 2].a[i / ACROSS], factors[step % 2].b[i % ACROSS]);
    }
  cp_async_commit();
  cp_async_wait<0>();
  sync_block_unfenced();

  for_pieces<8 * ACROSS>(sums, [&](int strip, float (&v)[8 * ACROSS]) {
    if (16 * (first_row + strip) < tile.rows) finish(v, p, tile, {16 * (first_row + strip), 16 * first_column});
  });
}
