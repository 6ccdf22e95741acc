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

  template <int WARP>
  DEVICE void weigh(const Accumulator& scores, const Decays& decays, const Mixed& buffer) const {
    constexpr int FIRST = REVERSE ? WARP : 0, LAST = REVERSE ? 3 : WARP, EMPTY_PAIR = REVERSE ? 1 : 2;
    const Columns columns(REVERSE ? decays.as_later : decays.as_earlier, at, FIRST, LAST);
    const float* const by_row = (REVERSE ? decays.as_earlier : decays.as_later) + row;
    const float rows[2] = {by_row[0], by_row[2]};  // eight rows further on
    const auto term = [&](int i) {
      return scores[i] * exp2_fast(REVERSE ? columns.of(i) - rows[i / 2 % 2] : rows[i / 2 % 2] - columns.of(i));
    };
    mbarrier_wait(buffer.empty_barrier(), buffer.phase - 1);
    UNROLL for (int k = FIRST; k <= LAST; ++k) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        pairs[i] = k == WARP && i == EMPTY_PAIR ? 0 : pack(term(8 * k + 2 * i), term(8 * k + 2 * i + 1));
        if (k == WARP && i % 3 == 0) pairs[i] &= causal;
      }
      stmatrix_x4(pairs, in_tile(buffer.smem_tile(), k));
    }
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

DEVICE void mix_consumer(const Problem& p, int warp) {
  const Mixer mixer;
  Stage stage{0};
  u32 phases[CHAINS] = {};
  for_each_item([&](const Item& item) {
    const int chains = item.chains;
    stage.skip(item.first_output / 2);
    _Pragma("unroll 1") for (int left = item.visits - item.first_output; left > 0; --left, ++stage.iteration) {
      stage.wait();
      Accumulator scores;
      wgmma_fence();
      UNROLL for (int n = 0; n < STATE_TILES; ++n)
        wgmma_ss<AS_IS, TRANSPOSED>(scores, stage.queries() + n * SMEM_TILE_BYTES, stage.keys() + n * SMEM_TILE_BYTES,
                                    n > 0);
      wgmma_commit();
      wgmma_wait<0>();
      fence_operand(scores);
      _Pragma("unroll 1") for (int chain = 0; chain < chains; ++chain) {
        const Mixed buffer{chain, chain ? phases[1] : phases[0]};
        const Decays& decays = stage.decays(chain);
        if (warp == 3 - 3 * REVERSE) mixer.weigh<3 - 3 * REVERSE>(scores, decays, buffer);
        else if (warp == 2) mixer.weigh<2>(scores, decays, buffer);
        else if (warp == 1) mixer.weigh<1>(scores, decays, buffer);
        else mixer.weigh<3 * REVERSE>(scores, decays, buffer);
        if (p.dt_min < 0.f) mixer.apply_signs(decays, buffer);
        mbarrier_arrive_warp(buffer.full_barrier());
      }
      ++phases[0], phases[1] += chains - 1;
      mbarrier_arrive_warp_unfenced(stage.empty_barrier());  // it read the tiles through wgmma alone
    }
  });
}
