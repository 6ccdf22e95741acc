// Gives the segments of a sweep their first states, in a call with so few chains that SMs would be idle.
//
// A state's columns do not depend on each other, so a thread block takes only 64 columns of one chain, and runs far
// ahead of the sweep. It takes the steps that the sweep would, so the bits are the same. One warpgroup does nothing but
// the serial steps. Each other warp owns a stage: it loads a block, and multiplies its values by `write` in place.
#include "ptx/griddepcontrol.cuh"
#include "scan/sm90/handoff.cuh"
#include "scan/sm90/sweep_state_io.cuh"

constexpr u32 BARRIERS_AT = STAGES * 2 * SMEM_TILE_BYTES;
static_assert(STATE_TILES == 1 && THREADS == 128 + 32 * STAGES, "one consumer, and a warp for each stage");
static_assert(BARRIERS_AT + 32 * STAGES <= SHARED_BYTES, "the route declares too little shared memory");

struct Stage {
  u32 index = 0, phase = 0;
  DEVICE u32 values() const { return shared_address(shared) + index * 2 * SMEM_TILE_BYTES; }
  DEVICE u32 keys() const { return values() + SMEM_TILE_BYTES; }
  DEVICE u32 loaded_barrier() const { return shared_address(shared) + BARRIERS_AT + 32 * index; }
  DEVICE u32 full_barrier() const { return loaded_barrier() + 8; }
  DEVICE u32 empty_barrier() const { return loaded_barrier() + 16; }
  DEVICE float& decay() const { return *reinterpret_cast<float*>(shared + BARRIERS_AT + 32 * index + 24); }
  DEVICE Stage next() const { return index + 1 == STAGES ? Stage{0, phase + 1} : Stage{index + 1, phase}; }
};

// Each lane takes the rows of its own two tokens. It starts at a vector of its own, which avoids bank conflicts.
DEVICE void weigh_in_place(const Stage& stage, float2 write) {
  UNROLL for (int token = 0; token < 2; ++token) {
    const u32 select = token ? 0x3232 : 0x1010;
    const auto twice = [&](float pair) { return __uint_as_float(__byte_perm(__float_as_uint(pair), 0, select)); };
    const float factor = token ? write.y : write.x;
    const float2 factors = BF16 ? float2{twice(write.x), twice(write.y)} : float2{factor, factor};
    uint4* const values = reinterpret_cast<uint4*>(shared + stage.index * 2 * SMEM_TILE_BYTES);
    uint4* const row = values + 16 * lane_index() + 8 * token;
    uint4 vectors[8];
    UNROLL for (int i = 0; i < 8; ++i) vectors[i] = row[i ^ lane_index() % 8];
    UNROLL for (int i = 0; i < 8; ++i) {
      const uint4 v = vectors[i];
      row[i ^ lane_index() % 8] = {weigh(v.x, factors), weigh(v.y, factors), weigh(v.z, factors), weigh(v.w, factors)};
    }
  }
}

DEVICE void produce(const Problem& p, const Item& item, int tile, const TensorMap& values, const TensorMap& keys,
                    Stage stage) {
  const LazyLoad A(p.A, dtype_code(p.flags, A_DTYPE), item.head[0]);
  const LazyLoad bias(p.bias, dtype_code(p.flags, BIAS_DTYPE), item.head[0]);
  const auto tokens_of = [&](int visit) { return item.tokens_of(min(visit, item.prefix - 1), p.length); };
  LazyLoad dt[2];
  request_dt(dt, p, item.row, item.head[0], tokens_of(stage.index));
  _Pragma("unroll 1") for (int visit = stage.index; visit < item.prefix; visit += STAGES, ++stage.phase) {
    const Tokens tokens = tokens_of(visit), later = tokens_of(visit + STAGES);
    const auto at = [&](int column, int head, Tokens of) { return ragged(column, item.row, of.first, of.live, head); };
    mbarrier_wait(stage.empty_barrier(), stage.phase - 1);
    if (elect_one_sync()) {
      mbarrier_arrive_expect_tx(stage.loaded_barrier(), 2 * SMEM_TILE_BYTES);
      tma_load(stage.values(), values, at(item.channel[0], item.head[0], tokens), stage.loaded_barrier());
      tma_load(stage.keys(), keys, at(64 * tile, item.group, tokens), stage.loaded_barrier());
      tma_prefetch_l2(values, at(item.channel[0], item.head[0], later));
      tma_prefetch_l2(keys, at(64 * tile, item.group, later));
    }
    __syncwarp();
    const float shift = bias.value();
    const LaneInputs inputs[] = {{{dt[0].value() + shift, dt[1].value() + shift}, A.value(), tokens.live}};
    request_dt(dt, p, item.row, item.head[0], later);
    LaneDecays decays[1];
    compute_decays(decays, p, inputs);
    if (lane_index() == 31) stage.decay() = decays[0].decay;
    mbarrier_wait(stage.loaded_barrier(), stage.phase);
    weigh_in_place(stage, decays[0].write);
    mbarrier_arrive(stage.full_barrier());
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) ssd_lookahead_hopper(
    const __grid_constant__ TensorMap values, const __grid_constant__ TensorMap keys,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    u16* out, i64 out_row, i64 out_token, i64 out_head, u8* ready, u64 cuts0, u64 cuts1, u64 cuts2, u64 cuts3,
    const void* initial, i64 slot_gap, int batch, int length, int heads, int groups, int headdim, int dstate,
    int chains_per_group, int segments, int flags) {
  const Problem p{{dt, A, bias, dt_row, dt_token, dt_head, dt_min, dt_max},
                  {out, out_row, out_token, out_head, ready, {cuts0, cuts1, cuts2, cuts3}},
                  initial, slot_gap, batch, length, heads, groups, headdim, dstate, chains_per_group, flags};
  const int pairs = batch * groups * p.pairs_per_group(), pair = blockIdx.x / CHAINS, chain = blockIdx.x % CHAINS;
  const int tile = blockIdx.y, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  Item item;
  const bool exists = locate(item, p, pair, chain);
  item.prefix = p.handoffs.end_of(segments - 2);
  const auto handoff = [&](int segment) {
    return Handoff{p, item.row, item.head[0], item.channel[0], chain, segment * pairs + pair};
  };
  if (threadIdx.x == 128) prefetch_tensormap(values), prefetch_tensormap(keys);
  if (threadIdx.x < STAGES) {
    mbarrier_init(Stage{threadIdx.x}.loaded_barrier(), 1);
    mbarrier_init(Stage{threadIdx.x}.full_barrier(), 32);
    mbarrier_init(Stage{threadIdx.x}.empty_barrier(), 128);
  }
  if (warp < 4 && lane_index() < segments) *handoff(lane_index()).flag(tile) = 0;
  sync_block();
  if (threadIdx.x == 0) {  // the sweep must find the flags cleared
    __threadfence();
    griddepcontrol_launch_dependents();
  }
  if (!exists) return;
  if (warp >= 4) return produce(p, item, tile, values, keys, Stage{u32(warp - 4)});

  State state = {};
  load_initial_state(state, p, item, 0, 64 * tile);
  Stage stage;
  mbarrier_wait(stage.full_barrier(), 0);
  float decay = stage.decay();
  _Pragma("unroll 1") for (int segment = 1, visit = 0; segment < segments; ++segment) {
    _Pragma("unroll 1") for (const int end = p.handoffs.end_of(segment - 1); visit < end;) {
      decay_state(state, decay);
      wgmma_fence();
      wgmma_ss<TRANSPOSED, AS_IS>(state[0], stage.values(), stage.keys(), true);
      wgmma_commit();
      const Stage next = ++visit < item.prefix ? stage.next() : stage;
      mbarrier_wait(next.full_barrier(), next.phase);
      decay = next.decay();
      wgmma_wait<0>();
      fence_operand(state[0]);
      mbarrier_arrive_unfenced(stage.empty_barrier());  // only wgmma read the tiles
      stage = next;
    }
    handoff(segment).send(state, item.tokens_of(visit, length).first, tile);
  }
}
