// The exact decode step for Hopper: stream/step.cuh, with the arithmetic of scan/sm90/sweep.cu.
#include "ptx/tma.cuh"
#include "stream/sm90/output.cuh"

DEVICE void sync_tiles() { sync_block(); }

DEVICE void prefetch_ring(const u16* values, u32 value_bytes, const u16* keys, u32 key_bytes) {
  if (lane_index() == 0) tma_prefetch_l2(values, value_bytes), tma_prefetch_l2(keys, key_bytes);
}

template <class Steps>
DEVICE void store_decays(Decays& to, const Steps& steps, const LaneInputs& inputs) {
  LaneDecays decays[1];
  compute_decays(decays, steps, {inputs});
  decays[0].store(to);
}

// Takes the state through the block that is in shared memory, and rounds it. If the block `closes`, it is stored too.
DEVICE void advance(RoundedState& rounded, const StoredState& stored, bool is_zero, bool closes) {
  const Stage stage;
  Fragment values;
  Written written;
  ldmatrix_trans(values, stage.values());
  weigh(written, values, Columns(stage.decays().write, Offsets()));
  rounded.round(Stage::KEYS_AT, [&](Accumulator& tile, int n) {
    if (!is_zero) stored.load(tile, n);
    UNROLL for (int i = 0; i < 32; ++i) tile[i] *= stage.decays().decay;
    fence_operand(tile);
    wgmma_fence();
    wgmma_rs<AS_IS>(tile, written.rounded, stage.keys(n), true);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(tile);
    if (closes) stored.store(tile, n);
  });
  sync_block();  // the next block may now be copied in
}

#define KERNEL ssd_step_hopper
#include "stream/step.cuh"
