// A consumer warp of sweep.cu. It has 16 channels of the state and of the output, and computes a quarter of `mixed`.
#pragma once
#include "scan/sm80/sweep_state_io.cuh"

DEVICE bool has_tile(const Problem& p, int n) { return n == 0 || 64 * n < p.dstate; }

// On and below its diagonal, `mixed` has 20 halves of squares, each 8 columns wide. Warp w takes those in the columns
// from 8·w and from 56 - 8·w, which are always five: its `near` columns in rows 1 to 3 of the squares, its `far` ones
// in row 3, and either the near ones in row 0 or the far ones in row 2.
struct Share {
  int near = warp_in_warpgroup(), far = 7 - near;
  bool has_first_row = near < 2;
  DEVICE int row(int i) const { return i < 3 ? i + 1 : i == 3 ? 3 : has_first_row ? 0 : 2; }
  DEVICE int column(int i) const { return i < 3 || (i == 4 && has_first_row) ? near : far; }
};

// Computes y = (queries · stateᵀ) ∘ read, and stores the warp's share of `mixed`. Both products have the queries on the
// left, so they are loaded once: the sweep is bound by the bandwidth of shared memory.
DEVICE void read_and_mix(Accumulator& y, const State& state, const Problem& p, int visit) {
  const Share share;
  const RowScales scales(state);
  const int lane = lane_index();
  const u32 own_keys = swizzle_128b(8 * (lane < 16 ? share.near : share.far) + lane % 8, lane / 8 % 2);
  float scores[5][4] = {};
  UNROLL for (int n = 0; n < STATE_TILES; ++n)
    if (has_tile(p, n)) UNROLL for (int k = 0; k < 4; ++k) {
      u32 rounded[4], keys[4], queries[4][4], left[4], right[2];
      ldmatrix_x4(keys, Buffers::keys(visit, n) + (own_keys ^ 32 * k));
      UNROLL for (int i = 0; i < 4; ++i) rounded[i] = round_pair(state[n], 4 * k + i, scales);
      UNROLL for (int row = 0; row < 4; ++row) load_left(queries[row], Buffers::queries(n), row, k);
      UNROLL for (int row = 0; row < 4; ++row) read_state(y + 8 * row, queries[row], rounded);
      UNROLL for (int i = 0; i < 4; ++i) multiply_half(scores[i], queries[share.row(i)], keys + i / 3 * 2);
      UNROLL for (int i = 0; i < 4; ++i) left[i] = share.has_first_row ? queries[0][i] : queries[2][i];
      UNROLL for (int i = 0; i < 2; ++i) right[i] = share.has_first_row ? keys[i] : keys[2 + i];
      multiply_half(scores[4], left, right);
    }

  const Decays& decays = Buffers::decays(visit);
  uint2 halves[5];
  UNROLL for (int i = 0; i < 5; ++i) {
    const int later = 16 * share.row(i) + row_in_square(0), earlier = 8 * share.column(i) + column_of_pair(0);
    halves[i] = {mix_pair(scores[i], decays, later, earlier), mix_pair(scores[i] + 2, decays, later + 8, earlier)};
  }
  UNROLL for (int i = 0; i < 5; ++i)
    reinterpret_cast<uint2*>(Buffers::mixed(share.row(i), share.column(i) / 2))[share.column(i) % 2] = halves[i];
  const ChannelScales restored(scales.of(0, 1), scales.of(1, 1));
  UNROLL for (int row = 0; row < 4; ++row) {
    const float* const read = decays.read + 16 * row + row_in_square(0);
    weigh_reading(y + 8 * row, read[0], read[8], restored);
  }
}

// Adds mixed · values and D ∘ values, applies the gate, and leaves the output in the place of the warp's values.
DEVICE void finish_output(Accumulator& y, const Fragment& values, const float (&skip)[4], const Problem& p,
                          const Item& item, int visit) {
  const int warp = warp_in_warpgroup();
  UNROLL for (int k = 0; k < 4; ++k)
    UNROLL for (int row = k; row < 4; ++row) {
      const uint4 words = *Buffers::mixed(row, k);
      const u32 mixed[4] = {words.x, words.y, words.z, words.w};
      multiply_square(y + 8 * row, mixed, values + 4 * k);
    }
  UNROLL for (int row = 0; row < 4; ++row) {
    u32 own[4];
    load_left(own, Buffers::values(visit), row, warp);
    UNROLL for (int i = 0; i < 4; ++i) add_skip(y + 8 * row + 2 * i, own[i], skip + (i & 2));
  }
  if (p.gate.data) {  // never in reverse
    const int token = item.first_of(p, visit) + opaque(row_in_square(0)), column = item.channel + output_channel(0);
    const u16* gate = p.gate.at(item.row, item.start + token, item.head) + column;
    Fragment pairs;
    UNROLL for (int i = 0; i < 8; ++i, gate += 8 * p.gate.token)
      UNROLL for (int side = 0; side < 2; ++side) {
        const bool exists = token + 8 * i < item.count && column + 8 * side < p.headdim;
        pairs[i / 2 * 4 + i % 2 + 2 * side] = exists ? __ldg(reinterpret_cast<const u32*>(gate + 8 * side)) : 0;
      }
    UNROLL for (int i = 0; i < 16; ++i) apply_gate(y + 2 * i, pairs[i]);
  }
  __syncwarp();
  UNROLL for (int i = 0; i < 16; ++i) {
    const u32 at = swizzle_128b(row_in_square(0), 2 * warp + i / 2 % 2) + 2 * column_of_pair(0);
    *reinterpret_cast<u32*>(shared + Buffers::values_at(visit) + at + 128 * (i / 4 * 16 + i % 2 * 8)) =
        round_output(y + 2 * i);
  }
}

DEVICE void consume(const Problem& p, const Item& item) {
  LazyLoad skips[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const i64 own = i64(item.head) * p.headdim + min(item.channel + output_channel(i), p.headdim - 1);
    skips[i] = LazyLoad(p.D, dtype_code(p.flags, D_DTYPE), p.flags & D_PER_CHANNEL ? own : item.head);
  }
  State state = {};
  load_initial_state(state, p, item);
  const float skip[4] = {skips[0].value(), skips[1].value(), skips[2].value(), skips[3].value()};

  begin_visit();
  _Pragma("unroll 1") for (int visit = 0; visit < item.visits; ++visit) {
    Fragment values, written;
    const auto load_values = [&] {
      UNROLL for (int k = 0; k < 4; ++k) load_right(values + 4 * k, Buffers::values(visit), k, warp_in_warpgroup());
    };
    if (visit >= item.first_output) {
      Accumulator y = {};
      read_and_mix(y, state, p, visit);
      load_values();
      finish_reading();
      finish_output(y, values, skip, p, item, visit);
    } else {
      load_values();
    }
    const Decays& decays = Buffers::decays(visit);
    const float decay = decays.of_block(p.reverse());
    UNROLL for (int k = 0; k < 4; ++k) weigh(written + 4 * k, values + 4 * k, decays, k);
    UNROLL for (int n = 0; n < STATE_TILES; ++n)
      if (has_tile(p, n)) write_state(state[n], decay, written, Buffers::keys(visit, n));
    begin_visit();
    keep_checkpoint(state, p, item, visit);
  }
  store_final_state(state, p, item);
}
