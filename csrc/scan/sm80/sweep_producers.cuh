// The two producer warps of sweep.cu. They work one visit ahead of the consumers.
#pragma once
#include "scan/sm80/sweep_item.cuh"

// A warp's copies of one block. A lane takes one vector of every fourth token.
struct Copies {
  const Problem& p;
  int first, live;  // the block's first token, within its row of the batch, and how many exist

  DEVICE Copies(const Problem& p, const Item& item, int visit)
      : p(p), first(item.start + item.first_of(p, visit)), live(item.start + item.count - first) {}

  DEVICE static int row() { return lane_index() / 8; }
  DEVICE static int column() { return lane_index() % 8 * 8; }
  DEVICE u32 in_tile(int i) const { return swizzle_128b(row() ^ p.flip(), lane_index() % 8) ^ swizzle_128b(i, 0); }

  // Starts copying TILES tiles side by side, of which `columns` columns exist. The rest become zeros.
  template <int TILES>
  DEVICE void request(u32 smem_tile, const u16* corner, i64 stride, int columns) const {
    const u16* from = corner + (row() * stride + column());
    UNROLL for (int i = 0; i < BLOCK; i += 4, from += 4 * stride)
      UNROLL for (int n = 0; n < TILES; ++n)
        cp_async_16(smem_tile + in_tile(i) + n * SMEM_TILE_BYTES, from + 64 * n,
                    i < (64 * n + column() < columns ? live - row() : 0));
  }

  // A lane reads the vectors that it will request next, so the tile needs no barrier between the two.
  DEVICE void store(u32 smem_tile, u16* corner, i64 stride, int columns) const {
    u16* to = corner + (row() * stride + column());
    uint4 vectors[BLOCK / 4];
    UNROLL for (int i = 0; i < BLOCK; i += 4) vectors[i / 4] = ld_shared_v4(smem_tile + in_tile(i));
    UNROLL for (int i = 0; i < BLOCK; i += 4, to += 4 * stride)
      if (i < (column() < columns ? live - row() : 0)) st_global_v4(to, vectors[i / 4]);
  }
};

// Loads values and keys, and stores the output.
DEVICE void produce_values(const Problem& p, const Item& item) {
  _Pragma("unroll 1") for (int visit = -1;; ++visit) {
    const Copies next(p, item, visit + 1);
    const auto request_keys = [&] {
      const u16* const corner = p.keys.at(item.row, next.first, item.group);
      if (visit + 1 < item.visits)
        next.request<STATE_TILES>(Buffers::keys(visit + 1, 0), corner, p.keys.token, p.dstate);
    };
    request_keys();
    if (item.has_output(visit - 1)) {
      const Copies last(p, item, visit - 1);
      const i64 stride = i64(p.heads) * p.width(), token = item.row * p.length + last.first;
      u16* const corner = p.out + (token * stride + i64(item.head) * p.width() + item.channel);
      last.store(Buffers::values(visit - 1), corner, stride, p.headdim - item.channel);
    }
    if (visit == item.visits) return;
    if (visit + 1 < item.visits)
      next.request<1>(Buffers::values(visit + 1), p.values.at(item.row, next.first, item.head) + item.channel,
                      p.values.token, p.headdim - item.channel);
    cp_async_commit();
    cp_async_wait<0>();
    begin_visit();
  }
}

// Brings a later block into L2, since a visit can be shorter than the latency of memory. Eight thread blocks share the
// rows of their keys and queries.
DEVICE void prefetch(const Problem& p, const Item& item, int visit) {
  if (visit >= item.visits) return;
  const Copies block(p, item, visit);
  const auto touch = [&](const Operand& of, int token, int head, int column) {
    if (token < block.live) prefetch_l2(of.at(item.row, block.first + token, head) + column);
  };
  const int lane = lane_index(), token = blockIdx.x % 8 * 8 + lane % 8, column = lane / 8 * 64;
  if (column < p.dstate) touch(p.keys, token, item.group, column);
  if (column < p.dstate && item.has_output(visit)) touch(p.queries, token, item.group, column);
  UNROLL for (int i = 0; i < BLOCK; i += 32) {
    if (!item.has_output(visit)) touch(p.values, lane + i, item.head, item.channel);
    else if (p.gate.data) touch(p.gate, lane + i, item.head, item.channel);
  }
}

// Computes the decays, and loads the queries.
DEVICE void produce_decays(const Problem& p, const Item& item) {
  if (!item.visits) return begin_visit();
  LazyLoad dt[2];
  const auto request_dt = [&](int visit) {
    const Copies block(p, item, min(visit, item.visits - 1));
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 token = block.first + min((2 * lane_index() + i) ^ p.flip(), block.live - 1);
      dt[i] = LazyLoad(p.dt, dtype_code(p.flags, DT_DTYPE),
                       u32(item.row) * p.dt_row + u32(item.head) * p.dt_head + token * p.dt_token);
    }
  };
  request_dt(0);
  const LazyLoad rate(p.A, dtype_code(p.flags, A_DTYPE), item.head);
  const LazyLoad shift(p.bias, dtype_code(p.flags, BIAS_DTYPE), item.head);
  _Pragma("unroll 1") for (int next = 0; next <= item.visits; ++next) {
    const Copies block(p, item, next);
    prefetch(p, item, next + 1);
    if (next < item.visits) {
      const LaneInputs inputs{{dt[0].value() + shift.value(), dt[1].value() + shift.value()}, rate.value(), block.live};
      request_dt(next + 1);
      store_decays(Buffers::decays(next), p, inputs, p.reverse());
    }
    if (item.has_output(next - 1)) finish_reading();
    if (item.has_output(next))
      block.request<STATE_TILES>(Buffers::queries(0), p.queries.at(item.row, block.first, item.group), p.queries.token,
                                 p.dstate);
    cp_async_commit();
    cp_async_wait<0>();
    begin_visit();
  }
}
