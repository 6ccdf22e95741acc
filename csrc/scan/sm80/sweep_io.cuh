// What sweep.cu reads from and writes to global memory.
#pragma once
#include "scan/sm80/sweep_item.cuh"

DEVICE bool has_tile(const Problem& p, int n) { return n == 0 || 64 * n < p.dstate; }

// The address `tokens` tokens further on, in two multiplications.
template <class T>
DEVICE T* ahead(T* first, u32 tokens, i64 stride) { return reinterpret_cast<T*>(u64(first) + tokens * u64(2 * stride)); }

// A thread's share of a chain's copies: one vector of every 16th token. The addresses are those at the span's start.
struct Copies {
  const Problem& p;
  const Item& item;
  const u16 *values, *keys, *queries;
  u16* out;

  DEVICE static int row() { return threadIdx.x / 8; }
  DEVICE static int column() { return threadIdx.x % 8 * 8; }
  DEVICE i64 out_token() const { return i64(p.heads) * p.width(); }
  DEVICE u32 in_tile(int i) const { return swizzle_128b(row() ^ p.flip(), threadIdx.x % 8) ^ 16 * 128 * i; }

  DEVICE Copies(const Problem& p, const Item& item) : p(p), item(item) {
    const int token = item.start + row(), channel = item.channel + column();
    values = p.values.at(item.row, token, item.head) + channel;
    keys = p.keys.at(item.row, token, item.group) + column();
    queries = p.queries.at(item.row, token, item.group) + column();
    out = p.out + ((item.row * p.length + token) * out_token() + (i64(item.head) * p.width() + channel));
    // The compiler would otherwise keep their terms, and add them up in every visit.
    asm volatile("" : "+l"(values), "+l"(keys), "+l"(queries), "+l"(out));
  }

  // Starts copying TILES tiles side by side, of which `columns` columns exist. The rest become zeros.
  template <int TILES>
  DEVICE void request(u32 smem_tile, const u16* from, i64 stride, int columns, int visit) const {
    const int first = item.first_of(p, visit), rows = item.count - first - row();
    UNROLL for (int i = 0; i < 4; ++i)
      UNROLL for (int n = 0; n < TILES; ++n)
        cp_async_16(smem_tile + in_tile(i) + n * SMEM_TILE_BYTES, ahead(from, first + 16 * i, stride) + 64 * n,
                    16 * i < rows && 64 * n + column() < columns);
  }

  DEVICE void request_values_and_keys(int visit) const {
    if (visit >= item.visits) return;
    request<1>(Buffers::values(visit), values, p.values.token, p.headdim - item.channel, visit);
    request<STATE_TILES>(Buffers::keys(visit, 0), keys, p.keys.token, p.dstate, visit);
  }

  DEVICE void request_queries(int visit) const {
    if (item.has_output(visit)) request<STATE_TILES>(Buffers::queries(0), queries, p.queries.token, p.dstate, visit);
  }

  // Brings into L2 what would otherwise come from memory too late: the queries, which have half a visit to arrive, and
  // all that the short visits without output read. Eight thread blocks share the rows of their keys and queries.
  DEVICE void prefetch(int visit) const {
    const int token = item.first_of(p, visit) + threadIdx.x % 4 * 16, n = threadIdx.x / 4 % 2;
    if (visit >= item.visits || token + row() >= item.count) return;
    const bool has_output = visit >= item.first_output;
    const u16* const shared_rows = has_output ? ahead(queries, token, p.queries.token) : ahead(keys, token, p.keys.token);
    if ((row() ^ blockIdx.x) % 8 == 0 && 64 * n < p.dstate) prefetch_l2(shared_rows - column() + 64 * n);
    if (!has_output && n == 0) prefetch_l2(ahead(values, token, p.values.token) - column());
  }

  // A thread reads the vectors that it will request next, so the buffer needs no barrier between the two.
  DEVICE void store_output(int visit) const {
    if (!item.has_output(visit) || item.channel + column() >= p.headdim) return;
    const int first = item.first_of(p, visit), rows = item.count - first - row();
    uint4 vectors[4];
    UNROLL for (int i = 0; i < 4; ++i) vectors[i] = ld_shared_v4(Buffers::values(visit) + in_tile(i));
    UNROLL for (int i = 0; i < 4; ++i)
      if (16 * i < rows) __stcg(reinterpret_cast<uint4*>(ahead(out, first + 16 * i, out_token())), vectors[i]);
  }
};

// What a lane needs for the decays of a visit's block, which may lie past the last. Nothing waits for the loads yet.
struct DecayLoads {
  u32 dt[2] = {}, rate = 0, shift = 0;
  DecayLoads() = default;

  DEVICE static int first_of(const Problem& p, const Item& item, int visit) {
    return item.first_of(p, min(visit, item.visits - 1));
  }

  DEVICE DecayLoads(const Problem& p, const Item& item, int visit) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const int token = min(first_of(p, item, visit) + ((2 * lane_index() + i) ^ p.flip()), item.count - 1);
      const i64 at = u32(item.row) * p.dt_row + u32(item.head) * p.dt_head + u32(item.start + token) * p.dt_token;
      dt[i] = LazyLoad(p.dt, dtype_code(p.flags, DT_DTYPE), at).bits;
    }
    rate = LazyLoad(p.A, dtype_code(p.flags, A_DTYPE), item.head).bits;
    shift = LazyLoad(p.bias, dtype_code(p.flags, BIAS_DTYPE), item.head).bits;
  }

  DEVICE LaneInputs inputs(const Problem& p, const Item& item, int visit) const {
    const auto value = [&](u32 bits, int position) {
      LazyLoad load;
      load.dtype = dtype_code(p.flags, position), load.bits = bits;
      return load.value();
    };
    const float bias = value(shift, BIAS_DTYPE);
    return {{value(dt[0], DT_DTYPE) + bias, value(dt[1], DT_DTYPE) + bias}, value(rate, A_DTYPE),
            item.count - first_of(p, item, visit)};
  }
};

// Calls visit(pair, address, elements) for each pair of this thread's elements of a float32 state, with the number of
// elements that its row has from there on. `states` is the slot's first.
template <class Float, class Visit>
DEVICE void for_each_pair(State& state, const Problem& p, const Item& item, Float* states, Visit visit) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int channel = item.channel + row_of_pair(half), column = opaque(column_of_pair(0));
    Float* const first = states + (i64(item.head) * p.headdim + channel) * p.dstate + column;
    const int elements = channel < p.headdim ? p.dstate - column : 0;
    UNROLL for (int j = 0; j < 8 * STATE_TILES; ++j)
      visit(state[j / 8] + j % 8 * 4 + 2 * half, first + 8 * j, elements - 8 * j);
  }
}

DEVICE void load_initial_state(State& state, const Problem& p, const Item& item) {
  if (!p.initial || item.source < 0) return;
  const float* const slot = p.initial + item.source * (i64(p.heads) * p.headdim * p.dstate + p.gap);
  for_each_pair(state, p, item, slot, [](float* pair, const float* at, int elements) {
    UNROLL for (int i = 0; i < 2; ++i)
      if (i < elements) pair[i] = at[i];
  });
}

DEVICE void store_final_state(State& state, const Problem& p, const Item& item) {
  if (!p.final || item.sink < max(p.first_final, 0)) return;
  float* const slot = p.final + (item.sink - p.first_final) * (i64(p.heads) * p.headdim * p.dstate) + item.sink * p.gap;
  if (p.dstate % 2 == 0) {
    for_each_pair(state, p, item, slot, [](const float* pair, float* at, int elements) {
      if (elements > 0) *reinterpret_cast<float2*>(at) = {pair[0], pair[1]};
    });
  } else {
    for_each_pair(state, p, item, slot, [](const float* pair, float* at, int elements) {
      UNROLL for (int i = 0; i < 2; ++i)
        if (i < elements) at[i] = pair[i];
    });
  }
}

// Pair i of a tile, as RowScales::round gives it. With no branch, this can lie between products.
DEVICE u32 round_pair(const Accumulator& tile, int i, const RowScales& scales) {
  if (BF16) return pack(tile[2 * i], tile[2 * i + 1]);
  return pack(tile[2 * i] * scales.of(i % 2, -1), tile[2 * i + 1] * scales.of(i % 2, -1));
}

// If a chunk ends with this visit, stores the state for the backward pass's other kernels.
DEVICE void keep_checkpoint(const State& state, const Problem& p, const Item& item, int visit) {
  const u32 block = p.reverse() ? item.blocks() - 1 - visit : visit + 1;
  if (!p.checkpoints || block % (CHUNK / BLOCK) || visit + 1 == item.blocks()) return;
  if (p.out && visit < item.first_output) return;  // an earlier segment stores it
  const i64 slot = checkpoint_slot(item.row * p.length + item.start + BLOCK * block);
  const RowScales scales(state);
  UNROLL for (int half = 0; half < 2; ++half) {
    const int channel = item.channel + row_of_pair(half);
    const i64 row = (slot * p.heads + item.head) * p.width() + channel;
    if (scales.any && channel < p.width() && lane_index() % 4 == 0) p.row_scales[row] = scales.of(half, 1);
    UNROLL for (int j = 0; j < 2 * STATE_TILES; ++j) {
      u32 words[4];
      UNROLL for (int i = 0; i < 4; ++i) words[i] = round_pair(state[j / 2], j % 2 * 8 + 2 * i + half, scales);
      const uint4 vector = transpose_quad(words);
      const int column = 32 * j + lane_index() % 4 * 8;
      if (channel < p.width() && column < p.dstate)
        *reinterpret_cast<uint4*>(p.checkpoints + row * p.depth() + column) = vector;
    }
  }
}
