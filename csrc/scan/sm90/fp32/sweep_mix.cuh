// The mix consumer of sweep.cu. It computes each block's `mixed`, which does not depend on the state.
#pragma once
#include "scan/sm90/fp32/sweep_pipeline.cuh"

DEVICE void compute_scores(Accumulator& scores, Slot& ring) {
  Slot slots[2 * STATE_TILES];
  UNROLL for (Slot& slot : slots) slot = ring.take_full();
  wgmma_fence();
  UNROLL for (int n = 0; n < STATE_TILES; ++n)
    start_product<AS_IS, TRANSPOSED>(scores, slots[n].tile(), slots[STATE_TILES + n].tile(), n > 0);
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(scores);
  UNROLL for (const Slot& slot : slots) slot.release();
}

// What the causal mask hides may be Inf, so it is replaced, not multiplied by 0.
template <bool IN_REVERSE>
DEVICE void mix(Accumulator& scores, const Decays& d) {
  const int diagonal = opaque(row_of_pair(0) - column_of_pair(0));
  float coarse[2], fine[2], step[2];
  UNROLL for (int half = 0; half < 2; ++half)
    coarse[half] = d.coarse[row_of_pair(half)], fine[half] = d.fine[row_of_pair(half)],
        step[half] = d.step[row_of_pair(half)];
  UNROLL for (int i = 0; i < 32; ++i) {
    const auto at_column = [&](const float* vector) {
      return i % 2 ? pair_at(vector, i / 2).y : pair_at(vector, i / 2).x;
    };
    const int half = i / 2 % 2, offset = 8 * (i / 4) + i % 2 - 8 * half;
    const float gap = (coarse[half] - at_column(d.coarse)) + (fine[half] - at_column(d.fine));
    const float mixed = scores[i] * (IN_REVERSE ? exp2_fast(-gap) * step[half] : exp2_fast(gap) * at_column(d.step));
    scores[i] = (IN_REVERSE ? offset >= diagonal : offset <= diagonal) ? mixed : 0.f;
  }
}

DEVICE void mix_consumer(const Problem& p) {
  Slot ring;
  Mixed buffer;
  for_each_item(p, [&](const Item& item) {
    _Pragma("unroll 1") for (int left = item.first_output * (STATE_TILES + 1); left > 0; --left)
      ring.take_full().release();
    _Pragma("unroll 1") for (int left = item.visits - item.first_output; left > 0; --left) {
      Accumulator scores;
      compute_scores(scores, ring);
      const Slot values = ring.take_full();
      if (p.reverse()) mix<true>(scores, values.decays());
      else mix<false>(scores, values.decays());
      Pieces mixed;
      mixed.set(scores);
      values.release();
      mbarrier_wait(buffer.empty_barrier(), buffer.phase ^= 1);
      stmatrix(mixed.high, buffer.tile().high()), stmatrix(mixed.low, buffer.tile().low());
      mbarrier_arrive_warp(buffer.full_barrier());
      if (p.gated()) ring.take_full().release();
    }
  });
}
