// Step sizes and running sums of log decays, on Hopper. The equations and buffers are those of scan/decay_kernel.py.
#include "scan/sm90/head_warps.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) ssd_decay_hopper(
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    float* decays, const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate,
    int planes, int period, int flags) {
  const Steps steps{dt, A, bias, dt_row, dt_token, dt_head, dt_min, dt_max, flags};
  const HeadWarps warps{steps, spans, batch, length, heads};
  const i64 tokens = batch * length, plane = heads * tokens;
  warps.for_each_chunk([&](const HeadChunk& chunk) {
    LazyLoad requests[RUNS];
    Runs step, coarse, fine;
    warps.request_dt(requests, chunk);
    warps.receive_dt(step, requests);
    UNROLL for (int run = 0; run < RUNS; ++run) {
      step[run] = chunk.has(run) ? min_nan(max_nan(warps.activated(step[run]), dt_min), dt_max) : 0.f;
      const float log2_decay = max_nan(step[run] * (warps.rate() * LOG2_E), float(MIN_LOG2_DECAY));
      coarse[run] = rintf(log2_decay * 64.f) * (1.f / 64.f), fine[run] = log2_decay - coarse[run];
    }
    accumulate(coarse, period / 32), accumulate(fine, period / 32);
    float* const to = decays + warps.head * tokens + chunk.first + lane_index();
    UNROLL for (int run = 0; run < RUNS; ++run) {
      if (!warps.exists || !chunk.has(run)) continue;
      to[32 * run] = step[run];
      to[plane + 32 * run] = planes == 3 ? coarse[run] : coarse[run] + fine[run];
      if (planes == 3) to[2 * plane + 32 * run] = fine[run];
    }
    sync_block_unfenced();
  });
}
