// out = epilogue(op(a, b)) on Hopper, for every dtype and tile.
//
// A thread block stays resident and takes tile after tile. One of its warps has the copy engine fill a ring of
// STAGES stages, running ahead into the next tile, while CONSUMERS threads add them up (gemm_wgmma.cuh or
// gemm_fma.cuh). A stage is DEPTH blocks. A block is 128 bytes of terms for each line of a, then of b, where a
// "line" is a row of op(a) or a column of op(b). An operand whose rows in memory run ACROSS_K lies in panels instead.
//
// The CLUSTER_M × CLUSTER_N thread blocks of a cluster take neighbouring tiles. Those that need the same lines each
// fetch a share, and the copy engine delivers it to them all.
#include "hopper.cuh"

#if INPUT_BYTES == 4
using Input = float;
#else
using Input = u16;
DEVICE float widen(u16 bits) { return BF16 ? from_bf16(bits) : from_fp16(bits); }
#endif

#include "gemm_problem.cuh"

DEVICE void narrow(Run<u16, 2>& run, const float* values) { (u32&)run = pack(values[0], values[1]); }

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N, TERMS = 128 / INPUT_BYTES;
constexpr u32 A_BYTES = (TILE_M + 7) / 8 * 1024;  // the swizzle's period
constexpr u32 BLOCK_BYTES = A_BYTES + TILE_N * 128, STAGE_BYTES = DEPTH * BLOCK_BYTES;

// With a whole warp group to fetch, it can hand its registers to the consumers.
constexpr bool TRADES_REGISTERS = THREADS == CONSUMERS + 128;

DEVICE void store_box(u32 from, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(from), "l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}

#if ACROSS
#include "gemm_fma.cuh"
#else
#include "gemm_wgmma.cuh"
#endif

#define LOAD_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"

template <bool SHARED>
DEVICE void load_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier, u16 receivers) {
  if (SHARED)
    asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(receivers) : "memory");
  else
    asm volatile(LOAD_BOX " [%0], [%1, {%3, %4, %5}], [%2];"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
}

// Fetches share number `share`, out of SHARES, of an operand's part of a block. Past an edge it gets zeros.
template <int LINES, bool ACROSS_K, int SHARES>
DEVICE void load_share(
    u32 to, const TensorMap& map, int line, int term, int batch, int share, u32 full, u16 receivers) {
  constexpr int ROWS = (ACROSS_K ? 64 : LINES) / SHARES;
  static_assert((SHARES == 1 || ROWS % 8 == 0) && (!ACROSS_K || LINES % 64 == 0), "uneven shares");
  to += share * ROWS * 128;
  if constexpr (ACROSS_K) {
    UNROLL for (int panel = 0; panel < LINES / 64; ++panel)
      load_box<(SHARES > 1)>(to + panel * PANEL, map, line + 64 * panel, term + share * ROWS, batch, full, receivers);
  } else {
    load_box<(SHARES > 1)>(to, map, term, line + share * ROWS, batch, full, receivers);
  }
}

DEVICE bool elected() {
  u32 one;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}" : "=r"(one));
  return one;
}

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }

// A place in the ring. A stage is `full` when its bytes have come, and `empty` when the whole cluster has used it.
struct Cursor {
  u32 ring, barriers, index = 0, lap = 0;

  DEVICE u32 stage() const { return ring + index * STAGE_BYTES; }
  DEVICE u32 full() const { return barriers + index * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() { if (++index == STAGES) index = 0, lap ^= 1; }
};

DEVICE void release(u32 empty) {
  if (lane_index() >= CLUSTER) return;
  if (CLUSTER == 1) return barrier_arrive(empty);
  asm volatile(
      "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(empty), "r"(lane_index()) : "memory");
}

DEVICE int place_down() { return blockIdx.x % CLUSTER % CLUSTER_M; }
DEVICE int place_across() { return blockIdx.x % CLUSTER / CLUSTER_M; }

using ClusterTiling = Tiling<CLUSTER_M * TILE_M, CLUSTER_N * TILE_N, 16 / CLUSTER_M>;

// This block's part of a cluster's tile. At an edge it may be empty, and the block still fetches for the others.
DEVICE Tile own_part(const Tile& all) {
  const int row = place_down() * TILE_M, column = place_across() * TILE_N;
  return {all.row + row, all.column + column, all.batch, min(all.rows - row, TILE_M), min(all.columns - column, TILE_N)};
}

template <typename Visit>
DEVICE void for_tiles(const ClusterTiling& tiling, Visit visit) {
  for (u32 index = blockIdx.x / CLUSTER; index < tiling.count(); index += gridDim.x / CLUSTER)
    if (!(tiling.p.flags & GROUPED) || __shfl_sync(~0u, tiling[index].rows, 0) > 0) visit(index);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if CLUSTER_M * CLUSTER_N > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
    gemm_hopper(const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map,
                const __grid_constant__ TensorMap out_map, PROBLEM_PARAMETERS) {
  extern __shared__ __align__(1024) char memory[];
  // A product reads 64 lines of `a` even if the tile has fewer, so something must follow the last stage.
  constexpr u32 OUT_BYTES = CONSUMERS / 32 * OUT_BUFFERS * 16 * 128, END = STAGES * STAGE_BYTES + OUT_BYTES;
  static_assert(END + STAGES * 16 <= SHARED_BYTES && (ACROSS || END - BLOCK_BYTES + PANEL <= SHARED_BYTES), "no room");
  const u32 ring = shared_address(memory);
  Cursor cursor{ring, ring + END};

  if (threadIdx.x == CONSUMERS && k > 0) {
    asm volatile("prefetch.tensormap [%0];\nprefetch.tensormap [%1];" ::"l"(&a_map), "l"(&b_map) : "memory");
  }
  if (threadIdx.x < STAGES) {
    barrier_init(cursor.full() + 16 * threadIdx.x, 1);
    barrier_init(cursor.empty() + 16 * threadIdx.x, CONSUMERS / 32 * CLUSTER);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    publish_shared();
  }
  __syncthreads();
  if (CLUSTER > 1) cluster_sync();

  const Problem p{PROBLEM_ARGUMENTS};
  const ClusterTiling tiling(p);

  // Zeros that fill up a stage come before the first term. After the last, they would turn a sum of -0 into +0,
  // on some routes only. Exact sums end with their last vector, and the others with their last block.
  constexpr int GRAIN = ACROSS ? 4 : TERMS;
  const int end = (k + GRAIN - 1) / GRAIN * GRAIN, stages = (end + DEPTH * TERMS - 1) / (DEPTH * TERMS);

  // The shuffle tells the compiler that a warp goes one way, so that it can keep addresses in uniform registers.
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= CONSUMERS / 32) {
    if (TRADES_REGISTERS) release_registers<40>();
    const int down = place_down(), across = place_across();
    const u16 same_rows = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1) << down;
    const u16 same_columns = ((1 << CLUSTER_M) - 1) << across * CLUSTER_M;
    if (warp == CONSUMERS / 32) for_tiles(tiling, [&](u32 index) {
      const Tile tile = own_part(tiling[index]);
      const int a_batch = a_step ? tile.batch : 0, b_batch = b_step ? tile.batch : 0;
      _Pragma("unroll 1") for (int done = 0; done < stages; ++done, cursor.advance()) {
        barrier_wait(cursor.empty(), cursor.lap ^ 1);  // passes at once on the first lap
        if (elected()) {
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                       ::"r"(cursor.full()), "n"(DEPTH * (TILE_M + TILE_N) * 128) : "memory");
          UNROLL for (int block = 0; block < DEPTH; ++block) {
            const u32 to = cursor.stage() + block * BLOCK_BYTES;
            const int term = end - ((stages - done) * DEPTH - block) * TERMS;
            load_share<TILE_N, B_ACROSS_K, CLUSTER_M>(
                to + A_BYTES, b_map, tile.column, term, b_batch, down, cursor.full(), same_columns);
            load_share<TILE_M, A_ACROSS_K, CLUSTER_N>(
                to, a_map, tile.row, term, a_batch, across, cursor.full(), same_rows);
          }
        }
        __syncwarp();
      }
    });
  } else {
    if (TRADES_REGISTERS) claim_registers<232>();
    for_tiles(tiling, [&](u32 index) {
      // Divisions are slow, so they go where there is time: under the last products of a big tile, else up front.
      Tile tile;
      const auto locate = [&] {
        asm volatile("" : "+r"(index));
        tile = own_part(tiling[index]);
        asm volatile("" : "+l"(tile.row), "+l"(tile.column), "+r"(tile.rows), "+r"(tile.columns));
      };
      if (!TRADES_REGISTERS) locate();
      Sums sums;
      u32 previous = 0;
      _Pragma("unroll 1") for (int done = 0; done < stages; ++done, cursor.advance()) {
        barrier_wait(cursor.full(), cursor.lap);
        sums.add(cursor.stage(), warp);
        if (done >= Sums::LAG) release(Sums::LAG ? previous : cursor.empty());
        previous = cursor.empty();
      }
      if (TRADES_REGISTERS) locate();
      sums.complete();
      if (Sums::LAG && stages > 0) release(previous);
      sums.finish(p, tile, out_map, ring + STAGES * STAGE_BYTES, warp);
    });
    if (OUT_BUFFERS) wait_for_stores();
  }
  // A block's shared memory must outlive the others' arrivals at its barriers.
  if (CLUSTER > 1) cluster_sync();
}
