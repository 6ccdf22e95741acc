// Sizes and activations that the scan and the stream step share. Constants in capitals that no header defines are
// macros from the operation's routes.py.
#pragma once
#include "common/dtypes.cuh"
#include "ptx/wgmma.cuh"

constexpr int BLOCK = 64;  // tokens that the state advances by in one step
constexpr float LOG2_E = 1.4426950408889634f;

// A "P block" is the BLOCK_P channels of a head that a warpgroup takes at once.
static_assert(BLOCK_P == 64, "a P block fills the 64 rows of a wgmma");

extern __shared__ __align__(1024) unsigned char shared[];

// The width of an operand's rows in memory. The host pads them with zeros to a multiple of 16 bytes.
DEVICE int padded(int width) { return (width + 7) / 8 * 8; }

// A vector's entries at the two columns of a fragment's pair.
DEVICE float2 pair_at(const float* vector, int i) {
  return *reinterpret_cast<const float2*>(vector + column_of_pair(i));
}

// Computing log(1 + e) directly would lose a small e, so this sums the series of 2·atanh(e / (2 + e)) instead.
DEVICE float softplus(float value) {
  const float e = exp2_fast(-LOG2_E * fabsf(value));
  const float s = e * reciprocal_fast(2.f + e);
  float series = 0.f;
  UNROLL for (int odd = 15; odd > 0; odd -= 2) series = fmaf(series, s * s, 2.f / odd);
  return fmaf(series, s, value > 0.f ? value : 0.f);
}

DEVICE float sigmoid(float value) { return reciprocal_fast(1.f + exp2_fast(-LOG2_E * value)); }
DEVICE float silu(float value) { return value * sigmoid(value); }
