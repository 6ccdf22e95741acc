// The loader and the splitter of sweep.cu, which fill the ring.
#pragma once
#include "scan/sm90/fp32/sweep_pipeline.cuh"

// One warp. To TMA a float is two halves, so a tile is two boxes. One beyond the tensor's width keeps what it held: the
// splitter clears it in queries and keys, and in values and the gate it reaches only channels that are never stored.
DEVICE void loader(const Problem& p, const TensorMap& values, const TensorMap& keys, const TensorMap& queries,
                   const TensorMap& gate) {
  Slot ring;
  for_each_item(p, [&](const Item& item) {
    const int row = item.start / max(p.length, 1), group = item.head / (p.heads / p.groups);
    const i64 tokens = p.batch * p.length;
    _Pragma("unroll 1") for (int visit = 0; visit < item.visits; ++visit) {
      const int first = item.first_token(p, visit), live = min(item.end - first, BLOCK);
      const auto load = [&](const TensorMap& from, int head, int column, int width, bool with_decays = false) {
        const Slot slot = ring.take();
        mbarrier_wait(slot.empty_barrier(), slot.phase ^ 1);
        __syncwarp();
        if (elect_one_sync()) UNROLL for (int at = 0; at < 64; at += 32) {
          if (column + at >= width) break;
          mbarrier_expect_tx(slot.landed_barrier(), SMEM_TILE_BYTES);
          const Coordinates box = ragged(2 * (column + at), row, first - row * p.length, live, head);
          tma_load(slot.tile().raw(0, at), from, box, slot.landed_barrier());
        }
        __syncwarp();
        if (with_decays) UNROLL for (int half = 0; half < 2; ++half) {
          const int token = 32 * half + lane_index();
          const float* step = p.decays + head * tokens + first + min(token, live - 1);
          cp_async_4(slot.decays().step + token, step);
          cp_async_4(slot.decays().coarse + token, step + p.heads * tokens);
          cp_async_4(slot.decays().fine + token, step + 2 * p.heads * tokens);
        }
        mbarrier_arrive_after_cp_async(slot.landed_barrier());
      };
      const bool has_output = visit >= item.first_output;
      if (has_output) UNROLL for (int n = 0; n < STATE_TILES; ++n) load(queries, group, 64 * n, p.dstate);
      UNROLL for (int n = 0; n < STATE_TILES; ++n) load(keys, group, 64 * n, p.dstate);
      load(values, item.head, item.first_channel, p.headdim, true);
      if (has_output && p.gated()) load(gate, item.head, item.first_channel, p.headdim);
    }
  });
  cp_async_wait_all();
}

// Half of the warpgroup computes exp(c), and the other half Δ·exp(c[63] - c).
DEVICE void compute_factors(Decays& d, bool reverse) {
  const int token = threadIdx.x % BLOCK, last = BLOCK - 1;
  if (threadIdx.x % 128 < BLOCK) {
    const float since_start = exp2_fast(d.coarse[token] + d.fine[token]);
    (reverse ? d.write : d.read)[token] = since_start;
    if (token == last) d.decay = since_start;
  } else {
    const float remaining = (d.coarse[last] - d.coarse[token]) + (d.fine[last] - d.fine[token]);
    (reverse ? d.read : d.write)[token] = d.step[token] * exp2_fast(remaining);
  }
}

template <class Work>
DEVICE void pass_on(Slot slot, Work work) {
  mbarrier_wait(slot.landed_barrier(), slot.phase);
  work(slot);
  mbarrier_arrive_unfenced(slot.full_barrier());
}

// Splits queries and keys. Values and the gate stay raw, so wgmma never reads them and they need no proxy fence.
DEVICE void splitter(const Problem& p) {
  Slot ring;
  for_each_item(p, [&](const Item& item) {
    _Pragma("unroll 1") for (int visit = 0; visit < item.visits; ++visit) {
      const bool has_output = visit >= item.first_output;
      _Pragma("unroll 1") for (int n = 0; n < (1 + has_output) * STATE_TILES; ++n) {
        const Slot slot = ring.take();
        mbarrier_wait(slot.landed_barrier(), slot.phase);
        slot.tile().split_in_place(padded(p.dstate) - n % STATE_TILES * 64);
        mbarrier_arrive(slot.full_barrier());
      }
      pass_on(ring.take(), [&](Slot slot) { compute_factors(slot.decays(), p.reverse()); });
      if (has_output && p.gated()) pass_on(ring.take(), [](Slot) {});
    }
  });
}
