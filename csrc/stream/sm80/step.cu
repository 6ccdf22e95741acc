// The exact decode step with mma.sync: stream/step.cuh, with the arithmetic of scan/sm80/sweep.cu.
//
// The new tokens are the rows of one square, wherever they lie in their block. The bits are the sweep's all the same,
// because an element of a product does not depend on its place, and adding products that are zero changes nothing.
#include "common/ssd_mma.cuh"
#include "stream/state.cuh"

DEVICE void sync_tiles() { sync_block_unfenced(); }

DEVICE void prefetch_ring(const u16* values, u32 value_bytes, const u16* keys, u32 key_bytes) {
  _Pragma("unroll 1") for (u32 at = 64 * lane_index(); 2 * at < max(value_bytes, key_bytes); at += 64 * 32) {
    if (2 * at < value_bytes) prefetch_l2(values + at);
    if (2 * at < key_bytes) prefetch_l2(keys + at);
  }
}

// Takes the state through the block that is in shared memory, and rounds it. If the block `closes`, it is stored too.
DEVICE void advance(RoundedState& rounded, const StoredState& stored, bool is_zero, bool closes) {
  const Stage stage;
  u32 values[4], written[4][4];
  UNROLL for (int k = 0; k < 4; ++k) {
    load_right(values, stage.values(), k, warp_in_warpgroup());
    weigh(written[k], values, stage.decays(), k);
  }
  rounded.round(Stage::KEYS_AT, [&](Accumulator& tile, int n) {
    if (!is_zero) stored.load(tile, n);
    UNROLL for (int i = 0; i < 32; ++i) tile[i] *= stage.decays().of_block(false);
    for_each_square_of_keys<1>(stage.keys(n), [&](int k, int column, const u32* keys) {
      multiply_square(tile + 8 * column, written[k], keys);
    });
    if (closes) stored.store(tile, n);
  });
  sync_tiles();  // the next block may now be copied in
}

// Computes y[new token, channel], before the gate is applied. New token i is row `shift` + i of the block.
// Tokens that lie outside the block get meaningless values. Each warp scores 16 of the keys.
DEVICE void read_out(float (&y)[8], const RoundedState& state, int shift, const LazyLoad (&skips)[4]) {
  const Stage stage;
  const Decays& decays = stage.decays();
  const int warp = warp_in_warpgroup();
  float scores[8] = {};
  UNROLL for (int k = 0; k < 4 * STATE_TILES; ++k) {
    u32 queries[4], keys[4];
    load_left(queries, stage.queries(k / 4), 0, k % 4);
    load_right_transposed(keys, stage.keys(k / 4), warp, k % 4);
    multiply_square(scores, queries, keys);
    read_state(y, queries, state.tiles[k / 4] + k % 4 * 4);
  }
  const auto later = [&](int i) { return (shift + row_in_square(i)) & (BLOCK - 1); };
  const auto pair = [&](int i) {
    const int earlier = 16 * warp + column_of_pair(i);
    return mix_pair(scores + 2 * i, decays.as_later[later(i)], earlier_terms(decays, earlier), later(i) - earlier);
  };
  uint4* const squares = reinterpret_cast<uint4*>(shared + (stage.mixed() - stage.values()));
  squares[threadIdx.x] = {pair(0), pair(1), pair(2), pair(3)};
  weigh_reading(y, decays.read[later(0)], decays.read[later(1)], {state.scales[0], state.scales[1]});
  u32 own[4];
  const int own_row = (shift + lane_index() % 16) & (BLOCK - 1);
  ldmatrix_x4(own, stage.values() + swizzle_128b(own_row, 2 * warp + lane_index() / 16));
  add_skip(y, own, {skips[0].value(), skips[1].value(), skips[2].value(), skips[3].value()});
  sync_tiles();
  UNROLL for (int k = 0; k < 4; ++k) {
    const uint4 words = squares[32 * k + lane_index()];
    const u32 mixed[4] = {words.x, words.y, words.z, words.w};
    u32 values[4];
    load_right(values, stage.values(), k, warp);
    multiply_square(y, mixed, values);
  }
}

// Stores the outputs of those of `count` new tokens that lie in the block.
template <class Skip, class Gate, class Out>
DEVICE void write_outputs(const RoundedState& state, int shift, int count, int channels, bool, Skip request_skip,
                          Gate gate_of, Out out_of) {
  LazyLoad skips[4];
  UNROLL for (int i = 0; i < 4; ++i) skips[i] = request_skip(output_channel(warp_in_warpgroup(), i));
  float y[8] = {};
  read_out(y, state, shift, skips);
  // This loop is not unrolled, because a decode step runs it once, with a cold instruction cache.
  _Pragma("unroll 1") for (int half = 0; half < 2; ++half) {
    const int i = row_in_square(half), at = shift + i;
    if (i >= count) break;
    UNROLL for (int side = 0; side < 4; side += 2) {
      const int p = output_channel(warp_in_warpgroup(), side);
      if (u32(at) >= BLOCK || p >= channels) continue;
      float pair[2] = {half ? y[2 * side + 2] : y[2 * side], half ? y[2 * side + 3] : y[2 * side + 1]};
      if (const u16* const gate = gate_of(i, p)) apply_gate(pair, *reinterpret_cast<const u32*>(gate));
      *reinterpret_cast<u32*>(out_of(i) + p) = round_output(pair);
    }
  }
}

#define KERNEL ssd_step_mma
#include "stream/step.cuh"
