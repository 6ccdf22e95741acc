// ⟨h, dh⟩ for each chunk and head, which scan/pairs_kernel.py describes. It only streams memory, so the spare warps of
// pairs.cu compute it.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"
#include "scan/sm90/chunks.cuh"

struct Boundaries { const uint4 *states, *initial, *d_states, *d_final; };

// Returns the dot product of `count` vectors to the whole warp. It is the trace of a product on the tensor cores, which
// takes a tenth of the instructions that widening each element would.
DEVICE float dot_of_warp(const uint4* left, const uint4* right, int count) {
  constexpr int IN_FLIGHT = 4;
  const int lane = lane_index();
  if (lane == 0) tma_prefetch_l2(left, 16 * min(count, 2048)), tma_prefetch_l2(right, 16 * min(count, 2048));
  float top[4] = {}, bottom[4] = {};
  _Pragma("unroll 1") for (int first = 0; first < count; first += 32 * IN_FLIGHT) {
    uint4 a[IN_FLIGHT] = {}, b[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int at = first + 32 * i + lane; at < count) a[i] = __ldcg(left + at), b[i] = __ldcg(right + at);
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      mma_m16n8k16(top, {a[i].x, a[i].z, a[i].y, a[i].w}, {b[i].x, b[i].y});
      mma_m16n8k16(bottom, {a[i].x, a[i].z, a[i].y, a[i].w}, {b[i].z, b[i].w});
    }
  }
  float sum = lane % 4 != lane / 8 ? 0.f : lane / 4 % 2 ? top[1] + bottom[3] : top[0] + bottom[2];
  UNROLL for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// The states at the two ends of a chunk.
struct Overlap {
  bool opens;
  int before, after;  // their slots
  const uint4 *h, *dh;

  DEVICE Overlap(const Boundaries& from, const Chunk& chunk) : opens(chunk.first == chunk.span.start) {
    const bool closes = chunk.end == chunk.span.end;
    before = opens ? chunk.span.initial_slot : checkpoint_slot(chunk.first);
    after = closes ? chunk.span.final_slot : checkpoint_slot(chunk.end);
    h = opens ? from.initial : from.states, dh = closes ? from.d_final : from.d_states;
  }

  DEVICE bool exists() const { return h && dh && before >= 0 && after >= 0; }

  DEVICE void compute(float* overlaps, const Shape& shape, int head) const {
    const int vectors = padded(shape.headdim) * (padded(shape.dstate) / 8);
    const float sum = dot_of_warp(h + (i64(before) * shape.heads + head) * vectors,
                                  dh + (i64(after) * shape.heads + head) * vectors, vectors);
    const i64 row = before + (opens ? (shape.tokens() + CHUNK - 1) / CHUNK : 0);
    if (lane_index() == 0) overlaps[row * shape.heads + head] = sum;
  }
};
