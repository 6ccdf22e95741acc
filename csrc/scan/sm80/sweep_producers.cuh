// The two producer warps of sweep.cu. They work one visit ahead of the consumers.
#pragma once
#include "scan/sm80/sweep_item.cuh"

// A warp's copies of one block. A lane takes one vector of every fourth row of a tile.
struct Copies {
  const Problem& p;
  int first, live;  // the block's first token, within its row of the batch, and how many exist

  DEVICE Copies(const Problem& p, const Item& item, int visit)
      : p(p), first(item.start + item.first_of(p, visit)), live(item.start + item.count - first) {}

  DEVICE static int row() { return lane_index() / 8; }
  DEVICE static int column() { return lane_index() % 8 * 8; }

  // Calls copy(offset in the tile, address, whether the token exists) for each of this lane's vectors.
  // A warp alone issues slowly, so a whole block with a 32-bit stride takes one instruction for each address.
  template <class T, class Copy>
  DEVICE void for_each_vector(T* corner, i64 stride, Copy copy) const {
    T* const own = corner + ((row() ^ p.flip()) * stride + column());
    if (live >= BLOCK && stride < 1 << 27) {
      const int bytes = int(stride) * (p.reverse() ? -8 : 8);
      UNROLL for (int i = 0; i < BLOCK / 4; ++i) {
        const u32 in_tile = swizzle_128b(row() + i % 2 * 4, lane_index() % 8) + i / 2 * 8 * 128;
        copy(in_tile, reinterpret_cast<T*>(u64(own) + mul_wide(bytes, i)), true);
      }
    } else {
      _Pragma("unroll 1") for (int at = row(); at < BLOCK; at += 4) {
        const int token = at ^ p.flip();
        copy(swizzle_128b(at, lane_index() % 8), corner + (token * stride + column()), token < live);
      }
    }
  }

  // Starts copying tiles that lie side by side, of which `columns` columns exist. The rest become zeros.
  DEVICE void request(u32 smem_tile, int tiles, const u16* corner, i64 stride, int columns) const {
    _Pragma("unroll 1") for (int n = 0; n < tiles; ++n, smem_tile += SMEM_TILE_BYTES, corner += 64, columns -= 64)
      for_each_vector(corner, stride, [&](u32 in_tile, const u16* from, bool exists) {
        cp_async_16(smem_tile + in_tile, from, exists && column() < columns);
      });
  }

  // A lane reads the vectors that it will request next, so the tile needs no barrier between the two.
  DEVICE void store(u32 tile_at, u16* corner, i64 stride, int columns) const {
    if (column() < columns)
      for_each_vector(corner, stride, [&](u32 in_tile, u16* to, bool exists) {
        if (exists) st_global_v4(to, *reinterpret_cast<const uint4*>(shared + tile_at + in_tile));
      });
  }
};

// Loads values and keys, and stores the output.
DEVICE void produce_values(const Problem& p, const Item& item) {
  _Pragma("unroll 1") for (int visit = -1;; ++visit) {
    if (item.has_output(visit - 1)) {
      const Copies last(p, item, visit - 1);
      const i64 stride = i64(p.heads) * p.width(), token = item.row * p.length + last.first;
      u16* const corner = p.out + (token * stride + i64(item.head) * p.width() + item.channel);
      last.store(Buffers::values_at(visit - 1), corner, stride, p.headdim - item.channel);
    }
    if (visit == item.visits) return;
    const Copies next(p, item, visit + 1);
    const bool has_next = visit + 1 < item.visits;
    if (has_next)
      next.request(Buffers::values(visit + 1), 1, p.values.at(item.row, next.first, item.head) + item.channel,
                   p.values.token, p.headdim - item.channel);
    release_keys();
    if (has_next)
      next.request(Buffers::keys(visit + 1, 0), p.state_tiles(), p.keys.at(item.row, next.first, item.group),
                   p.keys.token, p.dstate);
    cp_async_commit();
    cp_async_wait<0>();
    begin_visit();
  }
}

DEVICE i64 dt_index(const Problem& p, const Item& item, u32 token) {
  return u32(item.row) * p.dt_row + u32(item.head) * p.dt_head + token * p.dt_token;
}

// Brings a later block into L2, since a visit can be shorter than the latency of memory. Eight thread blocks share the
// rows of their keys, queries and dt.
DEVICE void prefetch(const Problem& p, const Item& item, int visit) {
  if (visit >= item.visits) return;
  const Copies block(p, item, visit);
  const auto token = [&](int i) { return block.first + min(i, block.live - 1); };
  const int lane = lane_index(), own = token(blockIdx.x % 8 * 8 + lane % 8);
  const int column = min(lane / 8, (p.dstate - 1) / 64) * 64;
  const bool has_output = visit >= item.first_output;
  const int dt_bytes = dtype_code(p.flags, DT_DTYPE) == FP32 ? 4 : 2;
  prefetch_l2(static_cast<const char*>(p.dt) + dt_index(p, item, own) * dt_bytes);
  prefetch_l2(p.keys.at(item.row, own, item.group) + column);
  if (has_output) prefetch_l2(p.queries.at(item.row, own, item.group) + column);
  const auto touch = [&](const Operand& of) {
    UNROLL for (int i = 0; i < BLOCK; i += 32) prefetch_l2(of.at(item.row, token(lane + i), item.head) + item.channel);
  };
  touch(p.values);
  if (has_output && p.gate.data) touch(p.gate);
}

// Computes the decays, and loads the queries.
DEVICE void produce_decays(const Problem& p, const Item& item) {
  if (!item.visits) return release_keys(), begin_visit();
  LazyLoad dt[2];
  const auto request_dt = [&](int visit) {
    const Copies block(p, item, min(visit, item.visits - 1));
    UNROLL for (int i = 0; i < 2; ++i) {
      const int token = block.first + min((2 * lane_index() + i) ^ p.flip(), block.live - 1);
      dt[i] = LazyLoad(p.dt, dtype_code(p.flags, DT_DTYPE), dt_index(p, item, token));
    }
  };
  const auto request_queries = [&](int visit) {
    const Copies block(p, item, visit);
    if (item.has_output(visit))
      block.request(Buffers::queries(0), p.state_tiles(), p.queries.at(item.row, block.first, item.group),
                    p.queries.token, p.dstate);
    cp_async_commit();
  };
  request_dt(0);
  const LazyLoad rate(p.A, dtype_code(p.flags, A_DTYPE), item.head);
  const LazyLoad shift(p.bias, dtype_code(p.flags, BIAS_DTYPE), item.head);
  request_queries(0);
  _Pragma("unroll 1") for (int next = 0; next <= item.visits; ++next) {
    if (next < item.visits) {
      const float steps[2] = {dt[0].value() + shift.value(), dt[1].value() + shift.value()};
      const LaneInputs inputs{{steps[0], steps[1]}, rate.value(), Copies(p, item, next).live};
      store_decays(Buffers::decays(next), p, inputs, p.reverse());
    }
    if (item.has_output(next - 1)) await_free_queries();
    if (next > 0) request_queries(next);
    request_dt(next + 1);
    prefetch(p, item, next + 2);
    release_keys();
    cp_async_wait<0>();
    begin_visit();
  }
}
