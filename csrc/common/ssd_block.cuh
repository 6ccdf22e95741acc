// The decays of a block of 64 tokens, and the state's update over that block. scan/sm90/sweep.cu has the equations. The
// stream step uses the same code because it must give the same bits as the scan.
#pragma once
#include "common/ssd_state.cuh"

// The route defines MODE as one of these.
enum SweepMode {
  FORWARD_SWEEP,  // computes the output
  STATES_SWEEP,   // runs forward with no output, and stores checkpoints of the state for the backward pass
  REVERSE_SWEEP,  // runs backward, computes dx, and stores checkpoints of the state's gradient
};

constexpr bool HAS_OUTPUT = MODE != STATES_SWEEP, REVERSE = MODE == REVERSE_SWEEP;

// The gradient of A sums many terms that cancel. The states sweep has tensor-core time to spare, so it uses a second
// wgmma to add back the error from rounding valuesᵀ ∘ write to bf16.
constexpr bool COMPENSATED = !HAS_OUTPUT && BF16;

// ---- Decays

// Where a token lies in the vectors below. A thread's columns of a fragment then come in runs of 16 bytes.
DEVICE int place_of(int token) { return token & 0x31 | (token & 6) << 1 | (token & 8) >> 2; }

// A block with no output needs only these. In bf16, each two floats of `write` give way to two packed pairs: the values
// rounded, and what the rounding left. `weigh` then multiplies two elements at once.
struct alignas(16) Factors { float write[BLOCK], decay; };

// For tokens j ≤ i, the weight |mix| is 2^(as_later[i] - as_earlier[j]). The step size is folded into `as_earlier`.
struct Decays : Factors { alignas(16) float read[BLOCK], as_later[BLOCK], as_earlier[BLOCK]; };

// The signs of the step sizes of an even token and the next, as the sign bits of a packed pair.
DEVICE u32 signs_of_pair(const Decays& decays, int token) {
  const uint2 bits = *reinterpret_cast<const uint2*>((REVERSE ? decays.read : decays.write) + place_of(token));
  return (BF16 && !REVERSE ? bits.x : bits.x >> 16 | bits.y & 0xffff0000u) & 0x80008000u;
}

// The sign of one token's step size, in both sign bits.
DEVICE u32 signs_of_token(const Decays& decays, int token) {
  return (signs_of_pair(decays, token & ~1) >> 16 * (token % 2) & 0x8000u) * 0x10001u;
}

// A thread's offsets into a transposed tile and into a vector. The compiler would compute them again in every step,
// from special registers that are slow to read.
struct Offsets {
  u32 matrix = opaque(matrix_address_trans(0, 0)), columns = opaque(lane_index() % 4 * 16);
  DEVICE u32 in_tile(u32 smem_tile, int k) const { return smem_tile + matrix + 16 * 128 * k; }
  DEVICE void load(Fragment& f, u32 smem_tile) const {
    UNROLL for (int k = 0; k < 4; ++k) ldmatrix_x4_trans(f + 4 * k, in_tile(smem_tile, k));
  }
};

// A vector's entries at this thread's columns, in squares `first` to `last` of a fragment's four.
struct Columns {
  float2 pairs[8];
  DEVICE Columns(const float (&vector)[BLOCK], const Offsets& at, int first = 0, int last = 3) {
    UNROLL for (int k = first; k <= last; ++k) {
      const uint4 run = ld_shared_v4(shared_address(vector) + at.columns + 64 * k);
      pairs[2 * k] = {__uint_as_float(run.x), __uint_as_float(run.y)};
      pairs[2 * k + 1] = {__uint_as_float(run.z), __uint_as_float(run.w)};
    }
  }
  DEVICE float of(int element) const { return element % 2 ? pairs[element / 4].y : pairs[element / 4].x; }
};

// One warp computes a block's decays. Each lane takes tokens 2·lane and 2·lane + 1. `live` tokens of the block exist.
struct LaneInputs { float dt[2], A; int live; };  // `dt` includes the bias

struct LaneDecays {
  float2 write, read, as_later, as_earlier;
  float decay;

  DEVICE static void put(float* vector, float2 pair) {
    *reinterpret_cast<float2*>(vector + place_of(2 * lane_index())) = pair;
  }
  DEVICE void store(Factors& to) const {
    put(to.write, write);
    if (lane_index() == 31) to.decay = decay;
  }
  DEVICE void store(Decays& to) const {
    store(static_cast<Factors&>(to));
    put(to.read, read), put(to.as_later, as_later), put(to.as_earlier, as_earlier);
  }
};

// Takes COUNT blocks side by side, because each shuffle waits behind the running wgmmas.
template <int COUNT, class Problem>
DEVICE void compute_decays(LaneDecays (&results)[COUNT], const Problem& p, const LaneInputs (&inputs)[COUNT]) {
  const int lane = lane_index();
  float step[COUNT][2], first[COUNT], through[COUNT];
  UNROLL for (int b = 0; b < COUNT; ++b)
    UNROLL for (int i = 0; i < 2; ++i) step[b][i] = inputs[b].dt[i];
  if (p.flags & SOFTPLUS) UNROLL for (int i = 0; i < 2 * COUNT; ++i) step[i / 2][i % 2] = softplus(step[i / 2][i % 2]);
  UNROLL for (int b = 0; b < COUNT; ++b) {
    const float rate = max_nan(inputs[b].A, float(MIN_RATE)) * LOG2_E;
    float log2_decay[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      step[b][i] = 2 * lane + i < inputs[b].live ? min_nan(max_nan(step[b][i], p.dt_min), p.dt_max) : 0.f;
      log2_decay[i] = max_nan(step[b][i] * rate, float(MIN_LOG2_DECAY));
    }
    first[b] = log2_decay[0], through[b] = log2_decay[0] + log2_decay[1];
  }
  // Each running sum is built from earlier tokens alone, so later ones cannot change its bits.
  UNROLL for (int distance = 1; distance < 32; distance *= 2)
    UNROLL for (int b = 0; b < COUNT; ++b) {
      const float earlier = __shfl_up_sync(~0u, through[b], distance);
      if (lane >= distance) through[b] += earlier;
    }
  UNROLL for (int b = 0; b < COUNT; ++b) {
    const float before = __shfl_up_sync(~0u, through[b], 1), total = __shfl_sync(~0u, through[b], 31);
    const float2 sums = {(lane ? before : 0.f) + first[b], through[b]};
    const float2 since_start = {exp2_fast(sums.x), exp2_fast(sums.y)};
    const float2 until_end = {step[b][0] * exp2_fast(total - sums.x), step[b][1] * exp2_fast(total - sums.y)};
    const float2 write = REVERSE ? since_start : until_end;
    const u32 high = pack(write.x, write.y), low = pack(write.x - unpack(high).x, write.y - unpack(high).y);
    results[b] = {BF16 ? float2{__uint_as_float(high), __uint_as_float(low)} : write, REVERSE ? until_end : since_start,
                  sums, {sums.x - log2_fast(fabsf(step[b][0])), sums.y - log2_fast(fabsf(step[b][1]))}, since_start.y};
  }
}

// ---- The state

struct Written { Fragment rounded, remainder; };  // valuesᵀ ∘ write

// A packed pair of values times their entries of `write`, rounded.
DEVICE u32 weigh(u32 pair, float2 factors) {
  if (!BF16) return pack(unpack(pair).x * factors.x, unpack(pair).y * factors.y);
  return fma_x2(pair, __float_as_uint(factors.x), mul_x2(pair, __float_as_uint(factors.y)));
}

DEVICE void weigh(Written& written, const Fragment& values, const Columns& write) {
  UNROLL for (int i = 0; i < 16; ++i) {
    const float2 factors = write.pairs[i / 2];
    written.rounded[i] = weigh(values[i], factors);
    if (COMPENSATED)
      written.remainder[i] = add_x2(fma_x2(values[i], __float_as_uint(factors.x), neg_x2(written.rounded[i])),
                                    mul_x2(values[i], __float_as_uint(factors.y)));
  }
  fence_operand(written.rounded);
  if (COMPENSATED) fence_operand(written.remainder);
}

DEVICE void decay_state(State& state, float decay) {
  UNROLL for (int n = 0; n < STATE_TILES; ++n) {
    UNROLL for (int i = 0; i < 32; ++i) state[n][i] *= decay;
    fence_operand(state[n]);
  }
}

// Starts state += (valuesᵀ ∘ write) · keys. `keys` is the first of STATE_TILES tiles in shared memory.
DEVICE void start_writing(State& state, const Written& written, u32 keys) {
  UNROLL for (int n = 0; n < STATE_TILES; n += 2)
    UNROLL for (int part = 0; part <= COMPENSATED; ++part) {
      const Fragment& a = part ? written.remainder : written.rounded;
      if (STATE_TILES == 1) wgmma_rs<AS_IS>(state[n], a, keys, true);
      else wgmma_rs_n128(state[n], state[(n + 1) % STATE_TILES], a, keys + n * SMEM_TILE_BYTES);
    }
  wgmma_commit();
}
