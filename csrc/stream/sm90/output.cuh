// The output for the new tokens of step.cu. It repeats the arithmetic of the sweep's two consumers in the same order,
// on 16 of their 64 columns. The bits are the same, because an element of a wgmma's result does not depend on the
// instruction's width.
#pragma once
#include "stream/sm90/state.cuh"

constexpr u32 STRIP_BYTES = STEP_TOKENS * 128;  // a strip is the first 16 rows of a shared-memory tile

// Values and keys have a row for each token of the block. Queries and `mixed` have one for each new token.
struct Stage {
  static constexpr u32 KEYS_AT = SMEM_TILE_BYTES;
  DEVICE u32 values() const { return shared_address(shared); }
  DEVICE u32 keys(int n) const { return values() + KEYS_AT + n * SMEM_TILE_BYTES; }
  DEVICE u32 queries(int n) const { return keys(STATE_TILES) + n * STRIP_BYTES; }
  DEVICE u32 mixed() const { return queries(STATE_TILES); }
  DEVICE Decays& decays() const {
    return *reinterpret_cast<Decays*>(shared + (1 + STATE_TILES) * (SMEM_TILE_BYTES + STRIP_BYTES));
  }
  DEVICE u32 mark() const { return mixed() + STRIP_BYTES + sizeof(Decays); }
};
static_assert((1 + STATE_TILES) * (SMEM_TILE_BYTES + STRIP_BYTES) + sizeof(Decays) + 32 <= SHARED_BYTES,
              "the route declares too little shared memory");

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
