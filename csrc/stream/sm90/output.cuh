// The output for the new tokens of step.cu. It repeats the arithmetic of the sweep's two consumers in the same order,
// on 16 of their 64 columns. The bits are the same, because an element of a wgmma's result does not depend on the
// instruction's width.
#pragma once
#include "common/ssd_block.cuh"
#include "stream/state.cuh"

DEVICE int column_of(int element) { return column_of_pair(element / 2) + element % 2; }
DEVICE int row_of(int element) { return row_of_pair(element / 2); }

// Computes y[channel, new token], before D and the gate are applied. New token i is row `shift` + i of the block.
// Tokens that lie outside the block get meaningless values, which the caller ignores.
DEVICE void read_out(AccumulatorN16& y, RoundedState& state, int shift, bool steps_may_be_negative) {
  const Stage stage;
  const Decays& decays = stage.decays();
  AccumulatorN16 scores = {}, weight, read;
  UNROLL for (int i = 0; i < 8; ++i) y[i] = 0.f;
  fence_operand(y), fence_operand(scores);
  UNROLL for (int n = 0; n < STATE_TILES; ++n) fence_operand(state.tiles[n]);
  wgmma_fence();
  UNROLL for (int n = 0; n < STATE_TILES; ++n) wgmma_n16(scores, stage.keys(n), stage.queries(n));
  UNROLL for (int n = 0; n < STATE_TILES; ++n) wgmma_n16(y, state.tiles[n], stage.queries(n));
  wgmma_commit();
  UNROLL for (int i = 0; i < 8; ++i) {
    const int later = place_of((shift + column_of(i)) & (BLOCK - 1));
    weight[i] = exp2_fast(decays.as_later[later] - decays.as_earlier[place_of(row_of(i))]);
    read[i] = decays.read[later];
  }
  wgmma_wait<0>();
  fence_operand(scores);
  u32 mixed[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const int behind = shift + column_of_pair(i) - row_of_pair(i);
    const u32 causal = (behind >= 0 ? 0xffffu : 0) | (behind >= -1 ? 0xffff0000u : 0);
    const u32 signs = steps_may_be_negative ? signs_of_token(decays, row_of_pair(i)) : 0;
    mixed[i] = (pack(scores[2 * i] * weight[2 * i], scores[2 * i + 1] * weight[2 * i + 1]) ^ signs) & causal;
  }
  stmatrix_x4_trans(mixed, matrix_address_trans(stage.mixed(), 0));

  fence_operand(y);
  UNROLL for (int i = 0; i < 8; ++i) y[i] *= read[i];
  if (!BF16) UNROLL for (int i = 0; i < 8; ++i) y[i] *= state.scales[i / 2 % 2];
  Fragment values;
  ldmatrix_trans(values, stage.values());
  fence_operand(y);
  sync_block();  // every warp has stored its part of `mixed`
  wgmma_fence();
  wgmma_n16(y, values, stage.mixed());
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(y);
}

DEVICE u16 finished(float y, u16 value, float skip, const u16* gate) {
  y = fmaf(unpack(value).x, skip, y);
  if (gate) y *= silu(unpack(*gate).x);
  return u16(with_positive_zeros(pack(y, y)));
}

// Stores the outputs of those of `count` new tokens that lie in the block.
template <class Skip, class Gate, class Out>
DEVICE void write_outputs(RoundedState& state, int shift, int count, int channels, bool steps_may_be_negative,
                          Skip request_skip, Gate gate_of, Out out_of) {
  const LazyLoad skips[2] = {request_skip(row_of_pair(0)), request_skip(row_of_pair(1))};
  AccumulatorN16 y;
  read_out(y, state, shift, steps_may_be_negative);
  // This loop is not unrolled, because a decode step runs it once, with a cold instruction cache.
  _Pragma("unroll 1") for (int e = 0; e < 4; ++e) {
    const int i = e / 2 * 8 + column_of_pair(0) + e % 2, at = shift + i;
    if (i >= count) break;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int p = row_of_pair(half), j = 2 * half;
      if (u32(at) >= BLOCK || p >= channels) continue;
      const u16 value = *reinterpret_cast<const u16*>(shared + swizzle_128b(at, p / 8) + p % 8 * 2);
      const u16* const gate = gate_of(i, p);
      const float sum = e == 0 ? y[j] : e == 1 ? y[j + 1] : e == 2 ? y[j + 4] : y[j + 5];
      out_of(i)[p] = finished(sum, value, skips[half].value(), gate);
    }
  }
}
