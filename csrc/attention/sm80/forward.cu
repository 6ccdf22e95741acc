// out = softmax(scale·q·kᵀ)·v with mma.sync, for prefill and decode alike, so that they cannot differ in a bit.
//
// A thread block takes one tile, and each of its warps two strips of 16 rows, which share what they read of the keys
// and values. Those have one buffer each: values arrive while scores are computed, and the next keys while values are
// summed.
#include "attention/sm80/forward_copies.cuh"
#include "attention/softmax.cuh"

constexpr int STRIPS = 2;
static_assert(ROWS == STRIPS * 16 * THREADS / 32, "the route declares other rows");

using Scores = Accumulator[STRIPS][1];
using Sums = Accumulator[STRIPS][PARTS];

// Turns the number of a row into its token and head, counted within the tile.
struct Packing {
  int pack, reciprocal = 65535 / u32(pack) + 1;
  DEVICE int token(int row) const { return row * reciprocal >> 16; }
  DEVICE int head(int row) const { return row - token(row) * pack; }
};

// In decoding only the first strip has rows. Thread blocks give it to different warps, and so to other tensor cores.
DEVICE int first_strip() { return (threadIdx.x / 32 + blockIdx.x) % 4 * STRIPS; }
DEVICE int own_row(int strip, int row) { return 16 * (first_strip() + strip) + row_in_square(row); }

// These two work on the warp's first COUNT strips.
template <int COUNT>
DEVICE void multiply_keys(Scores& scores) {
  const u32 own = shared_address(memory().queries[first_strip() / 4]) + first_strip() % 4 * 16 * 128;
  UNROLL for (int s = 0; s < COUNT; ++s) clear(scores[s]);
  UNROLL for (int k = 0; k < 4 * PARTS; ++k) {
    u32 queries[COUNT][4], keys[4];
    UNROLL for (int s = 0; s < COUNT; ++s) load_left(queries[s], own + k / 4 * SMEM_TILE_BYTES, s, k % 4);
    UNROLL for (int n = 0; n < 4; ++n) {
      load_right_transposed(keys, shared_address(memory().blocks[KEYS][k / 4]), n, k % 4);
      UNROLL for (int s = 0; s < COUNT; ++s) multiply_square(scores[s][0] + 8 * n, queries[s], keys);
    }
  }
}

template <int COUNT>
DEVICE void add_values(Sums& sums, Softmax (&softmax)[STRIPS], Scores& scores, float scale) {
  Fragment weights[COUNT][1];
  float kept[COUNT][2];
  bool has_moved = false;
  UNROLL for (int s = 0; s < COUNT; ++s)
    has_moved |= softmax[s].weigh(scores[s], scale, kept[s]), narrow(weights[s], scores[s]);
  if (has_moved)
    UNROLL for (int s = 0; s < COUNT; ++s)
      for_elements(sums[s], [&](float& sum, int row, int) { sum *= kept[s][row]; });
  UNROLL for (int k = 0; k < 4; ++k)
    UNROLL for (int n = 0; n < 4 * PARTS; ++n) {
      u32 values[4];
      load_right(values, shared_address(memory().blocks[VALUES][n / 4]), k, n % 4);
      UNROLL for (int s = 0; s < COUNT; ++s)
        multiply_square(sums[s][n / 4] + n % 4 * 8, weights[s][0] + 4 * k, values);
    }
}

// For a block at the tile's edge. A query that sees a value which was screened gives NaN.
DEVICE void hide(Scores& scores, Softmax (&softmax)[STRIPS], const Sequences& all, const Tile& tile, Packing packing,
                 int block) {
  const bool is_spoiled = is_any_marked();
  UNROLL for (int s = 0; s < STRIPS; ++s) {
    int first[2], last[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const int position = tile.position + packing.token(opaque(own_row(s, row)));
      first[row] = position - all.behind - block * BLOCK;
      last[row] = min(position + all.ahead, tile.length - 1) - block * BLOCK;
    }
    const float hidden = __uint_as_float(0xff800000);
    hide_before(scores[s], first, hidden), hide_after(scores[s], last, hidden);
    _Pragma("unroll 1") for (int key = lane_index() % 4; is_spoiled && key < BLOCK; key += 4)
      UNROLL for (int row = 0; row < 2; ++row)
        if (is_marked(key) && key >= first[row] && key <= last[row]) softmax[s].sum[row] = __uint_as_float(0x7fffffff);
  }
}

DEVICE void store(Accumulator (&sums)[PARTS], const Softmax& softmax, const Results& results, const Sequences& all,
                  const Tile& tile, Packing packing, int strip) {
  UNROLL for (int row = 0; row < 2; ++row) {
    const int own = own_row(strip, row), token = tile.token + packing.token(own), head = tile.head + packing.head(own);
    const bool exists = packing.token(own) < tile.tokens, leads = exists && lane_index() % 4 == 0;
    if (results.partial_sums) {
      const int at = ((tile.row * all.queries + token) * all.heads + head) * results.pieces + tile.piece;
      if (leads) reinterpret_cast<float2*>(results.partial_totals)[at] = {softmax.total_peak[row], softmax.total[row]};
      if (exists) store_row(results.partial_sums + at * all.width, sums, row, all.width);
      continue;
    }
    const float total = softmax.total[row] == 0.f ? 1.f : softmax.total[row], factor = reciprocal_fast(total);
    if (results.lse && leads)
      results.lse[(tile.row * all.heads + head) * all.queries + token] = softmax.total_peak[row] + log2_fast(total);
    // A row with an Inf or NaN becomes all NaN, as it would if the value at fault had been screened.
    Fragment rounded[PARTS];
    u32 noted = 0;
    UNROLL for (int i = row; i < 16 * PARTS; i += 2) {
      const float* const pair = sums[i / 16] + i % 16 * 2;
      rounded[i / 16][i % 16] = pack(fmaf(pair[0], factor, 0.f), fmaf(pair[1], factor, 0.f));
      noted = fma_x2(rounded[i / 16][i % 16], 0, noted);
    }
    noted |= __shfl_xor_sync(~0u, noted, 1), noted |= __shfl_xor_sync(~0u, noted, 2);
    if (noted) UNROLL for (int i = row; i < 16 * PARTS; i += 2) rounded[i / 16][i % 16] = 0x7fff7fff;
    u16* const to = results.out + (tile.row * results.out_row + token * results.out_token + head * results.out_head);
    store_rounded_row(to, rounded, row, exists ? all.width : 0);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, PARTS == 1 ? 3 : 2) attention_forward_mma(
    OPERAND(q), OPERAND(k), OPERAND(v), u16* out, i64 out_row, i64 out_token, i64 out_head,
    float* lse, float* partial_sums, float* partial_totals,
    const int* table, i64 table_stride, int table_words, int page_size, int page_count, int pack, int pieces,
    float scale, SEQUENCES_PARAMETERS, ORDER_PARAMETERS) {
  const Sequences all{SEQUENCES_ARGUMENTS};
  const Order order{ORDER_ARGUMENTS};
  const Tile tile = locate(all, order, order[blockIdx.x], pack, partial_sums);
  if (!tile.tokens) return;
  const Packing packing{pack};
  const Interior interior(all, tile);
  const bool finds_values = threadIdx.x >= BLOCK;
  const bool has_rows = __any_sync(~0u, own_row(0, 0) < tile.tokens * pack);
  const bool has_both = __any_sync(~0u, own_row(1, 0) < tile.tokens * pack);
  const Finder finder{tile, {table, table_words}, table_stride, page_size, page_count,
                      finds_values ? v_row : k_row, finds_values ? v_token : k_token};
  const u16 *const k = OF(k).at(0, 0, tile.head / u32(group)), *const v = OF(v).at(0, 0, tile.head / u32(group));

  const auto request_keys = [&](int block) {
    request_block(KEYS, k, block, width);
    if (tile.tokens * pack <= 16) prefetch_values(v, block, width);
  };

  if (tile.begin < tile.end) {
    const int2 entry = finder.request(tile.begin);
    _Pragma("unroll 1") for (int i = 0; i < ROWS / 16; ++i) {
      const int row = threadIdx.x / 8 + 16 * i, token = packing.token(row);
      const u16* const from = OF(q).at(tile.row, tile.token + token, tile.head + packing.head(row));
      request_row(memory().queries[i / 4], i % 4, from, token < tile.tokens, width);
    }
    finder.store(tile.begin, entry);
    sync_block_unfenced();
    request_keys(tile.begin);
  }

  Sums sums = {};
  Softmax softmax[STRIPS];
  float4 closed[STRIPS][8 * PARTS];  // in local memory, since the compiler cannot tell where `totals` points
  _Pragma("unroll 1") for (int block = tile.begin; block < tile.end;) {
    const bool is_first = block == tile.begin;
    _Pragma("unroll 1") do {
      const bool is_edge = !interior.holds(block);
      const int2 entry = finder.request(block + 1);
      cp_async_wait<0>();
      sync_block_unfenced();
      request_block(VALUES, v, block, width);
      Scores scores;
      if (has_both) multiply_keys<STRIPS>(scores);
      else if (has_rows) multiply_keys<1>(scores);
      finder.store(block + 1, entry);
      cp_async_wait<0>();
      if (is_edge) screen_values();
      sync_block_unfenced();
      if (block + 1 < tile.end) request_keys(block + 1);
      if (has_rows) {
        if (is_edge) hide(scores, softmax, all, tile, packing, block);
        if (has_both) add_values<STRIPS>(sums, softmax, scores, scale);
        else add_values<1>(sums, softmax, scores, scale);
      }
    } while (++block < tile.end && u32(block) % (PIECE / BLOCK));
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      const Totals<1> totals{closed[opaque(s)]};
      const Softmax::Shares shares = softmax[s].close_piece();
      if (!is_first) totals.add_to(sums[s], shares);
      if (block < tile.end) totals.take(sums[s]);
    }
  }
  const Results results{out, out_row, out_token, out_head, lse, partial_sums, partial_totals, pieces};
  if (has_rows) UNROLL for (int s = 0; s < STRIPS; ++s) store(sums[s], softmax[s], results, all, tile, packing, s);
}
