// The producer warps of sweep.cu. Each serves one stage: it issues the TMA loads and stores, and computes the decays.
#pragma once
#include "scan/sm90/sweep_pipeline.cuh"

struct Producer {
  const Problem& p;
  const Maps& maps;
  Stage stage;
  u32 first_iteration = 0;  // of the visits being served
  Item item;
  LazyLoad A[CHAINS], bias[CHAINS];
  // Lane c stores the output of chain c. These say whether it has one in this stage, and where that belongs.
  bool has_output = false;
  Coordinates out_at;

  DEVICE Tokens tokens_of(int visit) const { return item.tokens_of(visit, p.length); }

  DEVICE Coordinates chain_at(bool second, Tokens tokens) const {
    return ragged(second ? item.channel[1] : item.channel[0], item.row, tokens.first, tokens.live,
                  second ? item.head[1] : item.head[0]);
  }

  // Requests each chain's dt, for BLOCKS visits.
  template <int BLOCKS>
  DEVICE void request(LazyLoad (&dt)[CHAINS * BLOCKS][2], int visit) const {
    UNROLL for (int i = 0; i < CHAINS * BLOCKS; ++i)
      request_dt(dt[i], p, item.row, item.head[i / BLOCKS], tokens_of(visit + i % BLOCKS));
  }

  // These load one half of the stage: the chains' tiles of `map`, or the group's.
  DEVICE void load_chains(int half, const TensorMap& map, Tokens tokens) const {
    UNROLL for (int chain = 0; chain < CHAINS; ++chain)
      if (chain == 0 || chain < item.chains)
        tma_load(stage.values(chain, half), map, chain_at(chain, tokens), stage.full_barrier());
  }

  DEVICE void load_group(int half, const TensorMap& map, Tokens tokens) const {
    UNROLL for (int n = 0; n < STATE_TILES; ++n)
      if (n == 0 || 64 * n < p.dstate)
        tma_load(stage.keys(half) + n * SMEM_TILE_BYTES, map,
                 ragged(64 * n, item.row, tokens.first, tokens.live, item.group), stage.full_barrier());
  }

  DEVICE void wait_until_free() const { mbarrier_wait(stage.empty_barrier(), stage.phase() - 1); }

  DEVICE void store_output() {
    if (HAS_OUTPUT && has_output) tma_store(stage.out(lane_index()), maps.out, out_at);
    has_output = false;
    __syncwarp();
  }

  DEVICE void wait_for_stores() const {
    if (HAS_OUTPUT) tma_store_wait();
    __syncwarp();
  }

  // Fills this warp's stages for visits [first, end): one to a stage if they have OUTPUT, and else two.
  template <bool OUTPUT>
  DEVICE void serve(int first, int end) {
    constexpr int BLOCKS = OUTPUT ? 1 : 2;
    const bool gated = OUTPUT && MODE == FORWARD_SWEEP && p.flags & GATED;
    int visit = first + BLOCKS * int(stage.iteration - first_iteration);
    first_iteration += (end - first) / BLOCKS;
    LazyLoad dt[CHAINS * BLOCKS][2];
    if (visit < end) request<BLOCKS>(dt, visit);
    _Pragma("unroll 1") for (; visit < end; visit += BLOCKS * STAGES, stage.iteration += STAGES) {
      const auto load = [&] {
        wait_until_free();
        if (!OUTPUT) store_output(), wait_for_stores();
        if (elect_one_sync()) {
          const int tiles = 2 * ((p.dstate + 63) / 64) + item.chains * (1 + (!OUTPUT || gated));
          mbarrier_expect_tx(stage.full_barrier(), tiles * SMEM_TILE_BYTES);
          UNROLL for (int half = 0; half < BLOCKS; ++half) {
            load_chains(half, maps.values, tokens_of(visit + half));
            load_group(half, maps.keys, tokens_of(visit + half));
          }
          if (OUTPUT) load_group(1, maps.queries, tokens_of(visit));
        }
        __syncwarp();
        if (OUTPUT) store_output();  // the loads do not touch it
      };
      // The decays are computed while the tiles load if the stage is free already, and else while it is not.
      // When the kernel starts, the first stage's tiles go ahead of the others', since all work waits for them.
      const bool is_free = stage.phase() ? mbarrier_test(stage.empty_barrier(), stage.phase() - 1) : stage.index() == 0;
      if (is_free) load();
      __syncwarp();
      LaneInputs inputs[CHAINS * BLOCKS];
      UNROLL for (int i = 0; i < CHAINS * BLOCKS; ++i) {
        const float shift = bias[i / BLOCKS].value();
        inputs[i] = {{dt[i][0].value() + shift, dt[i][1].value() + shift}, A[i / BLOCKS].value(),
                     tokens_of(visit + i % BLOCKS).live};
      }
      request<BLOCKS>(dt, min(visit + BLOCKS * STAGES, end - BLOCKS));
      LaneDecays decays[CHAINS * BLOCKS];
      compute_decays(decays, p, inputs);
      if (!is_free) load();
      UNROLL for (int i = 0; i < CHAINS * BLOCKS; ++i) {
        if (OUTPUT) decays[i].store(stage.decays(i));
        else decays[i].store(stage.factors(i / BLOCKS, i % BLOCKS));
      }
      if (OUTPUT) {
        has_output = lane_index() < item.chains, out_at = chain_at(lane_index(), tokens_of(visit));
        wait_for_stores();
        if (gated && elect_one_sync()) load_chains(1, maps.gate, tokens_of(visit));
      }
      // No fence is needed: this warp wrote only the decays, which neither TMA nor wgmma touches.
      mbarrier_arrive_unfenced(stage.full_barrier());
    }
  }

  DEVICE void run() {
    for_each_item([&](const Item& queued) {
      item = queued;
      UNROLL for (int chain = 0; chain < CHAINS; ++chain) {
        A[chain] = LazyLoad(p.A, dtype_code(p.flags, A_DTYPE), item.head[chain]);
        bias[chain] = LazyLoad(p.bias, dtype_code(p.flags, BIAS_DTYPE), item.head[chain]);
      }
      serve<false>(0, queued.prefix);
      if (HAS_OUTPUT) serve<true>(queued.first_output, queued.visits);
    });
    wait_until_free();
    store_output();
    wait_for_stores();
  }
};
