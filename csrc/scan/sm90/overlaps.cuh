// ⟨h, dh⟩ for each chunk and head, which scan/pairs_kernel.py describes. It only streams memory, so the spare warps of
// pairs.cu compute it while the consumers, which leave the memory half idle, do their arithmetic.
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
      if (const int at = first + 32 * i + lane; at < count) a[i] = __ldcs(left + at), b[i] = __ldcs(right + at);
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      mma_m16n8k16(top, {a[i].x, a[i].z, a[i].y, a[i].w}, {b[i].x, b[i].y});
      mma_m16n8k16(bottom, {a[i].x, a[i].z, a[i].y, a[i].w}, {b[i].z, b[i].w});
    }
  }
  float sum = lane % 4 != lane / 8 ? 0.f : lane / 4 % 2 ? top[1] + bottom[3] : top[0] + bottom[2];
  UNROLL for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// Takes the share of warp number `warp` of `warps`.
DEVICE void compute_overlaps(float* overlaps, const Boundaries& from, const Shape& shape, u32 warp, u32 warps) {
  const int vectors = padded(shape.headdim) * (padded(shape.dstate) / 8);
  _Pragma("unroll 1") for (u64 item = warp; item < u64(shape.chunk_numbers()) * shape.heads; item += warps) {
    const Chunk chunk = shape.chunk(item / shape.heads);
    const bool opens = chunk.first == chunk.span.start, closes = chunk.end == chunk.span.end;
    const int before = opens ? chunk.span.initial_slot : checkpoint_slot(chunk.first);
    const int after = closes ? chunk.span.final_slot : checkpoint_slot(chunk.end), head = item % shape.heads;
    const uint4 *const h = opens ? from.initial : from.states, *const dh = closes ? from.d_final : from.d_states;
    if (chunk.first == chunk.end || !h || !dh || before < 0 || after < 0) continue;
    float* const to = overlaps + (before + (opens ? (shape.tokens() + CHUNK - 1) / CHUNK : 0)) * shape.heads + head;
    const float sum = dot_of_warp(h + (i64(before) * shape.heads + head) * vectors,
                                  dh + (i64(after) * shape.heads + head) * vectors, vectors);
    if (lane_index() == 0) *to = sum;
  }
}
