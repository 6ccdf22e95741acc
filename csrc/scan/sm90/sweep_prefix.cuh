// Advances a state over blocks with no output, in sweep.cu. A stage holds two such blocks.
#pragma once
#include "scan/sm90/sweep_pipeline.cuh"

// A large state leaves too few registers to prepare one wgmma's operands while another runs.
constexpr bool ROOMY = STATE_TILES <= 2;

DEVICE void fence_operand(State& state) { UNROLL for (int n = 0; n < STATE_TILES; ++n) fence_operand(state[n]); }

// Copies the state in a way that ptxas cannot undo. If two loops with different wgmmas share one value, it inserts
// moves between the wgmmas, and then runs them one at a time.
DEVICE void detach(State& state) {
  const u32 zero = opaque(lane_index()) / 32;
  UNROLL for (int i = 0; i < 32 * STATE_TILES; ++i)
    state[i / 32][i % 32] = __uint_as_float(__float_as_uint(state[i / 32][i % 32]) ^ zero);
}

struct Prepared { Written written; float decay; };

DEVICE void prepare(Prepared& block, const Stage& stage, const Offsets& at, int chain, int half) {
  if (half == 0) stage.wait();
  Fragment values;
  at.load(values, stage.values(chain, half));
  block.decay = stage.factors(chain, half).decay;
  weigh(block.written, values, Columns(stage.factors(chain, half).write, at));
}

DEVICE void start_block(State& state, const Prepared& block, u32 keys) {
  wgmma_fence();
  start_writing(state, block.written, keys);
}

// Takes an even number of visits, and calls keep(visits so far) after each two. If registers allow, each block is
// prepared while the wgmma of the one before runs.
template <class Keep>
DEVICE void advance_without_output(State& state, Stage& stage, int end, const Offsets& at, int chain, Keep keep) {
  if (end == 0) return;
  Prepared even, odd;
  if (!ROOMY) {
    _Pragma("unroll 1") for (int visit = 0; visit < end; ++visit) {
      prepare(even, stage, at, chain, visit % 2);
      decay_state(state, even.decay);
      start_block(state, even, stage.keys(visit % 2));
      wgmma_wait<0>();
      fence_operand(state);
      if (visit % 2) mbarrier_arrive(stage.empty_barrier()), ++stage.iteration, keep(visit + 1);
    }
    return;
  }
  prepare(even, stage, at, chain, 0);
  decay_state(state, even.decay);
  _Pragma("unroll 1") for (int visit = 2; visit <= end; visit += 2, ++stage.iteration) {
    start_block(state, even, stage.keys(0));
    prepare(odd, stage, at, chain, 1);
    wgmma_wait<0>();
    fence_operand(state);
    decay_state(state, odd.decay);
    start_block(state, odd, stage.keys(1));
    even.decay = 1.f;
    if (visit < end) prepare(even, Stage{stage.iteration + 1}, at, chain, 0);
    mbarrier_arrive_after_wgmma(stage.empty_barrier());
    fence_operand(state);
    keep(visit);
    decay_state(state, even.decay);
  }
}
