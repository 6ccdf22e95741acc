// The state consumer of sweep.cu. It owns the state, and does all the serial work.
//
// The rows of its tiles are channels, in an order that makes a thread's two rows neighbours. Elements 4·j + e and
// 4·j + e + 2 of an accumulator are then two floats side by side in memory, at token 8·j + 2·(lane%4) + e.
#pragma once
#include "scan/sm90/fp32/sweep_pipeline.cuh"

using State = Accumulator[STATE_TILES];

// Whether there are registers to prepare the next operand while a product runs. The widest state leaves too few.
constexpr bool ROOMY = STATE_TILES <= 2;

DEVICE int own_channel() { return 16 * warp_in_warpgroup() + lane_index() / 4 * 2; }

// These number a thread's 16 tokens, and find the element of the first of its channels there.
DEVICE int own_token(int t) { return 8 * (t / 2) + 2 * (lane_index() % 4) + t % 2; }
DEVICE constexpr int element_at(int t) { return 4 * (t / 2) + t % 2; }

DEVICE void read_transposed(Accumulator& to, FloatTile tile) {
  UNROLL for (int t = 0; t < 16; ++t) {
    const float2 pair = ld_shared_v2(tile.raw(own_token(t % 2), own_channel()) + 8 * 128 * (t / 2));
    to[element_at(t)] = pair.x, to[element_at(t) + 2] = pair.y;
  }
}

DEVICE void scale_tokens(Accumulator& tile, const float (&factors)[BLOCK]) {
  UNROLL for (int i = 0; i < 16; ++i) tile[2 * i] *= pair_at(factors, i).x, tile[2 * i + 1] *= pair_at(factors, i).y;
}

// Calls visit(address, register) at every STEP-th column of the thread's share of states[slot, head], where it exists.
template <int STEP, class Float, class Visit>
DEVICE void visit_state(State& state, const Problem& p, const Item& item, Float* states, int slot, int rows,
                        int columns, Visit visit) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = item.first_channel + own_channel() + half, left = opaque(row < rows ? columns - own_token(0) : 0);
    Float* first = states + ((i64(slot) * p.heads + item.head) * rows + row) * columns + own_token(0);
    UNROLL for (int t = 0; t < 16 * STATE_TILES; t += STEP)
      if (const int column = 8 * (t / 2) + t % 2; column < left)
        visit(first + column, &state[t / 16][element_at(t % 16) + 2 * half]);
  }
}

DEVICE void keep_checkpoint(State& state, const Problem& p, const Item& item, int visit) {
  const int boundary = item.first_token(p, visit) + p.reverse() * BLOCK;
  if (!p.checkpoints || !visit || (boundary - item.start) % CHUNK) return;
  visit_state<2>(state, p, item, p.checkpoints, boundary / CHUNK - 1, padded(p.headdim), padded(p.dstate),
                 [](float* at, const float* pair) { *reinterpret_cast<float2*>(at) = {pair[0], pair[1]}; });
}

// A block's keys and values.
struct Inputs {
  Slot keys[STATE_TILES], values;
  DEVICE void take(Slot& ring) {
    UNROLL for (Slot& slot : keys) slot = ring.take_full();
    values = ring.take_full();
  }
};

// What a block adds to the state is `written` · keys.
struct Update {
  Pieces written;
  float decay;
  DEVICE void prepare(Slot values) {
    Accumulator tile;
    read_transposed(tile, values.tile());
    scale_tokens(tile, values.decays().write);
    decay = values.decays().decay;
    written.set(tile);
    values.release_raw();
  }
};

// y = state · queriesᵀ. It also calls `meanwhile`, which must leave `y` alone.
template <class Work>
DEVICE void read_state(Accumulator& y, const State& state, Slot& ring, Work meanwhile) {
  Pieces pieces[STATE_TILES];
  Slot queries[STATE_TILES];
  UNROLL for (int n = 0; n < STATE_TILES; ++n) {
    pieces[n].set(state[n]);
    queries[n] = ring.take_full();
    wgmma_fence();
    start_product<TRANSPOSED>(y, pieces[n], queries[n].tile(), n > 0);
    wgmma_commit();
    if (ROOMY) continue;
    wgmma_wait<0>();
    fence_operand(y);
    queries[n].release();
  }
  if (!ROOMY) return meanwhile();
  wgmma_wait<1>();
  meanwhile();
  wgmma_wait<0>();
  fence_operand(y);
  UNROLL for (const Slot& slot : queries) slot.release();
}

// y = (state · queriesᵀ) ∘ read + D ∘ valuesᵀ + valuesᵀ · mixedᵀ. This also takes the block's inputs and prepares its
// update.
DEVICE void compute_output(Accumulator& y, Inputs& inputs, Update& update, const State& state, Slot& ring, Mixed& mixed,
                           const float (&skip)[2]) {
  Accumulator tile;
  Pieces pieces;
  read_state(y, state, ring, [&] {
    inputs.take(ring);
    read_transposed(tile, inputs.values.tile());
    if (ROOMY) pieces.set(tile);
  });
  scale_tokens(y, inputs.values.decays().read);
  UNROLL for (int i = 0; i < 32; ++i) y[i] = fmaf(tile[i], skip[i / 2 % 2], y[i]);
  if (!ROOMY) pieces.set(tile);
  fence_operand(y);
  mbarrier_wait(mixed.full_barrier(), mixed.phase++);
  wgmma_fence();
  start_product<TRANSPOSED>(y, pieces, mixed.tile(), true);
  wgmma_commit();
  if (ROOMY) update.prepare(inputs.values);
  wgmma_wait<0>();
  fence_operand(y);
  mbarrier_arrive_warp_unfenced(mixed.empty_barrier());  // it read the tile through wgmma alone
}

DEVICE void apply_gate(Accumulator& y, Slot gate) {
  Accumulator z;
  read_transposed(z, gate.tile());
  UNROLL for (int i = 0; i < 32; ++i) y[i] *= silu(z[i]);
  gate.release_raw();
}

// Adding 0 makes every zero positive. Its sign could otherwise depend on later tokens, through their masked products.
DEVICE void store_output(const Accumulator& y, const Problem& p, const Item& item, int visit) {
  const int width = padded(p.headdim), channel = item.first_channel + own_channel();
  const int token = item.first_token(p, visit) + own_token(0), left = channel < width ? item.end - token : 0;
  const i64 stride = i64(p.heads) * width;
  float* to = p.out + token * stride + i64(item.head) * width + channel;
  UNROLL for (int t = 0; t < 16; to += (t++ % 2 ? 7 : 1) * stride)
    if (8 * (t / 2) + t % 2 < left)
      *reinterpret_cast<float2*>(to) = {__fadd_rn(y[element_at(t)], 0.f), __fadd_rn(y[element_at(t) + 2], 0.f)};
}

// state = decay · state + written · keys. The tensor cores truncate their sums, which over a long memory would shrink
// the state. So a block's share is computed apart, and added with rounding. It calls `meanwhile` only if ROOMY.
template <class Work>
DEVICE void advance_state(State& state, const Update& update, const Inputs& inputs, Work meanwhile) {
  constexpr int TOGETHER = ROOMY ? STATE_TILES : 1;
  UNROLL for (int first = 0; first < STATE_TILES; first += TOGETHER) {
    Accumulator shares[TOGETHER];
    UNROLL for (int n = 0; n < TOGETHER; ++n) {
      wgmma_fence();
      start_product<AS_IS>(shares[n], update.written, inputs.keys[first + n].tile(), false);
      wgmma_commit();
    }
    if (ROOMY) meanwhile();
    UNROLL for (int n = 0; n < TOGETHER; ++n) {
      if (n + 1 < TOGETHER) wgmma_wait<1>();
      else wgmma_wait<0>();
      fence_operand(shares[n]);
      inputs.keys[first + n].release();
      UNROLL for (int i = 0; i < 32; ++i) state[first + n][i] = fmaf(state[first + n][i], update.decay, shares[n][i]);
      fence_operand(state[first + n]);
    }
  }
}

// Takes the state through the blocks before the item's first output.
DEVICE void catch_up(State& state, const Problem& p, const Item& item, Slot& ring) {
  Inputs next_inputs;
  Update next;
  const auto prepare = [&](int visit) {
    if (visit < item.first_output) next_inputs.take(ring), next.prepare(next_inputs.values);
  };
  // ptxas would drop a plain copy, and then serialise the wgmmas or overwrite their operands.
  const u32 zero = ROOMY ? opaque(lane_index()) / 32 : 0;
  if (ROOMY) prepare(0);
  _Pragma("unroll 1") for (int visit = 0; visit < item.first_output; ++visit) {
    if (!p.out) keep_checkpoint(state, p, item, visit);
    if (!ROOMY) prepare(visit);
    Update update = next;
    UNROLL for (int i = 0; i < 16; ++i) update.written.high[i] ^= zero, update.written.low[i] ^= zero;
    fence_operand(update.written.high), fence_operand(update.written.low);
    advance_state(state, update, Inputs(next_inputs), [&] { prepare(visit + 1); });
  }
}

DEVICE void state_consumer(const Problem& p) {
  Slot ring;
  Mixed mixed;
  for_each_item(p, [&](const Item& item) {
    State state = {};
    if (p.initial && item.source >= 0)
      visit_state<1>(state, p, item, p.initial + item.source * p.gap, item.source, p.headdim, p.dstate,
          [](const float* at, float* to) { *to = *at; });
    float skip[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int channel = min(item.first_channel + own_channel() + half, p.headdim - 1);
      const i64 at = p.flags & D_PER_CHANNEL ? i64(item.head) * p.headdim + channel : item.head;
      skip[half] = LazyLoad(p.D, dtype_code(p.flags, D_DTYPE), at).value();
    }

    catch_up(state, p, item, ring);
    _Pragma("unroll 1") for (int visit = item.first_output; visit < item.visits; ++visit) {
      keep_checkpoint(state, p, item, visit);
      Accumulator y;
      Inputs inputs;
      Update update;
      compute_output(y, inputs, update, state, ring, mixed, skip);
      if (p.gated()) apply_gate(y, ring.take_full());
      if (!ROOMY) store_output(y, p, item, visit), update.prepare(inputs.values);
      advance_state(state, update, inputs, [&] { store_output(y, p, item, visit); });
    }

    if (p.final && item.closes && item.sink >= p.first_final)
      visit_state<1>(state, p, item, p.final + item.sink * p.gap, item.sink - p.first_final, p.headdim, p.dstate,
                     [](float* at, const float* from) { *at = *from; });
  });
}
