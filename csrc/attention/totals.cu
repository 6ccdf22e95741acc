// Adds, in order, the float32 shares of dk or dv that backward.cu leaves for the squads of a large group of heads.
// A thread takes four channels of one key head of one token.
#include "ptx/math.cuh"
#include "ptx/mbarrier.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_totals(const float4* shares, uint2* gradient, i64 vectors, int squads) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= vectors) return;
  float4 sum{};
  _Pragma("unroll 4") for (int squad = 0; squad < squads; ++squad) {
    const float4 share = __ldcs(shares + squad * vectors + at);
    sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
  }
  gradient[at] = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
}
