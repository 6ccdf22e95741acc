// Adds the two pieces of a sum of pairs.cu, through distributed shared memory.
#pragma once
#include "scan/sm90/chunk_pipeline.cuh"

constexpr u32 EXCHANGE_AT = PIPELINE_BYTES, EXCHANGE_BARRIERS_AT = EXCHANGE_AT + 4 * SMEM_TILE_BYTES;
constexpr u32 EXCHANGE_END = EXCHANGE_BARRIERS_AT + 4 * CONSUMERS * 8;

// Each consumer warp has a partner in the cluster's other thread block, which holds the same rows. One of the two sends
// its piece and the other stores the sum, half of the warps each way.
// A warp's barrier is the full barrier if it receives, and the empty barrier if it sends.
struct Exchange {
  int warp;  // among the consumers'
  u32 phase = 0;
  DEVICE u32 barrier() const { return shared_address(shared) + EXCHANGE_BARRIERS_AT + 8 * warp; }
  DEVICE bool sends(const Piece& piece) const { return piece.split && warp % 2 != piece.rank; }
  DEVICE void wait_until_empty() const {
    if (phase > 0) mbarrier_wait_cluster(barrier(), phase - 1);
  }

  // place(n) returns the Place of tile n.
  template <int COUNT, class Locate>
  DEVICE void store(Accumulator (&tiles)[COUNT], const Piece& piece, Locate place) {
    const u32 partner = 1 - piece.rank, partner_barrier = mapa(barrier(), partner);
    const u32 buffer = shared_address(shared) + EXCHANGE_AT + (piece.split ? warp / 2 * 2 : warp) * 4096;
    const u32 mine = buffer + 16 * lane_index();
    if (sends(piece)) {
      wait_until_empty();
      const u32 theirs = mapa(mine, partner);
      UNROLL for (int i = 0; i < 8 * COUNT; ++i)
        st_async_v4(theirs + 512 * i, tiles[i / 8] + i % 8 * 4, partner_barrier);
    } else {
      if (piece.split) {
        if (lane_index() == 0) mbarrier_arrive_expect_tx(barrier(), COUNT * 4096);
        mbarrier_wait_cluster(barrier(), phase);
        UNROLL for (int i = 0; i < 8 * COUNT; ++i) {
          const uint4 other = ld_shared_v4(mine + 512 * i);
          float* const sum = tiles[i / 8] + i % 8 * 4;
          sum[0] += __uint_as_float(other.x), sum[1] += __uint_as_float(other.y);
          sum[2] += __uint_as_float(other.z), sum[3] += __uint_as_float(other.w);
        }
      }
      UNROLL for (int n = 0; n < COUNT; ++n) store_rounded(buffer, tiles[n], place(n));
      if (piece.split) mbarrier_arrive_remote(partner_barrier);
    }
    ++phase;
  }
};
