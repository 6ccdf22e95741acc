// A block of 64 tokens with mma.sync. scan/sm80/sweep.cu has the equations. The stream step does all its arithmetic
// with these functions too, because it must give the same bits.
#pragma once
#include "common/mma_tiles.cuh"
#include "common/ssd_state.cuh"

// ---- Decays

struct alignas(8) Term { float sum, factor; };

// For tokens j ≤ i, mix[i, j] is 2^(as_later[i].sum - as_earlier[j].sum) times both factors.
struct alignas(16) Decays {
  Term as_later[BLOCK], as_earlier[BLOCK];
  float read[BLOCK], write[BLOCK];
  DEVICE float of_block(bool reverse) const { return *(reverse ? write : read + BLOCK - 1); }
};

// One warp computes a block's decays. Each lane takes tokens 2·lane and 2·lane + 1. `live` tokens of the block exist.
struct LaneInputs { float dt[2], A; int live; };  // `dt` includes the bias

// In reverse, the lanes have the tokens last to first, so the live ones come last. A token's own decay then follows it,
// and its step size weighs what it reads.
template <class Steps>
DEVICE void store_decays(Decays& to, const Steps& p, const LaneInputs& inputs, bool reverse = false) {
  const int lane = lane_index();
  const float rate = max_nan(inputs.A, float(MIN_RATE)) * LOG2_E;
  float step[2] = {inputs.dt[0], inputs.dt[1]}, own[2];
  if (p.flags & SOFTPLUS) step[0] = softplus(step[0]), step[1] = softplus(step[1]);
  UNROLL for (int i = 0; i < 2; ++i) {
    const bool exists = ((2 * lane + i) ^ (reverse ? BLOCK - 1 : 0)) < inputs.live;
    step[i] = exists ? min_nan(max_nan(step[i], p.dt_min), p.dt_max) : 0.f;
    own[i] = max_nan(step[i] * rate, float(MIN_LOG2_DECAY));
  }
  // Each running sum is built from earlier tokens alone, so later ones cannot change its bits.
  float through = own[0] + own[1];
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(~0u, through, distance);
    if (lane >= distance) through += earlier;
  }
  const float neighbour = __shfl_up_sync(~0u, through, 1), total = __shfl_sync(~0u, through, 31);
  const float before = lane ? neighbour : 0.f, between = before + own[0];
  const float sums[2] = {reverse ? before : between, reverse ? between : through};
  UNROLL for (int i = 0; i < 2; ++i) {
    const float reading = reverse ? step[i] : 1.f, writing = reverse ? 1.f : step[i];
    const int token = 2 * lane + i;
    to.as_later[token] = {sums[i], reading}, to.as_earlier[token] = {sums[i], writing};
    to.read[token] = reading * exp2_fast(sums[i]), to.write[token] = writing * exp2_fast(total - sums[i]);
  }
}

// ---- The output. A warp has strips of 16 channels of it, as the columns of squares whose rows are tokens.

// The terms of token `earlier` and the next.
DEVICE float4 earlier_terms(const Decays& decays, int earlier) {
  return *reinterpret_cast<const float4*>(decays.as_earlier + earlier);
}

// A packed pair of `mixed`, whose row's token is `ahead` of its first column's. Entries past the diagonal may be Inf or
// NaN, so they are masked, not multiplied.
DEVICE u32 mix_pair(const float* scores, Term row, float4 columns, int ahead) {
  const float first = scores[0] * (exp2_fast(row.sum - columns.x) * (row.factor * columns.y));
  const float second = scores[1] * (exp2_fast(row.sum - columns.z) * (row.factor * columns.w));
  return pack(ahead >= 0 ? first : 0.f, ahead > 0 ? second : 0.f);
}

// y += queries · stateᵀ for 16 states. A square of the rounded state is already its own transpose's right operand.
DEVICE void read_state(float* y, const u32* queries, const u32* rounded) {
  const u32 right[4] = {rounded[0], rounded[2], rounded[1], rounded[3]};
  multiply_square(y, queries, right);
}

// The four channels that a thread has of a strip, and which of them an element of a square belongs to.
DEVICE int output_channel(int strip, int i) { return 16 * strip + column_of_pair(i & 2) + i % 2; }
DEVICE constexpr int channel_of(int element) { return element / 4 * 2 + element % 2; }

// fp16's RowScales, moved from the state's rows to the output's columns.
struct ChannelScales {
  float of[4];
  DEVICE ChannelScales(float upper, float lower) {
    if (!BF16) UNROLL for (int i = 0; i < 4; ++i)
      of[i] = __shfl_sync(~0u, i / 2 ? lower : upper, 4 * (column_of_pair(0) + i % 2));
  }
};

// Turns a square of queries · stateᵀ into the state's share of the output. `upper` and `lower` are its rows' `read`.
DEVICE void weigh_reading(float* y, float upper, float lower, const ChannelScales& scales) {
  UNROLL for (int e = 0; e < 8; ++e) {
    y[e] *= e / 2 % 2 ? lower : upper;
    if (!BF16) y[e] *= scales.of[channel_of(e)];
  }
}

// Adds values ∘ D to a square. `values` has its layout, and `skip` is D for the thread's four channels.
DEVICE void add_skip(float* y, const u32* values, const float (&skip)[4]) {
  UNROLL for (int e = 0; e < 8; ++e) {
    const float2 pair = unpack(values[e / 2]);
    y[e] = fmaf(e % 2 ? pair.y : pair.x, skip[channel_of(e)], y[e]);
  }
}

DEVICE void apply_gate(float* pair, u32 gate) { pair[0] *= silu(unpack(gate).x), pair[1] *= silu(unpack(gate).y); }

// The sign of a zero could otherwise depend on later tokens, through their masked products. Before Hopper, bf16 pairs
// have an fma but no add.
DEVICE u32 round_output(const float* pair) { return fma_x2(pack(pair[0], pair[1]), pack(1.f, 1.f), 0); }

// ---- The state

// Gives square k of valuesᵀ ∘ write as a left operand. `values` has that square of the tokens as a right one.
DEVICE void weigh(u32* written, const u32* values, const Decays& decays, int k) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 value = unpack(values[i % 2 * 2 + i / 2]), write = pair_at(decays.write, 4 * k + i);
    written[i] = pack(value.x * write.x, value.y * write.y);
  }
}

// Calls use(k, n, square) for the keys' square k of the tokens and n of the states, in the order of the state's sums.
// Each is loaded as a right operand, a little ahead of its turn.
template <int TILES, class Use>
DEVICE void for_each_square_of_keys(u32 keys, Use use) {
  constexpr int AHEAD = 2, WIDTH = 4 * TILES, COUNT = 4 * WIDTH;
  u32 right[COUNT][4];
  UNROLL for (int i = -AHEAD; i < COUNT; ++i) {
    if (const int next = i + AHEAD; next < COUNT)
      load_right(right[next], keys + next % WIDTH / 4 * SMEM_TILE_BYTES, next / WIDTH, next % 4);
    if (i >= 0) use(i / WIDTH, i % WIDTH, right[i]);
  }
}
