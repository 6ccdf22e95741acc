// How the producers of sweep.cu move tiles between global and shared memory.
#pragma once
#include "scan/sm80/sweep_item.cuh"

// A producer takes one vector of every 16th row of a tile.
DEVICE int copied_row() { return threadIdx.x % CONSUMERS / 8; }
DEVICE int copied_column() { return threadIdx.x % 8 * 8; }
DEVICE u32 copied_offset(int i) { return swizzle_128b(copied_row(), threadIdx.x % 8) + 16 * 128 * i; }

// Which of those rows have a token in a visit.
struct Rows {
  bool exists[4];
  DEVICE Rows(const Problem& p, const Item& item, int visit) {
    const int live = item.count - item.first_of(p, visit);
    UNROLL for (int i = 0; i < 4; ++i) exists[i] = ((copied_row() + 16 * i) ^ p.flip()) < live;
  }
};

// A producer's place in a tensor of tokens. Each copy moves it on to the next visit.
template <class T>
struct Cursor {
  T* at;
  i64 step;
  int columns;  // that exist from its own on

  Cursor() = default;

  // `corner` is the first column of the span's first token, and `width` columns exist from there on.
  DEVICE Cursor(const Problem& p, const Item& item, int visit, T* corner, i64 stride, int width) {
    at = corner + ((item.first_of(p, visit) + (copied_row() ^ p.flip())) * stride + copied_column());
    step = (p.reverse() ? -16 : 16) * stride, columns = width - copied_column();
  }

  // Starts copying TILES tiles that lie side by side. What does not exist becomes zeros.
  template <int TILES>
  DEVICE void request(u32 smem_tile, const Rows& rows) {
    UNROLL for (int i = 0; i < 4; ++i, at += step)
      UNROLL for (int n = 0; n < TILES; ++n)
        cp_async_16(smem_tile + n * SMEM_TILE_BYTES + copied_offset(i), at + 64 * n, rows.exists[i] & 64 * n < columns);
  }

  // A thread reads the vectors that it will request next, so the tile needs no barrier between the two.
  DEVICE void store(u32 smem_tile, const Rows& rows) {
    uint4 vectors[4];
    UNROLL for (int i = 0; i < 4; ++i) vectors[i] = ld_shared_v4(smem_tile + copied_offset(i));
    UNROLL for (int i = 0; i < 4; ++i, at += step) st_global_v4_if(at, vectors[i], rows.exists[i] & columns > 0);
  }
};

struct Copies {
  const Problem& p;
  const Item& item;
  Cursor<const u16> values[CHAINS], keys, queries;
  Cursor<u16> out[CHAINS];

  DEVICE Copies(const Problem& p, const Item& item) : p(p), item(item) {
    keys = {p, item, 0, p.keys.at(item.row, item.start, item.group), p.keys.token, p.dstate};
    queries = {p, item, item.first_output, p.queries.at(item.row, item.start, item.group), p.queries.token, p.dstate};
    UNROLL for (int i = 0; i < CHAINS; ++i) {
      const auto [head, channel] = item.chain(p, i);
      const i64 stride = i64(p.heads) * p.width(), token = item.row * p.length + item.start;
      values[i] = {p, item, 0, p.values.at(item.row, item.start, head) + channel, p.values.token, p.headdim - channel};
      u16* const corner = p.out + (token * stride + i64(head) * p.width() + channel);
      out[i] = {p, item, item.first_output, corner, stride, p.headdim - channel};
    }
  }

  // Each of these is called for the visits in order.
  DEVICE void request_values(int visit) {
    if (visit < item.visits)
      UNROLL for (int i = 0; i < CHAINS; ++i) values[i].request<1>(Buffers::values(visit, i), {p, item, visit});
  }
  DEVICE void request_keys(int visit) {
    if (visit < item.visits) keys.request<STATE_TILES>(Buffers::keys(visit, 0), {p, item, visit});
  }
  DEVICE void request_queries(int visit) {
    if (item.has_output(visit)) queries.request<STATE_TILES>(Buffers::queries(0), {p, item, visit});
  }
  DEVICE void store_output(int visit) {
    if (item.has_output(visit))
      UNROLL for (int i = 0; i < CHAINS; ++i) out[i].store(Buffers::values(visit, i), {p, item, visit});
  }
};
