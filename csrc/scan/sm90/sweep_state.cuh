// A state consumer of sweep.cu. It keeps a chain's state in registers, advances it, and computes the output from it.
#pragma once
#include "scan/sm90/handoff.cuh"
#include "scan/sm90/sweep_checkpoints.cuh"
#include "scan/sm90/sweep_prefix.cuh"

constexpr bool ROOMY_WITH_OUTPUT = STATE_TILES <= 1 + BF16;  // as ROOMY. fp16's scales need more registers.

DEVICE void scale_by_columns(Accumulator& y, const RowScales& scales, const Columns& read) {
  fence_operand(y);
  UNROLL for (int i = 0; i < 32; ++i) y[i] *= read.of(i);
  scales.restore(y);
  fence_operand(y);
}

// What a chain's blocks with output share.
struct Outputs {
  const Offsets& at;
  Mixed& mixed;
  float skip[2];
  bool gated;

  // Starts y += valuesᵀ · mixedᵀ, which adds the share of the block's own tokens.
  DEVICE void start_mixing(Accumulator& y, const Fragment& values) const {
    mbarrier_wait(mixed.full_barrier(), mixed.phase);
    wgmma_fence();
    wgmma_rs<TRANSPOSED>(y, values, mixed.smem_tile(), true);
    wgmma_commit();
  }

  DEVICE void finish_mixing() const {
    wgmma_wait<0>();
    mbarrier_arrive_warp_unfenced(mixed.empty_barrier());  // only wgmma read it
    ++mixed.phase;
  }

  // Adds D ∘ values, applies the gate, and leaves the output in shared memory. values(pairs, k) gives 16 tokens'
  // values.
  template <class Values>
  DEVICE void write(Accumulator& y, Values values, u32 smem_tile) const {
    fence_operand(y);
    UNROLL for (int k = 0; k < 4; ++k) {
      u32 pairs[4];
      values(pairs, k);
      UNROLL for (int i = 0; i < 4; ++i) {
        float* const pair = y + 8 * k + 2 * i;
        pair[0] = fmaf(unpack(pairs[i]).x, skip[i % 2], pair[0]);
        pair[1] = fmaf(unpack(pairs[i]).y, skip[i % 2], pair[1]);
      }
    }
    if (gated) UNROLL for (int k = 0; k < 4; ++k) {
      u32 gate[4];
      ldmatrix_x4_trans(gate, at.in_tile(smem_tile, k));
      UNROLL for (int i = 0; i < 4; ++i)
        y[8 * k + 2 * i] *= silu(unpack(gate[i]).x), y[8 * k + 2 * i + 1] *= silu(unpack(gate[i]).y);
    }
    Fragment out;
    round_tile(out, y);
    // The sign of a zero could otherwise depend on later tokens, through their masked products.
    UNROLL for (int i = 0; i < 16; ++i) out[i] = with_positive_zeros(out[i]);
    UNROLL for (int k = 0; k < 4; ++k) stmatrix_x4_trans(out + 4 * k, at.in_tile(smem_tile, k));
  }
};

// The state as wgmma reads it.
struct Rounded {
  RowScales scales;
  Fragment tiles[STATE_TILES];
  DEVICE explicit Rounded(const State& state) : scales(state) {
    UNROLL for (int n = 0; n < STATE_TILES; ++n) scales.round(tiles[n], state[n]), fence_operand(tiles[n]);
  }
};

// Computes a block's output and advances the state. Each of the three wgmmas runs beside the scalar arithmetic that
// prepares the next one.
DEVICE void advance_overlapped(State& state, Rounded& rounded, const Stage& stage, const Outputs& to) {
  const int chain = to.mixed.chain;
  const Decays& decays = stage.decays(chain);
  Accumulator y;
  Fragment values;
  Written written;
  stage.wait();
  const float decay = decays.decay;
  wgmma_fence();
  UNROLL for (int n = 0; n < STATE_TILES; ++n)
    wgmma_rs<TRANSPOSED>(y, rounded.tiles[n], stage.queries() + n * SMEM_TILE_BYTES, n > 0);
  wgmma_commit();
  to.at.load(values, stage.values(chain));
  const Columns write(decays.write, to.at);
  decay_state(state, decay);
  weigh(written, values, write);
  wgmma_wait<0>();
  const Columns read(decays.read, to.at);
  wgmma_fence();
  start_writing(state, written, stage.keys());
  scale_by_columns(y, rounded.scales, read);
  to.start_mixing(y, values);
  wgmma_wait<1>();
  fence_operand(state);
  rounded = Rounded(state);
  to.finish_mixing();
  const auto held = [&](u32* pairs, int k) { UNROLL for (int i = 0; i < 4; ++i) pairs[i] = values[4 * k + i]; };
  to.write(y, held, stage.out(chain));
  mbarrier_arrive(stage.empty_barrier());
}

// The same, for a state that leaves few registers.
DEVICE void advance_in_turn(State& state, const Stage& stage, const Outputs& to) {
  const int chain = to.mixed.chain;
  const Decays& decays = stage.decays(chain);
  Accumulator y;
  Fragment values;
  Written written;
  stage.wait();
  const float decay = decays.decay;
  const RowScales scales(state);
  UNROLL for (int n = 0; n < STATE_TILES; ++n) {
    Fragment rounded;
    scales.round(rounded, state[n]);
    fence_operand(rounded);
    wgmma_fence();
    wgmma_rs<TRANSPOSED>(y, rounded, stage.queries() + n * SMEM_TILE_BYTES, n > 0);
    wgmma_commit();
    wgmma_wait<0>();
  }
  scale_by_columns(y, scales, Columns(decays.read, to.at));
  to.at.load(values, stage.values(chain));
  to.start_mixing(y, values);
  decay_state(state, decay);
  to.finish_mixing();
  const auto reload = [&](u32* pairs, int k) { ldmatrix_x4_trans(pairs, to.at.in_tile(stage.values(chain), k)); };
  constexpr bool OUTPUT_FIRST = STATE_TILES == 4;  // which frees its registers
  if (OUTPUT_FIRST) to.write(y, reload, stage.out(chain)), to.at.load(values, stage.values(chain));
  weigh(written, values, Columns(decays.write, to.at));
  wgmma_fence();
  start_writing(state, written, stage.keys());
  if (!OUTPUT_FIRST) to.write(y, reload, stage.out(chain));
  mbarrier_arrive_after_wgmma(stage.empty_barrier());
  fence_operand(state);
}

// Calls advance() for each visit with output, and keep(boundary) where the reverse sweep leaves a checkpoint.
template <class Advance, class Keep>
DEVICE void walk(Stage& stage, const Item& item, Advance advance, Keep keep) {
  const int end = item.visits, blocks = item.blocks();
  _Pragma("unroll 1") for (int visit = item.first_output; visit < end; ++visit, ++stage.iteration) {
    advance();
    const int block = blocks - 1 - visit;
    if (REVERSE && block > 0 && block % (CHUNK / BLOCK) == 0) keep(item.start + BLOCK * block);
  }
}

DEVICE void advance_with_output(State& state, Stage& stage, const Problem& p, const Item& item, const Outputs& to) {
  const int chain = to.mixed.chain;
  if (item.first_output == item.visits) return;
  if (ROOMY_WITH_OUTPUT) {
    Rounded rounded(state);
    const auto held = [&](Fragment& tile, int n) { UNROLL for (int i = 0; i < 16; ++i) tile[i] = rounded.tiles[n][i]; };
    walk(stage, item, [&] { advance_overlapped(state, rounded, stage, to); },
         [&](int boundary) { keep_checkpoint(rounded.scales, p, item, chain, boundary, held); });
  } else {
    walk(stage, item, [&] { advance_in_turn(state, stage, to); },
         [&](int boundary) { keep_checkpoint(state, p, item, chain, boundary); });
  }
}

DEVICE void state_consumer(const Problem& p, int chain) {
  Stage stage{0};
  Mixed mixed{chain};
  const Offsets at;
  for_each_item([&](const Item& item) {
    if (chain >= item.chains) return stage.skip(item.prefix / 2 + item.visits - item.first_output);
    const auto request_skip = [&](int half) {
      const int channel = min(item.channel[chain] + row_of_pair(half), p.headdim - 1);
      const i64 at = p.flags & D_PER_CHANNEL ? i64(item.head[chain]) * p.headdim + channel : item.head[chain];
      return LazyLoad(p.D, HAS_OUTPUT ? dtype_code(p.flags, D_DTYPE) : ABSENT, at);
    };
    const LazyLoad skips[2] = {request_skip(0), request_skip(1)};
    State state = {};
    load_initial_state(state, p, item, chain);
    const auto handoff = [&](int number) {
      return Handoff{p, item.row, item.head[chain], item.channel[chain], chain, number};
    };
    if (HAS_OUTPUT && item.receives >= 0)
      handoff(item.receives).receive(state, item.tokens_of(item.first_output, p.length).first);
    detach(state);
    advance_without_output(state, stage, item.prefix, at, chain, [&](int visit) {
      if (!HAS_OUTPUT && visit % (CHUNK / BLOCK) == 0)
        keep_checkpoint(state, p, item, chain, item.start + BLOCK * visit);
    });
    if (!HAS_OUTPUT) return;
    detach(state);
    const bool gated = MODE == FORWARD_SWEEP && p.flags & GATED;
    advance_with_output(state, stage, p, item, {at, mixed, {skips[0].value(), skips[1].value()}, gated});

    if (item.sink < 0 && item.sends < 0) return;
    detach(state);
    if (item.sends >= 0) return handoff(item.sends).send(state, item.tokens_of(item.visits, p.length).first);
    const auto store = [&](void* states, DtypeCode dtype, int slot) {
      store_state(state, states, dtype, rows_of(p, item, chain, slot, p.headdim), p.dstate, chain);
    };
    if (MODE == FORWARD_SWEEP && p.varlen) store(p.varlen, dtype_code(p.flags, VARLEN_DTYPE), item.sink);
    if (p.final && item.sink >= p.first_final) store(p.final, FP32, item.sink - p.first_final);
  });
}
