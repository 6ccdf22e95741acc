// The gradients of dt, A, dt_bias and a per-head D, on Hopper. The equations and buffers are those of
// scan/finish_kernel.py.
#include "scan/sm90/head_warps.cuh"

constexpr int TILES = CHUNK / BLOCK;

// One end of a chunk. At a span's edge the state is in a slot of the caller's, and else it is a checkpoint.
struct Boundary {
  bool at_edge, exists;
  int slot;
  DEVICE Boundary(int token, int edge, int edge_slot, const void* edge_states)
      : at_edge(token == edge), exists(!at_edge || (edge_states && edge_slot >= 0)),
        slot(at_edge ? edge_slot : checkpoint_slot(token)) {}

  // Only fp16 has scales.
  DEVICE float scale(const float* of_checkpoints, const float* of_edges, int heads, int head) const {
    const float* const scales = at_edge ? of_edges : of_checkpoints;
    return exists && scales ? __ldg(scales + i64(slot) * heads + head) : 1.f;
  }
};

// Adds a plane of the workspace to runs [first, end) of `sums`. `from` is this lane's first element.
DEVICE void add_plane(Runs& sums, const float* from, const HeadChunk& chunk, bool exists = true, int first = 0,
                      int end = RUNS) {
  UNROLL for (int run = first; run < end; ++run) sums[run] += exists && chunk.has(run) ? __ldg(from + 32 * run) : 0.f;
}

// Gives each token the value of the one before it, and the first 0.
DEVICE void delay(Runs& values) {
  UNROLL for (int run = RUNS - 1; run >= 0; --run) {
    const float offered = lane_index() < 31 ? values[run] : run > 0 ? values[max(run - 1, 0)] : 0.f;
    values[run] = __shfl_sync(~0u, offered, lane_index() + 31);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) ssd_finish_hopper(
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    const void* initial, const void* d_final,
    const float* states_scale, const float* initial_scale, const float* d_states_scale, const float* d_final_scale,
    const float* decays, const float* self_scores, const float* sums, const float* crossings, const float* overlaps,
    float* totals, void* d_dt, const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate,
    int slices, int planes, int flags) {
  const Steps steps{dt, A, bias, dt_row, dt_token, dt_head, dt_min, dt_max, flags};
  const HeadWarps warps{steps, spans, batch, length, heads};
  const int head = warps.head, parts = (headdim + BLOCK_P - 1) / BLOCK_P;
  const i64 tokens = batch * length, chunks = (tokens + CHUNK - 1) / CHUNK;
  float shares[3] = {};  // of dA, d(dt_bias) and dD
  warps.for_each_chunk([&](const HeadChunk& chunk) {
    const Span& span = chunk.span;
    const Boundary before(chunk.first, span.start, span.initial_slot, initial);
    const Boundary after(chunk.first + chunk.count, span.end, span.final_slot, d_final);
    const int token = chunk.first + lane_index();
    LazyLoad requests[RUNS];
    warps.request_dt(requests, chunk);

    // The loads below come in several waves, for want of registers. After this they wait only for L2.
    const auto prefetch = [&](const float* first, int count) {
      for (int plane = lane_index() / RUNS; plane < count; plane += 32 / RUNS)
        prefetch_l2(first + plane * tokens + chunk.first + min(lane_index() % RUNS * 32, chunk.count - 1));
    };
    prefetch(sums + head * parts * (TILES + 2) * tokens, parts * (TILES + 2));
    UNROLL for (int side = 0; side < 2; ++side)
      prefetch(crossings + i64(side * heads + head) * parts * slices * tokens, parts * slices);

    const float* const last = decays + (heads + head) * tokens + chunk.first + chunk.count - 1;
    const float log2_whole = __ldg(last) + (planes == 3 ? __ldg(last + heads * tokens) : 0.f);
    const float scale_before = before.scale(states_scale, initial_scale, heads, head);
    const float scale_after = after.scale(d_states_scale, d_final_scale, heads, head);
    const i64 overlap_row = before.slot + (before.at_edge ? chunks : 0);
    const float overlap = before.exists && after.exists ? __ldg(overlaps + overlap_row * heads + head) : 0.f;

    Runs step = {}, self_score = {}, rows = {}, columns = {}, diagonal = {}, entering = {}, leaving = {};
    add_plane(step, decays + head * tokens + token, chunk);
    _Pragma("unroll 1") for (int part = head * parts; part < (head + 1) * parts; ++part) {
      const float* const from = sums + part * tokens * (TILES + 2) + token;
      UNROLL for (int tile = 0; tile <= TILES; ++tile) {
        add_plane(rows, from + tile * tokens, chunk, true, 2 * tile, RUNS);
        add_plane(columns, from + tile * tokens, chunk, BLOCK * (tile - 1) < chunk.count, 0, 2 * tile);
      }
      add_plane(diagonal, from + (TILES + 1) * tokens, chunk);
    }
    add_plane(self_score, self_scores + head / (heads / groups) * tokens + token, chunk);
    _Pragma("unroll 1") for (int part = head * parts * slices; part < (head + 1) * parts * slices; ++part) {
      add_plane(entering, crossings + part * tokens + token, chunk, before.exists);
      add_plane(leaving, crossings + (i64(heads) * parts * slices + part) * tokens + token, chunk, after.exists);
    }

    Runs direct, later, earlier, raw;
    UNROLL for (int run = 0; run < RUNS; ++run) {
      direct[run] = columns[run] + diagonal[run] * self_score[run] + leaving[run];
      later[run] = (rows[run] - step[run] * columns[run]) + entering[run];
      earlier[run] = leaving[run] * step[run];
      shares[2] += diagonal[run];
    }
    delay(earlier);
    accumulate<true>(later), accumulate(earlier);
    const float straddling = (exp2_fast(log2_whole) * scale_before) * (overlap * scale_after), rate = warps.rate();
    warps.receive_dt(raw, requests);
    UNROLL for (int run = 0; run < RUNS; ++run) {
      // Where the decay is 0, so is this gradient. What was computed is rounding, which A·Δ would magnify.
      const bool decays_all = step[run] * (rate * LOG2_E) <= float(MIN_LOG2_DECAY);
      const float d_log_decay = chunk.has(run) && !decays_all ? later[run] + earlier[run] + straddling : 0.f;
      const float unclamped = warps.activated(raw[run]), slope = flags & SOFTPLUS ? sigmoid(raw[run]) : 1.f;
      // The slope meets A first: where it is 0, a steep A times the decay's gradient may overflow.
      const float d_step = direct[run] * slope + (rate * slope) * d_log_decay;
      const float d_raw = !chunk.has(run) || unclamped < dt_min || unclamped > dt_max ? 0.f : d_step;
      warps.tile()[threadIdx.x / 32][32 * run + lane_index()] = d_raw;
      shares[0] += step[run] * d_log_decay, shares[1] += d_raw;
    }
    sync_block_unfenced();
    // A thread reads the elements that it alone writes for the next chunk.
    warps.for_each_transposed([&](int, int t, int of) {
      if (t < chunk.count && warps.first_head + of < heads)
        store_any(d_dt, dtype_code(flags, DT_DTYPE), i64(chunk.first + t) * heads + warps.first_head + of,
                  warps.tile()[of][t]);
    });
  });
  UNROLL for (int which = 0; which < 3; ++which) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2)
      shares[which] += __shfl_xor_sync(~0u, shares[which], distance);
    if (warps.exists && lane_index() == 0) totals[(which * heads + head) * chunks + warps.number] = shares[which];
  }
}
