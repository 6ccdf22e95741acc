// The mix consumer of sweep.cu. It computes each block's queries · keysᵀ, and from that each chain's `mixed`.
//
// A warp has 16 rows, in four squares of 16 columns. The causal mask leaves some squares empty. Those are cleared when
// the kernel starts, and never written. Each warp has code of its own, so that no branch separates its squares.
#pragma once
#include "scan/sm90/sweep_pipeline.cuh"

// The bits to keep of the two pairs that lie on the diagonal. The others may be Inf, so they are masked, not
// multiplied.
DEVICE u32 causal_mask() {
  const int ahead = column_of_pair(0) - lane_index() / 4;
  return ((REVERSE ? ahead >= 0 : ahead <= 0) ? 0xffffu : 0) | ((REVERSE ? ahead >= -1 : ahead < 0) ? 0xffff0000u : 0);
}

struct Mixer {
  Offsets at;
  u32 causal = opaque(causal_mask()), matrix = opaque(matrix_address(0, 0)), row = opaque(place_of(row_of_pair(0)));

  DEVICE u32 in_tile(u32 smem_tile, int k) const { return smem_tile + (matrix ^ 32 * k); }

  // The squares of a warp that are not empty, and the pairs in them.
  template <int WARP>
  struct Squares {
    static constexpr int FIRST = REVERSE ? WARP : 0, LAST = REVERSE ? 3 : WARP;
    DEVICE static constexpr bool has(int k, int pair) { return k != WARP || pair != (REVERSE ? 1 : 2); }
  };

  template <int WARP>
  DEVICE void find_weights(Accumulator& weights, const Decays& decays) const {
    using Own = Squares<WARP>;
    const Columns columns(REVERSE ? decays.as_later : decays.as_earlier, at, Own::FIRST, Own::LAST);
    const float* const by_row = (REVERSE ? decays.as_earlier : decays.as_later) + row;
    const float rows[2] = {by_row[0], by_row[2]};  // eight rows further on
    UNROLL for (int i = 8 * Own::FIRST; i < 8 * Own::LAST + 8; ++i)
      if (Own::has(i / 8, i / 2 % 4))
        weights[i] = exp2_fast(REVERSE ? columns.of(i) - rows[i / 2 % 2] : rows[i / 2 % 2] - columns.of(i));
  }

  // Those of the warp with the most squares, which include every warp's.
  DEVICE void find_all(Accumulator& weights, const Decays& decays) const {
    UNROLL for (int i = 0; i < 32; ++i) weights[i] = 0.f;
    find_weights<3 - 3 * REVERSE>(weights, decays);
    fence_operand(weights);
  }

  template <int WARP>
  DEVICE void store(const Accumulator& scores, const Accumulator& weights, const Mixed& buffer) const {
    using Own = Squares<WARP>;
    u32 pairs[4][4] = {};
    UNROLL for (int k = Own::FIRST; k <= Own::LAST; ++k)
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const int i = 8 * k + 2 * pair;
        if (Own::has(k, pair)) pairs[k][pair] = pack(scores[i] * weights[i], scores[i + 1] * weights[i + 1]);
        if (k == WARP && pair % 3 == 0) pairs[k][pair] &= causal;
      }
    mbarrier_wait(buffer.empty_barrier(), buffer.phase - 1);
    UNROLL for (int k = Own::FIRST; k <= Own::LAST; ++k) stmatrix_x4(pairs[k], in_tile(buffer.smem_tile(), k));
  }

  // The exponents hold only the magnitudes of the step sizes.
  DEVICE void apply_signs(const Decays& decays, const Mixed& buffer) const {
    __syncwarp();
    _Pragma("unroll 1") for (int i = 0; i < 16; ++i) {
      const u32 at = MIXED_AT + buffer.chain * SMEM_TILE_BYTES + swizzle_128b(row_of_pair(i), i / 2) +
          lane_index() % 4 * 4;
      *reinterpret_cast<u32*>(shared + at) ^=
          REVERSE ? signs_of_token(decays, row_of_pair(i)) : signs_of_pair(decays, column_of_pair(i));
    }
  }
};

// The state consumers wait for `mixed`, so its latency counts. If registers allow, the first chain's weights are found
// while the wgmma runs.
constexpr bool EARLY = MIX_REGISTERS >= 88;

template <int WARP>
DEVICE void mix_block(const Mixer& mixer, const Problem& p, const Stage& stage, Accumulator& scores,
                      Accumulator& weights, int chains, u32 phases) {
  const auto publish = [&](const Mixed& buffer) {
    if (__builtin_expect(p.dt_min < 0.f, 0)) mixer.apply_signs(stage.decays(buffer.chain), buffer);
    mbarrier_arrive_warp(buffer.full_barrier());
  };
  const Mixed first{0, phases}, second{1, phases >> 1};
  if (!EARLY) mixer.find_weights<WARP>(weights, stage.decays(0));
  mixer.store<WARP>(scores, weights, first);
  publish(first);
  if (chains == 1) return;
  mixer.find_weights<WARP>(weights, stage.decays(1));
  mixer.store<WARP>(scores, weights, second);
  publish(second);
}

DEVICE void mix_consumer(const Problem& p, int warp) {
  const Mixer mixer;
  Stage stage{0};
  u32 phases = 0;  // a bit for each chain
  for_each_item([&](const Item& item) {
    const int chains = item.chains;
    stage.skip(item.prefix / 2);
    _Pragma("unroll 1") for (int left = item.visits - item.first_output; left > 0; --left, ++stage.iteration) {
      stage.wait();
      Accumulator scores, weights;
      wgmma_fence();
      UNROLL for (int n = 0; n < STATE_TILES; ++n)
        wgmma_ss<AS_IS, TRANSPOSED>(scores, stage.queries() + n * SMEM_TILE_BYTES, stage.keys() + n * SMEM_TILE_BYTES,
                                    n > 0);
      wgmma_commit();
      if (EARLY) mixer.find_all(weights, stage.decays(0));
      wgmma_wait<0>();
      fence_operand(scores);
      // The warp with the most squares is tried first.
      if (warp == 3 - 3 * REVERSE) mix_block<3 - 3 * REVERSE>(mixer, p, stage, scores, weights, chains, phases);
      else if (warp == 2 - REVERSE) mix_block<2 - REVERSE>(mixer, p, stage, scores, weights, chains, phases);
      else if (warp == 1 + REVERSE) mix_block<1 + REVERSE>(mixer, p, stage, scores, weights, chains, phases);
      else mix_block<3 * REVERSE>(mixer, p, stage, scores, weights, chains, phases);
      phases ^= 2 * chains - 1;
      mbarrier_arrive_unfenced(stage.empty_barrier());  // it read the tiles through wgmma alone
    }
  });
}
