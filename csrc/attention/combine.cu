// Joins the pieces that forward.cu has left, with the arithmetic by which it joins them itself. A warp takes one head
// of one query. On Hopper it is a dependent launch, and finds its sequence while forward.cu still runs.
#include "attention/sequences.cuh"
#include "ptx/griddepcontrol.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/math.cuh"
#include "ptx/warp.cuh"

constexpr int VECTORS = 2;  // of four channels, in each lane
constexpr int BATCH = 8;    // pieces whose loads are in flight together

extern "C" __global__ void __launch_bounds__(THREADS) attention_combine(
    u16* out, i64 out_row, i64 out_token, i64 out_head, float* lse, const float* partial_sums,
    const float* partial_totals, int pieces, int rows, SEQUENCES_PARAMETERS) {
  const Sequences all{SEQUENCES_ARGUMENTS};
  const u32 index = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (index >= rows) return;
  const int head = index % heads, token = index / heads % queries, row = index / heads / queries;
  const int sequence = all.are_packed() ? all.holder_of(token) : row;
  const Range own = all.queries_of(sequence), keys = all.keys_of(sequence);
  const int position = keys.count - own.count + token - own.start;
  const int low = max(position - behind, 0), high = min(position + 1 + ahead, keys.count);
  const int end = low < high ? (high - 1) / PIECE + 1 : 0;
  const auto channel = [](int vector) { return 128 * vector + 4 * lane_index(); };
#if __CUDA_ARCH__ == 900
  griddepcontrol_wait();
#endif

  float peak = LOWEST, total = 0.f, sums[VECTORS][4] = {};
  for (int first = low / PIECE; first < end; first += BATCH) {
    float2 totals[BATCH];
    float4 open[BATCH][VECTORS] = {};
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int at = index * pieces + min(first + i, end - 1);
      totals[i] = __ldcg(reinterpret_cast<const float2*>(partial_totals) + at);
      const float4* vectors = reinterpret_cast<const float4*>(partial_sums + at * width) + lane_index();
      UNROLL for (int j = 0; j < VECTORS; ++j)
        if (channel(j) < width) open[i][j] = __ldcg(vectors + 32 * j);
    }
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (first + i >= end) break;
      const float joint = fmaxf(peak, totals[i].x);
      const float kept = exp2_fast(peak - joint), share = exp2_fast(totals[i].x - joint);
      peak = joint, total = fmaf(totals[i].y, share, total * kept);
      UNROLL for (int j = 0; j < VECTORS; ++j) {
        const float terms[4] = {open[i][j].x, open[i][j].y, open[i][j].z, open[i][j].w};
        UNROLL for (int c = 0; c < 4; ++c) sums[j][c] = fmaf(terms[c], share, sums[j][c] * kept);
      }
    }
  }

  total = total == 0.f ? 1.f : total;
  const float factor = reciprocal_fast(total);
  u32 rounded[2 * VECTORS], noted = 0;
  UNROLL for (int i = 0; i < 2 * VECTORS; ++i) {
    rounded[i] = pack(fmaf(sums[i / 2][i % 2 * 2], factor, 0.f), fmaf(sums[i / 2][i % 2 * 2 + 1], factor, 0.f));
    noted = fma_x2(rounded[i], 0, noted);
  }
  if (__any_sync(~0u, noted)) UNROLL for (u32& pair : rounded) pair = 0x7fff7fff;
  if (lse && lane_index() == 0) lse[(row * heads + head) * queries + token] = peak + log2_fast(total);
  UNROLL for (int j = 0; j < VECTORS; ++j) {
    u16* const to = out + row * out_row + token * out_token + head * out_head + channel(j);
    if (channel(j) < width) *reinterpret_cast<uint2*>(to) = {rounded[2 * j], rounded[2 * j + 1]};
  }
}
