// out = epilogue(op(a, b)) on Hopper, for every dtype and tile shape.
//
// The kernel is persistent and warp-specialised. One producer warp fills a ring of STAGES stages by TMA, and runs ahead
// into the next tile. CONSUMERS threads multiply them, on the tensor cores (mainloop_wgmma.cuh) or, if THREADS_N is not
// 0, with FMAs (mainloop_fma.cuh).
//
// A stage holds K_BLOCKS k-blocks. A k-block is 128 bytes along k of each line of a, and then of b, where a "line" is a
// row of op(a) or a column of op(b). An MN-major operand, which is not contiguous along k, is stored as 64×64
// shared-memory tiles instead.
//
// The CLUSTER thread blocks of a cluster take vertically adjacent tiles, which need the same lines of b. Each block
// loads a share of those lines, and TMA multicasts it to all of them.
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

#if INPUT_BYTES == 4
using Input = float;
#else
using Input = u16;
DEVICE float widen(u16 bits) { return unpack(bits).x; }
#endif

#include "gemm/problem.cuh"

DEVICE void narrow(Run<u16, 2>& run, const float* values) { (u32&)run = pack(values[0], values[1]); }

constexpr int BLOCK_K = 128 / INPUT_BYTES;
constexpr u32 A_BYTES = (TILE_M + 7) / 8 * 1024;  // rounded up to the swizzle's period of 8 rows
constexpr u32 K_BLOCK_BYTES = A_BYTES + TILE_N * 128, STAGE_BYTES = K_BLOCKS * K_BLOCK_BYTES;

// setmaxnreg acts on whole warpgroups, so the producer can give its registers to the consumers only if it has one.
constexpr bool TRADES_REGISTERS = THREADS == CONSUMERS + 128;

#if THREADS_N
#include "gemm/sm90/mainloop_fma.cuh"
#else
#include "gemm/sm90/mainloop_wgmma.cuh"
#endif

// Loads one operand of a tile. Each thread block loads one of SHARES shares. TMA fills in zeros past an edge.
template <int LINES, bool MN_MAJOR, int SHARES>
struct TmaLoader {
  static constexpr int ROWS = (MN_MAJOR ? 64 : LINES) / SHARES;
  static_assert((SHARES == 1 || ROWS % 8 == 0) && (!MN_MAJOR || LINES % 64 == 0), "uneven shares");
  const TensorMap& map;
  int line, batch;
  bool streamed;  // whether L2 should evict this operand first

  DEVICE void load_box(u32 to, int x, int y, u32 full_barrier) const {
    tma_load_3d<SHARES>(to, map, x, y, batch, full_barrier, streamed);
  }

  DEVICE void load(u32 to, int k_offset, u32 full_barrier) const {
    const int share = blockIdx.x % SHARES;
    to += share * ROWS * 128;
    if constexpr (MN_MAJOR) {
      UNROLL for (int smem_tile = 0; smem_tile < LINES / 64; ++smem_tile)
        load_box(to + smem_tile * SMEM_TILE_BYTES, line + 64 * smem_tile, k_offset + share * ROWS, full_barrier);
    } else {
      load_box(to, k_offset, line + share * ROWS, full_barrier);
    }
  }
};

// A position in the ring of stages. A stage's full barrier completes when TMA has delivered its bytes, and its empty
// barrier when every consumer warp of the cluster has finished with it.
struct PipelineState {
  u32 ring, barriers, index = 0, phase = 0;

  DEVICE u32 stage() const { return ring + index * STAGE_BYTES; }
  DEVICE u32 full_barrier() const { return barriers + index * 16; }
  DEVICE u32 empty_barrier() const { return full_barrier() + 8; }
  DEVICE void advance() { if (++index == STAGES) index = 0, phase ^= 1; }
};

DEVICE void release_stage(u32 empty_barrier) { mbarrier_arrive_warp<CLUSTER, Mainloop::GENERIC_READS>(empty_barrier); }

using ClusterTiling = Tiling<CLUSTER * TILE_M, TILE_N, 16 / CLUSTER>;

// Returns this thread block's part of a cluster's tile. At an edge the part may be empty, but the block still loads its
// share of b for the others.
DEVICE Tile own_part(const Tile& all) {
  const int row = blockIdx.x % CLUSTER * TILE_M;
  return {all.row + row, all.column, all.batch, min(all.rows - row, TILE_M), all.columns};
}

template <typename Visit>
DEVICE void for_tiles(const ClusterTiling& tiling, Visit visit) {
  for (u32 index = blockIdx.x / CLUSTER; index < tiling.count(); index += gridDim.x / CLUSTER)
    if (!(tiling.p.flags & GROUPED) || __shfl_sync(~0u, tiling[index].rows, 0) > 0) visit(index);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
    gemm_hopper(const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map,
                const __grid_constant__ TensorMap out_map, PROBLEM_PARAMETERS) {
  extern __shared__ __align__(1024) char memory[];
  // wgmma reads 64 lines of `a` even if the tile has fewer, so shared memory must extend past the last stage.
  constexpr u32 OUT_BYTES = CONSUMERS / 32 * OUT_BUFFERS * 16 * 128, END = STAGES * STAGE_BYTES + OUT_BYTES;
  static_assert(END + STAGES * 16 <= SHARED_BYTES, "the route declares too little shared memory");
  static_assert(THREADS_N || END - K_BLOCK_BYTES + SMEM_TILE_BYTES <= SHARED_BYTES, "wgmma would read past the end");
  const u32 ring = shared_address(memory);
  PipelineState pipe{ring, ring + END};

  if (threadIdx.x == CONSUMERS) {
    if (k > 0) prefetch_tensormap(b_map), prefetch_tensormap(a_map);
    if (OUT_BUFFERS && !(flags & WIDE)) prefetch_tensormap(out_map);
  }
  if (threadIdx.x < STAGES) {
    mbarrier_init(pipe.full_barrier() + 16 * threadIdx.x, 1);
    mbarrier_init(pipe.empty_barrier() + 16 * threadIdx.x, CONSUMERS / 32 * CLUSTER);
    fence_mbarrier_init();
  }
  sync_block();
  if (CLUSTER > 1) cluster_sync_relaxed();

  const Problem p{PROBLEM_ARGUMENTS};
  const ClusterTiling tiling(p);

  // The zeros that pad k to whole stages go at the front. At the back, they would turn a sum of -0 into +0 on some
  // routes and not on others. The FMA mainloop ends with k's last 16-byte vector, and wgmma with its last k-block.
  constexpr int GRAIN = THREADS_N ? 4 : BLOCK_K;
  const int end = (k + GRAIN - 1) / GRAIN * GRAIN, stages = (end + K_BLOCKS * BLOCK_K - 1) / (K_BLOCKS * BLOCK_K);

  // The shuffle tells the compiler that the branch is warp-uniform, so it can keep addresses in uniform registers.
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= CONSUMERS / 32) {
    if (TRADES_REGISTERS) setmaxnreg_dec<40>();
    // TMA is slow to fill out-of-bounds rows with zeros, so the box of a short `a` has only the rows that exist.
    const u32 bytes = K_BLOCKS * 128 * ((A_MN_MAJOR ? TILE_M : at_most(m, TILE_M)) + TILE_N);
    if (warp == CONSUMERS / 32) for_tiles(tiling, [&](u32 index) {
      const Tile tile = own_part(tiling[index]);
      const TmaLoader<TILE_M, A_MN_MAJOR, 1> left{a_map, int(tile.row), a_step ? tile.batch : 0, false};
      const TmaLoader<TILE_N, B_MN_MAJOR, CLUSTER> right{
          b_map, int(tile.column), b_step ? tile.batch : 0, bool(flags & STREAMED)};
      _Pragma("unroll 1") for (int done = 0; done < stages; ++done, pipe.advance()) {
        mbarrier_wait(pipe.empty_barrier(), pipe.phase ^ 1);  // this passes at once while the ring is first filled
        if (elect_one_sync()) {
          mbarrier_arrive_expect_tx(pipe.full_barrier(), bytes);
          UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
            const u32 to = pipe.stage() + block * K_BLOCK_BYTES;
            const int k_offset = end - ((stages - done) * K_BLOCKS - block) * BLOCK_K;
            right.load(to + A_BYTES, k_offset, pipe.full_barrier());
            left.load(to, k_offset, pipe.full_barrier());
          }
        }
        __syncwarp();
      }
    });
    // A block's shared memory must outlive the others' arrivals at its barriers.
    if (CLUSTER > 1 && warp == CONSUMERS / 32) {
      _Pragma("unroll 1") for (int left = STAGES; left > 0; --left, pipe.advance())
        mbarrier_wait(pipe.empty_barrier(), pipe.phase ^ 1);
    }
  } else {
    if (TRADES_REGISTERS) setmaxnreg_inc<232>();
    for_tiles(tiling, [&](u32 index) {
      // Locating a tile takes slow divisions. A large tile hides them under its last wgmmas; others do them first.
      Tile tile;
      const auto locate = [&] {
        asm volatile("" : "+r"(index));
        tile = own_part(tiling[index]);
        asm volatile("" : "+l"(tile.row), "+l"(tile.column), "+r"(tile.rows), "+r"(tile.columns));
      };
      if (!TRADES_REGISTERS) locate();
      Mainloop mainloop;
      u32 previous = 0;
      _Pragma("unroll 1") for (int done = 0; done < stages; ++done, pipe.advance()) {
        mbarrier_wait(pipe.full_barrier(), pipe.phase);
        mainloop.add(pipe.stage(), warp);
        if (done >= Mainloop::IN_FLIGHT) release_stage(Mainloop::IN_FLIGHT ? previous : pipe.empty_barrier());
        previous = pipe.empty_barrier();
      }
      if (TRADES_REGISTERS) locate();
      mainloop.complete();
      if (Mainloop::IN_FLIGHT && stages > 0) release_stage(previous);
      mainloop.finish(p, tile, out_map, ring + STAGES * STAGE_BYTES, warp);
    });
    if (OUT_BUFFERS) tma_store_wait();
  }
}
