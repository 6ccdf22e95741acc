// The `feed` warp group of scan_sweep.cu: copies in and out, and each block's decays.
#pragma once
#include "scan_sweep_stage.cuh"

// A lane works on tokens 2·lane and 2·lane + 1.
struct LaneInputs { Raw dt[2], A, bias; };

DEVICE LaneInputs request_steps(const Problem& p, int row, int token, int live, int head) {
  const auto dt = [&](int i) {
    const i64 at = row * p.dt_row + (token + min(2 * lane_index() + i, live - 1)) * p.dt_token + head * p.dt_head;
    return Raw(p.dt, kind_of(p.flags, DT_KIND), at);
  };
  return {{dt(0), dt(1)}, Raw(p.A, kind_of(p.flags, A_KIND), head), Raw(p.bias, kind_of(p.flags, BIAS_KIND), head)};
}

DEVICE void work_out_decays(Decays& decays, const Problem& p, const LaneInputs& inputs, int live) {
  const int lane = lane_index();
  const float rate = inputs.A.value() * LOG2_E;
  float step[2], log2_decay[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    float value = inputs.dt[i].value() + inputs.bias.value();
    if (p.flags & SOFTPLUS) value = softplus(value);
    value = value < p.dt_min ? p.dt_min : value > p.dt_max ? p.dt_max : value;
    step[i] = 2 * lane + i < live ? value : 0.f;
    log2_decay[i] = step[i] * rate < float(MIN_LOG2_DECAY) ? float(MIN_LOG2_DECAY) : step[i] * rate;
  }
  // Each running sum is built from earlier tokens alone, so later ones cannot change its bits.
  float through = log2_decay[0] + log2_decay[1];
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(~0u, through, distance);
    if (lane >= distance) through += earlier;
  }
  const float before = __shfl_up_sync(~0u, through, 1), total = __shfl_sync(~0u, through, 31);
  const float2 sums = {(lane ? before : 0.f) + log2_decay[0], through};
  const float2 since_start = {exp2_fast(sums.x), exp2_fast(sums.y)};
  const float2 until_end = {step[0] * exp2_fast(total - sums.x), step[1] * exp2_fast(total - sums.y)};
  const auto put = [&](float* vector, float2 pair) { reinterpret_cast<float2*>(vector)[lane] = pair; };
  put(decays.as_later, sums);
  put(decays.as_earlier, {sums.x - log2_fast(fabsf(step[0])), sums.y - log2_fast(fabsf(step[1]))});
  put(decays.read, REVERSE ? until_end : since_start);
  put(decays.write, REVERSE ? since_start : until_end);
}

DEVICE void feed(const Problem& p, const Maps& maps) {
  if (warp_in_group() >= STAGES) return;
  const bool leader = lane_index() == 0, gated = MODE == 0 && p.flags & GATED;
  Stage stage{u32(warp_in_group())};
  Coordinates owed;  // where the output of this stage's last use belongs
  bool owes = false;
  const auto retire_last_use = [&] {
    if (stage.use() == 0) return;
    barrier_wait(stage.is_done(), stage.use() - 1);
    if (owes && leader) store_panel(stage.out(), maps.out, owed);
  };

  u32 first_turn = 0;
  for_each_item(p, [&](const Item& item) {
    const int row = item.span.start / max(p.length, 1), group = item.head / (p.heads / p.groups);
    for (; int(stage.turn - first_turn) < item.visits; stage.turn += STAGES) {
      const int visit = stage.turn - first_turn, first = item.first_token(visit);
      const int token = first - row * p.length, live = min(BLOCK, item.span.end - first);
      const LaneInputs inputs = request_steps(p, row, token, live, item.head);  // they arrive during the wait
      retire_last_use();
      owed = ragged(item.channel, row, token, live, item.head);
      owes = HAS_OUTPUT && visit >= item.first_output;
      if (leader) {
        barrier_expect_bytes(stage.is_fed(), (1 + PANELS + (owes ? PANELS + gated : 0)) * PANEL);
        load_panel(stage.values(), maps.values, owed, stage.is_fed());
        UNROLL for (int n = 0; n < PANELS; ++n) {
          const Coordinates at = ragged(64 * n, row, token, live, group);
          load_panel(stage.keys(n), maps.keys, at, stage.is_fed());
          if (owes) load_panel(stage.queries(n), maps.queries, at, stage.is_fed());
        }
      }
      __syncwarp();
      work_out_decays(stage.decays(), p, inputs, live);
      if (HAS_OUTPUT && leader) {
        wait_for_stores();
        if (gated && owes) load_panel(stage.out(), maps.gate, owed, stage.is_fed());
      }
      barrier_arrive(stage.is_fed());
    }
    first_turn += item.visits;
  });
  retire_last_use();
  wait_for_stores();
}
