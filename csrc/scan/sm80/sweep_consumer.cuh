// A consumer warp of sweep.cu. It has STRIPS strips of one chain's state, and of its output.
#pragma once
#include "scan/sm80/sweep_state_io.cuh"

using Outputs = Accumulator[STRIPS];

// Computes y = queries · stateᵀ, and decays the state.
template <int TILES>
DEVICE void read_queries(Outputs& y, States& states, const RowScales (&scales)[STRIPS], float decay) {
  UNROLL for (int n = 0; n < TILES; ++n)
    UNROLL for (int k = 0; k < 4; ++k) {
      u32 rounded[STRIPS][4], queries[4];
      UNROLL for (int s = 0; s < STRIPS; ++s) {
        UNROLL for (int i = 0; i < 4; ++i) rounded[s][i] = round_pair(states[s][n], 4 * k + i, scales[s]);
        UNROLL for (int i = 0; i < 8; ++i) states[s][n][8 * k + i] *= decay;
      }
      UNROLL for (int row = 0; row < 4; ++row) {
        load_left(queries, Buffers::queries(n), row, k);
        UNROLL for (int s = 0; s < STRIPS; ++s) read_state(y[s] + 8 * row, queries, rounded[s]);
      }
    }
}

// state += (valuesᵀ ∘ write) · keys. beside(k) runs among the products of square k of the tokens.
template <int TILES, class Beside>
DEVICE void write_state(States& states, int visit, Beside beside) {
  u32 written[4][STRIPS][4];
  const auto prepare = [&](int k) {
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      u32 values[4];
      load_right(values, Buffers::values(visit, own_chain()), k, own_strip(s));
      weigh(written[k][s], values, Buffers::decays(visit, own_chain()), k);
    }
  };
  prepare(0);
  for_each_square_of_keys<TILES>(Buffers::keys(visit, 0), [&](int k, int n, const u32* keys) {
    UNROLL for (int s = 0; s < STRIPS; ++s) multiply_square(states[s][n / 4] + n % 4 * 8, written[k][s], keys);
    if (n == 0) beside(k);
    if (n == 2 * TILES && k < 3) prepare(k + 1);
  });
  if (KEY_BUFFERS == 1) announce(KEYS_READ);
}

template <int TILES>
DEVICE void advance(States& states, float decay, int visit) {
  UNROLL for (int s = 0; s < STRIPS; ++s)
    UNROLL for (int i = 0; i < 32 * TILES; ++i) states[s][i / 32][i % 32] *= decay;
  write_state<TILES>(states, visit, [](int) {});
}

// Advances the state, and gives y all but mixed · values.
template <int TILES>
DEVICE void begin_output(Outputs& y, States& states, const float (&skips)[STRIPS][4], float decay, int visit) {
  RowScales scales[STRIPS];
  UNROLL for (int s = 0; s < STRIPS; ++s) scales[s] = RowScales(states[s]);
  read_queries<TILES>(y, states, scales, decay);
  announce(QUERIES_READ);
  write_state<TILES>(states, visit, [&](int row) {
    const float* const read = Buffers::decays(visit, own_chain()).read + 16 * row;
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      u32 own[4];
      load_left(own, Buffers::values(visit, own_chain()), row, own_strip(s));
      const ChannelScales restored(scales[s].of(0, 1), scales[s].of(1, 1));
      weigh_reading(y[s] + 8 * row, read[row_in_square(0)], read[row_in_square(1)], restored);
      add_skip(y[s] + 8 * row, own, skips[s]);
    }
  });
}

// Only a forward sweep has a gate.
DEVICE void apply_gates(Outputs& y, const Problem& p, const Item& item, int visit) {
  const Chain chain = item.chain(p, opaque(own_chain()));
  const int token = item.first_of(p, visit) + opaque(row_in_square(0));
  UNROLL for (int s = 0; s < STRIPS; ++s) {
    const int column = chain.channel + opaque(output_channel(own_strip(s), 0));
    const u16* gate = p.gate.at(item.row, item.start + token, chain.head) + column;
    Fragment pairs;
    UNROLL for (int i = 0; i < 8; ++i, gate += 8 * p.gate.token)
      UNROLL for (int side = 0; side < 2; ++side) {
        const bool exists = token + 8 * i < item.count && column + 8 * side < p.headdim;
        pairs[i / 2 * 4 + i % 2 + 2 * side] = exists ? __ldg(reinterpret_cast<const u32*>(gate + 8 * side)) : 0;
      }
    UNROLL for (int i = 0; i < 16; ++i) apply_gate(y[s] + 2 * i, pairs[i]);
  }
}

// Adds mixed · values, applies the gate, and leaves the output in the place of the warp's values.
DEVICE void finish_output(Outputs& y, const Problem& p, const Item& item, int visit) {
  await(MIXED_WRITTEN);
  UNROLL for (int k = 0; k < 4; ++k) {
    u32 values[STRIPS][4];
    UNROLL for (int s = 0; s < STRIPS; ++s) load_right(values[s], Buffers::values(visit, own_chain()), k, own_strip(s));
    UNROLL for (int row = k; row < 4; ++row) {
      const uint4 words = Buffers::mixed(own_chain(), row, k);
      const u32 mixed[4] = {words.x, words.y, words.z, words.w};
      UNROLL for (int s = 0; s < STRIPS; ++s) multiply_square(y[s] + 8 * row, mixed, values[s]);
    }
  }
  __syncwarp();
  if (p.gate.data) apply_gates(y, p, item, visit);
  const u32 first = Buffers::values_at(visit, own_chain()) + swizzle_128b(row_in_square(0), 2 * own_strip(0));
  UNROLL for (int vector = 0; vector < 2 * STRIPS; ++vector) {
    u32* const to = reinterpret_cast<u32*>(shared + (first ^ 16 * vector)) + lane_index() % 4;
    UNROLL for (int i = 0; i < 8; ++i)
      to[8 * 32 * i] = round_output(y[vector / 2] + i / 2 * 8 + vector % 2 * 4 + i % 2 * 2);
  }
}

DEVICE void consume(const Problem& p, const Item& item) {
  const Chain chain = item.chain(p, opaque(own_chain()));
  LazyLoad requests[STRIPS][4];
  UNROLL for (int i = 0; i < 4 * STRIPS; ++i) {
    const int channel = min(chain.channel + opaque(output_channel(own_strip(i / 4), i % 4)), p.headdim - 1);
    const i64 at = p.flags & D_PER_CHANNEL ? i64(chain.head) * p.headdim + channel : chain.head;
    requests[i / 4][i % 4] = LazyLoad(p.D, dtype_code(p.flags, D_DTYPE), at);
  }
  States states = {};
  load_initial_state(states, p, item, chain);
  float skips[STRIPS][4];
  UNROLL for (int i = 0; i < 4 * STRIPS; ++i) skips[i / 4][i % 4] = requests[i / 4][i % 4].value();

  begin_visit();
  _Pragma("unroll 1") for (int visit = 0; visit < item.visits; ++visit) {
    const float decay = Buffers::decays(visit, own_chain()).of_block(p.reverse());
    const bool is_narrow = p.state_tiles() == 1;
    if (visit >= item.first_output) {
      Outputs y = {};
      if (is_narrow) begin_output<1>(y, states, skips, decay, visit);
      else begin_output<STATE_TILES>(y, states, skips, decay, visit);
      finish_output(y, p, item, visit);
    } else if (is_narrow) {
      advance<1>(states, decay, visit);
    } else {
      advance<STATE_TILES>(states, decay, visit);
    }
    begin_visit();
    keep_checkpoint(states, p, item, chain, visit);
  }
  store_final_state(states, p, item, chain);
}
