// A consumer warp of sweep.cu. It has 16 channels of the state and of the output, and computes a quarter of `mixed`.
#pragma once
#include "scan/sm80/sweep_state_io.cuh"

// On and below its diagonal, `mixed` has 20 halves of squares, each 8 columns wide. Warp w takes those in the columns
// from 8·w and from 56 - 8·w, which are always five: its `near` columns in rows 1 to 3 of the squares, its `far` ones
// in row 3, and either the near ones in row 0 or the far ones in row 2.
struct Share {
  int near = warp_in_warpgroup(), far = 7 - near;
  bool has_first_row = near < 2;
  DEVICE int row(int i) const { return i < 3 ? i + 1 : i == 3 ? 3 : has_first_row ? 0 : 2; }
  DEVICE int column(int i) const { return i < 3 || (i == 4 && has_first_row) ? near : far; }
};

using Scores = float[5][4];

// Computes y = queries · stateᵀ and the warp's scores, and decays the state. Both products have the queries on the
// left, so they are loaded once: the sweep is bound by the bandwidth of shared memory.
template <int TILES>
DEVICE void read_queries(Accumulator& y, Scores& scores, State& state, const RowScales& scales, float decay,
                         int visit) {
  const Share share;
  const int lane = lane_index();
  const u32 own_keys = swizzle_128b(8 * (lane < 16 ? share.near : share.far) + lane % 8, lane / 8 % 2);
  UNROLL for (int n = 0; n < TILES; ++n)
    UNROLL for (int k = 0; k < 4; ++k) {
      u32 rounded[4], keys[4], queries[4][4], left[4], right[2];
      ldmatrix_x4(keys, Buffers::keys(visit, n) + (own_keys ^ 32 * k));
      UNROLL for (int i = 0; i < 4; ++i) rounded[i] = round_pair(state[n], 4 * k + i, scales);
      UNROLL for (int i = 0; i < 8; ++i) state[n][8 * k + i] *= decay;
      UNROLL for (int row = 0; row < 4; ++row) load_left(queries[row], Buffers::queries(n), row, k);
      UNROLL for (int row = 0; row < 4; ++row) read_state(y + 8 * row, queries[row], rounded);
      UNROLL for (int i = 0; i < 4; ++i) multiply_half(scores[i], queries[share.row(i)], keys + i / 3 * 2);
      UNROLL for (int i = 0; i < 4; ++i) left[i] = share.has_first_row ? queries[0][i] : queries[2][i];
      UNROLL for (int i = 0; i < 2; ++i) right[i] = share.has_first_row ? keys[i] : keys[2 + i];
      multiply_half(scores[4], left, right);
    }
}

DEVICE void store_mixed(const Scores& scores, const Decays& decays) {
  const Share share;
  const auto later = [&](int i) { return 16 * share.row(i / 2) + row_in_square(i); };
  const auto earlier = [&](int i) { return 8 * share.column(i / 2) + column_of_pair(0); };
  // Halves 1 and 2 never meet the diagonal.
  const auto ahead = [&](int i) { return i / 2 == 1 || i / 2 == 2 ? 1 : later(i) - earlier(i); };
  Term rows[10];
  float4 columns[5];
  u32 pairs[10];
  UNROLL for (int i = 0; i < 10; ++i)
    rows[i] = decays.as_later[later(i)], columns[i / 2] = earlier_terms(decays, earlier(i));
  UNROLL for (int i = 0; i < 10; ++i)
    pairs[i] = mix_pair(scores[i / 2] + i % 2 * 2, rows[i], columns[i / 2], ahead(i));
  UNROLL for (int i = 0; i < 5; ++i) {
    uint2* const square = reinterpret_cast<uint2*>(Buffers::mixed(share.row(i), share.column(i) / 2));
    square[share.column(i) % 2] = {pairs[2 * i], pairs[2 * i + 1]};
  }
}

template <int TILES>
DEVICE void advance(State& state, float decay, int visit) {
  Fragment values, written;
  load_values(values, Buffers::values(visit));
  weigh(written, values, Buffers::decays(visit));
  UNROLL for (int i = 0; i < 32 * TILES; ++i) state[i / 32][i % 32] *= decay;
  write_state<TILES>(state, written, Buffers::keys(visit, 0), [](int) {});
}

// Advances the state, stores the warp's share of `mixed`, and gives y all but mixed · values.
template <int TILES>
DEVICE void begin_output(Accumulator& y, State& state, const float (&skip)[4], float decay, int visit) {
  const Decays& decays = Buffers::decays(visit);
  const RowScales scales(state);
  Scores scores = {};
  read_queries<TILES>(y, scores, state, scales, decay, visit);
  free_queries();
  Fragment values, written;
  store_mixed(scores, decays);
  load_values(values, Buffers::values(visit));
  weigh(written, values, decays);

  const ChannelScales restored(scales.of(0, 1), scales.of(1, 1));
  u32 own[4];
  float read[2];
  const auto request = [&](int row) {
    load_left(own, Buffers::values(visit), row, warp_in_warpgroup());
    UNROLL for (int i = 0; i < 2; ++i) read[i] = decays.read[16 * row + row_in_square(i)];
  };
  request(0);
  write_state<TILES>(state, written, Buffers::keys(visit, 0), [&](int row) {
    weigh_reading(y + 8 * row, read[0], read[1], restored);
    add_skip(y + 8 * row, own, skip);
    if (row < 3) request(row + 1);
  });
}

// Adds mixed · values, applies the gate, and leaves the output in the place of the warp's values.
DEVICE void finish_output(Accumulator& y, const Problem& p, const Item& item, int visit) {
  const int warp = warp_in_warpgroup();
  Fragment values;
  load_values(values, Buffers::values(visit));
  await_mixed();
  UNROLL for (int k = 0; k < 4; ++k)
    UNROLL for (int row = k; row < 4; ++row) {
      const uint4 words = *Buffers::mixed(row, k);
      const u32 mixed[4] = {words.x, words.y, words.z, words.w};
      multiply_square(y + 8 * row, mixed, values + 4 * k);
    }
  if (p.gate.data) {  // never in reverse
    const int token = item.first_of(p, visit) + opaque(row_in_square(0));
    const int column = item.channel + opaque(output_channel(0));
    const u16* gate = p.gate.at(item.row, item.start + token, item.head) + column;
    Fragment pairs;
    UNROLL for (int i = 0; i < 8; ++i, gate += 8 * p.gate.token)
      UNROLL for (int side = 0; side < 2; ++side) {
        const bool exists = token + 8 * i < item.count && column + 8 * side < p.headdim;
        pairs[i / 2 * 4 + i % 2 + 2 * side] = exists ? __ldg(reinterpret_cast<const u32*>(gate + 8 * side)) : 0;
      }
    UNROLL for (int i = 0; i < 16; ++i) apply_gate(y + 2 * i, pairs[i]);
  }
  UNROLL for (int i = 0; i < 16; ++i) {
    const u32 at = swizzle_128b(row_in_square(0), 2 * warp + i / 2 % 2) + 2 * column_of_pair(0);
    *reinterpret_cast<u32*>(shared + Buffers::values_at(visit) + at + 128 * (i / 4 * 16 + i % 2 * 8)) =
        round_output(y + 2 * i);
  }
}

DEVICE void consume(const Problem& p, const Item& item) {
  LazyLoad skips[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const i64 own = i64(item.head) * p.headdim + min(item.channel + opaque(output_channel(i)), p.headdim - 1);
    skips[i] = LazyLoad(p.D, dtype_code(p.flags, D_DTYPE), p.flags & D_PER_CHANNEL ? own : item.head);
  }
  State state = {};
  load_initial_state(state, p, item);
  const float skip[4] = {skips[0].value(), skips[1].value(), skips[2].value(), skips[3].value()};

  release_keys(), begin_visit();
  _Pragma("unroll 1") for (int visit = 0; visit < item.visits; ++visit) {
    const float decay = Buffers::decays(visit).of_block(p.reverse());
    const bool is_narrow = p.state_tiles() == 1;
    if (visit >= item.first_output) {
      Accumulator y = {};
      if (is_narrow) begin_output<1>(y, state, skip, decay, visit);
      else begin_output<STATE_TILES>(y, state, skip, decay, visit);
      finish_output(y, p, item, visit);
    } else if (is_narrow) {
      advance<1>(state, decay, visit);
    } else {
      advance<STATE_TILES>(state, decay, visit);
    }
    release_keys(), begin_visit();
    keep_checkpoint(state, p, item, visit);
  }
  store_final_state(state, p, item);
}
