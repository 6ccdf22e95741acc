// A producer warp of sweep.cu. It computes its share of a visit's `mixed`, and prepares the next visit.
//
// `mixed` has ten squares on and below its diagonal. The first two warps take the three in each corner of the diagonal.
// The others take two each of the remaining four, and the decays of one chain.
#pragma once
#include "scan/sm80/sweep_copies.cuh"

template <bool ON_DIAGONAL>
DEVICE void mix(const Problem& p, int visit) {
  constexpr int ROWS = ON_DIAGONAL ? 2 : 1, COUNT = ON_DIAGONAL ? 3 : 2;
  const int first_row = ROWS * warp_in_warpgroup(), first_column = ON_DIAGONAL ? first_row : 0;
  const auto row_of = [](int square) { return ON_DIAGONAL && square > 0; };
  const auto column_of = [](int square) { return square == COUNT - 1; };
  float scores[COUNT][8] = {};
  _Pragma("unroll 1") for (int n = 0; n < p.state_tiles(); ++n)
    UNROLL for (int k = 0; k < 4; ++k) {
      u32 queries[ROWS][4], keys[2][4];
      UNROLL for (int i = 0; i < ROWS; ++i) load_left(queries[i], Buffers::queries(n), first_row + i, k);
      UNROLL for (int i = 0; i < 2; ++i) load_right_transposed(keys[i], Buffers::keys(visit, n), first_column + i, k);
      UNROLL for (int i = 0; i < COUNT; ++i) multiply_square(scores[i], queries[row_of(i)], keys[column_of(i)]);
    }
  uint4 mixed[CHAINS][COUNT];
  UNROLL for (int chain = 0; chain < CHAINS; ++chain)
    UNROLL for (int square = 0; square < COUNT; ++square) {
      const Decays& decays = Buffers::decays(visit, chain);
      const auto pair = [&](int i) {
        const bool is_below = !ON_DIAGONAL || square == 1 || i == 1;
        const int ahead = is_below ? 1 : i == 2 ? -1 : row_in_square(0) - column_of_pair(0);
        const Term later = decays.as_later[16 * (first_row + row_of(square)) + row_in_square(i)];
        const float4 earlier = earlier_terms(decays, 16 * (first_column + column_of(square)) + column_of_pair(i));
        return mix_pair(scores[square] + 2 * i, later, earlier, ahead);
      };
      mixed[chain][square] = {pair(0), pair(1), pair(2), pair(3)};
    }
  UNROLL for (int chain = 0; chain < CHAINS; ++chain)
    UNROLL for (int i = 0; i < COUNT; ++i)
      Buffers::mixed(chain, first_row + row_of(i), first_column + column_of(i)) = mixed[chain][i];
}

// Token `i` of a visit's block, or else the span's last, counted within its row of the batch.
DEVICE int nearest_token(const Problem& p, const Item& item, int visit, int i) {
  return item.start + min(item.first_of(p, visit) + i, item.count - 1);
}

// A warp's work on one chain's decays. It asks for dt a visit before it needs it.
struct Steps {
  const Problem& p;
  const Item& item;
  i64 first;
  LazyLoad rate, shift, dt[2];

  DEVICE Steps(const Problem& p, const Item& item, int head)
      : p(p), item(item), first(item.row * p.dt_row + head * p.dt_head),
        rate(p.A, dtype_code(p.flags, A_DTYPE), head), shift(p.bias, dtype_code(p.flags, BIAS_DTYPE), head) {}

  DEVICE void request(int visit) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 token = nearest_token(p, item, min(visit, item.visits - 1), (2 * lane_index() + i) ^ p.flip());
      dt[i] = LazyLoad(p.dt, dtype_code(p.flags, DT_DTYPE), first + token * p.dt_token);
    }
  }

  DEVICE void store(int visit, int chain) {
    const float steps[2] = {dt[0].value() + shift.value(), dt[1].value() + shift.value()};
    const LaneInputs inputs{{steps[0], steps[1]}, rate.value(), item.count - item.first_of(p, visit)};
    store_decays(Buffers::decays(visit, chain), p, inputs, p.reverse());
    request(visit + 1);  // any earlier, it would load into other registers, and a move would wait for it
  }
};

// Brings a later block of one chain into L2, since a visit can be shorter than the latency of memory. Four thread
// blocks share the rows of their keys, queries and dt.
DEVICE void prefetch(const Problem& p, const Item& item, Chain chain, int visit) {
  if (visit >= item.visits) return;
  const int lane = lane_index(), column = min(lane / 8, (p.dstate - 1) / 64) * 64;
  const int own = nearest_token(p, item, visit, blockIdx.x % 4 * 16 + warp_in_warpgroup() * 8 + lane % 8);
  const bool has_output = visit >= item.first_output;
  const i64 step = item.row * p.dt_row + chain.head * p.dt_head + own * p.dt_token;
  prefetch_l2(static_cast<const char*>(p.dt) + step * (dtype_code(p.flags, DT_DTYPE) == FP32 ? 4 : 2));
  prefetch_l2(p.keys.at(item.row, own, item.group) + column);
  if (has_output) prefetch_l2(p.queries.at(item.row, own, item.group) + column);
  if (chain.channel >= p.headdim) return;
  const auto touch = [&](const Operand& of) {
    UNROLL for (int i = 0; i < BLOCK; i += 32)
      prefetch_l2(of.at(item.row, nearest_token(p, item, visit, lane + i), chain.head) + chain.channel);
  };
  if (!has_output) touch(p.values);
  else if (p.gate.data) touch(p.gate);
}

DEVICE void produce(const Problem& p, const Item& item) {
  if (!item.visits) return begin_visit();
  const int warp = __shfl_sync(~0u, warp_in_warpgroup(), 0);
  const bool on_diagonal = warp < 2, has_decays = !on_diagonal && warp % 2 < CHAINS;
  const Chain chain = item.chain(p, warp % CHAINS);
  Steps steps(p, item, chain.head);
  if (has_decays) steps.request(0);
  Copies copies(p, item);
  _Pragma("unroll 1") for (int visit = -1;; ++visit) {
    if (KEY_BUFFERS == 2 || visit < 0) copies.request_keys(visit + 1);
    copies.store_output(visit - 1);
    if (visit == item.visits) return;
    copies.request_values(visit + 1);
    if (item.has_output(visit)) {
      if (on_diagonal) mix<true>(p, visit);
      else mix<false>(p, visit);
      announce(MIXED_WRITTEN);
      await(QUERIES_READ);
    }
    copies.request_queries(visit + 1);
    if (has_decays && visit + 1 < item.visits) steps.store(visit + 1, warp % 2);
    if (on_diagonal) prefetch(p, item, chain, visit + 3);
    if (KEY_BUFFERS == 1 && visit >= 0) await(KEYS_READ), copies.request_keys(visit + 1);
    cp_async_commit();
    cp_async_wait<0>();
    begin_visit();
  }
}
