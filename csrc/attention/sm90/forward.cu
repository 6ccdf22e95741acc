// out = softmax(scale·q·kᵀ)·v on Hopper, for prefill and decode alike, so that they cannot differ in a bit.
//
// The kernel is persistent and warp-specialised. The rows of a tile are the `pack` heads of each of its tokens, which
// share their keys. Each consumer warpgroup owns 64 rows. The producer warpgroup has a warp that schedules tiles and
// loads their queries, one that loads keys, one that loads values, and one that screens those.
//
// A warpgroup starts the scores of a block together with the weighted sum of the block before, and computes the softmax
// under the latter. Warpgroups take turns to start theirs, so that one's products also run under another's softmax.
#include "attention/sm90/forward_pipeline.cuh"
#include "attention/softmax.cuh"
#include "common/store_tile.cuh"
#include "ptx/griddepcontrol.cuh"

struct Consumer {
  Pipeline pipe;
  const Sequences& all;
  const Results& results;
  float scale;
  int pack, warp;
  int reciprocal = 65535 / u32(pack) + 1;  // divides a row's number by `pack`

  DEVICE int warpgroup() const { return warp / 4; }
  DEVICE int own_row(int row) const { return 16 * warp + lane_index() / 4 + 8 * row; }
  DEVICE int token_of(int row) const { return own_row(row) * reciprocal >> 16; }
  DEVICE void take_turn() const { if (WARPGROUPS > 1) wait_for_turn(1 + warpgroup()); }
  DEVICE void end_turn() const { if (WARPGROUPS > 1) pass_turn(1 + (warpgroup() + 1) % WARPGROUPS); }

  // For a warpgroup that has no row of the tile, as in decoding.
  DEVICE void sit_out(int blocks) {
    if (!blocks) return;
    pipe.q.wait_full(), pipe.q.release();
    _Pragma("unroll 1") for (int block = 0; block <= blocks; ++block) {
      if (block < blocks) pipe.k.wait_full(), pipe.k.release();
      if (block && block < blocks) take_turn(), end_turn();
      if (block) pipe.v.wait_full(), pipe.v.release();
    }
  }

  DEVICE void attend(const Tile& tile) {
    const auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };
    const int begin = uniform(tile.begin), end = uniform(tile.end);
    if (64 * warpgroup() >= uniform(tile.tokens) * pack) return sit_out(end - begin);
    Interior interior(all, tile);
    interior.begin = uniform(interior.begin), interior.end = uniform(interior.end);
    const int position[2] = {tile.position + token_of(0), tile.position + token_of(1)};
    const auto first_seen = [&](int row, int block) { return position[row] - all.behind - block * BLOCK; };
    const auto last_seen = [&](int row, int block) {
      return min(position[row] + all.ahead, tile.length - 1) - block * BLOCK;
    };

    Accumulator sums[PARTS], scores[BLOCK / 64];
    Fragment weights[BLOCK / 64];
    Softmax softmax;
    float kept[2];
    const Totals<32> totals{reinterpret_cast<float4*>(pipe.shared.totals[warp]) + lane_index()};

    const auto start_block = [&] {
      start_scores<ROWS>(scores, pipe.q_stage() + warpgroup() * part_bytes(64), pipe.k_stage());
    };
    const auto weigh_block = [&](int block) {
      fence_operands(scores);
      pipe.k.release();
      if (block == end - 1) pipe.q.release();
      const float hidden = __int_as_float(0xff800000);
      if (block < interior.begin) hide_before(scores, {first_seen(0, block), first_seen(1, block)}, hidden);
      if (block >= interior.end) hide_after(scores, {last_seen(0, block), last_seen(1, block)}, hidden);
      return softmax.weigh(scores, scale, kept);
    };
    // A query that sees a value which the screener has replaced gives NaN.
    const auto note_spoiled = [&](int block) {
      if (interior.holds(block)) return;
      const u32* marks = pipe.shared.spoiled[pipe.v.index()];
      if (!__any_sync(~0u, marks[lane_index() % (BLOCK / 32)])) return;
      _Pragma("unroll 1") for (int key = lane_index() % 4; key < BLOCK; key += 4)
        UNROLL for (int row = 0; row < 2; ++row)
          if (marks[key / 32] >> key % 32 & 1 && key >= first_seen(row, block) && key <= last_seen(row, block))
            softmax.sum[row] = __int_as_float(0x7fffffff);
    };
    const auto end_sum = [&] {
      wgmma_wait<0>();
      fence_operands(sums), fence_operands(weights);
      pipe.v.release();
    };

    if (begin < end) {
      pipe.q.wait_full(), pipe.k.wait_full();
      start_block();
      clear(sums);
      wgmma_wait<0>();
      weigh_block(begin);
      narrow(weights, scores);
      _Pragma("unroll 1") for (int block = begin + 1; block < end; ++block) {
        pipe.k.wait_full();
        take_turn();
        start_block();
        pipe.v.wait_full();
        start_weighted_sum(sums, weights, pipe.v_stage());
        end_turn();
        note_spoiled(block - 1);
        const bool opens_piece = u32(block) % PIECE_BLOCKS == 0;
        Softmax::Shares shares;
        if (opens_piece) shares = softmax.close_piece();
        wgmma_wait<1>();
        const bool has_moved = weigh_block(block);
        fence_operands(scores);
        // This passes at once. Without its branch, ptxas waits for the sum before the softmax, which is better only
        // if the sum is short.
        if (PARTS > 1) pipe.v.wait_full();
        end_sum();
        narrow(weights, scores);
        if (opens_piece) {
          if (block - PIECE_BLOCKS > begin) totals.add_to(sums, shares);
          totals.take(sums);
        } else if (has_moved) {
          for_elements(sums, [&](float& sum, int row, int) { sum *= kept[row]; });
        }
      }
      pipe.v.wait_full();
      start_weighted_sum(sums, weights, pipe.v_stage());
      note_spoiled(end - 1);
      const Softmax::Shares shares = softmax.close_piece();
      end_sum();
      if (u32(end - 1) / PIECE_BLOCKS > u32(begin) / PIECE_BLOCKS) totals.add_to(sums, shares);
    } else {
      clear(sums);
    }
    if (results.partial_sums) store_piece(tile, sums, softmax);
    else store(tile, sums, softmax);
  }

  struct Query { int token, head; };

  DEVICE Query query_of(const Tile& tile, int row) const {
    return {tile.token + token_of(row), tile.head + own_row(row) - token_of(row) * pack};
  }

  DEVICE void store_piece(const Tile& tile, Accumulator (&sums)[PARTS], const Softmax& softmax) const {
    UNROLL for (int row = 0; row < 2; ++row) {
      const Query query = query_of(tile, row);
      if (own_row(row) >= tile.tokens * pack) continue;
      const int at = ((tile.row * all.queries + query.token) * all.heads + query.head) * results.pieces + tile.piece;
      if (lane_index() % 4 == 0)
        reinterpret_cast<float2*>(results.partial_totals)[at] = {softmax.total_peak[row], softmax.total[row]};
      store_row(results.partial_sums + at * all.width, sums, row, all.width);
    }
  }

  DEVICE void store(const Tile tile, Accumulator (&sums)[PARTS], const Softmax& softmax) const {
    float factor[2];
    i64 at[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const float total = softmax.total[row] == 0.f ? 1.f : softmax.total[row];
      factor[row] = reciprocal_fast(total);
      const Query query = query_of(tile, row);
      at[row] = tile.row * results.out_row + query.token * results.out_token + query.head * results.out_head;
      if (results.lse && lane_index() % 4 == 0 && own_row(row) < tile.tokens * pack)
        results.lse[(tile.row * all.heads + query.head) * all.queries + query.token] =
            softmax.total_peak[row] + log2_fast(total);
    }
    for_elements(sums, [&](float& sum, int row, int) { sum = fmaf(sum, factor[row], 0.f); });
    Fragment rounded[PARTS];
    narrow(rounded, sums);
    // A row with an Inf or NaN becomes all NaN, as it would if the value at fault had been screened.
    u32 noted[4] = {};
    UNROLL for (int i = 0; i < 16 * PARTS; ++i) noted[i % 4] = fma_x2(rounded[i / 16][i % 16], 0, noted[i % 4]);
    if (__any_sync(~0u, noted[0] | noted[1] | noted[2] | noted[3]))
      UNROLL for (int row = 0; row < 2; ++row)
        if (__ballot_sync(~0u, noted[row] | noted[row + 2]) >> lane_index() / 4 * 4 & 15)
          UNROLL for (int i = row; i < 16 * PARTS; i += 2) rounded[i / 16][i % 16] = 0x7fff7fff;
    // A lane stores only to its own two rows, so any line through those two serves as the tile's place.
    const i64 stride = (at[1] - at[0]) >> 3;
    u16* const first = results.out + at[0] - lane_index() / 4 * stride;
    UNROLL for (int part = 0; part < PARTS; ++part) {
      const Place place{first + 64 * part, stride, tile.tokens * pack - 16 * warp, all.width - 64 * part};
      store_through(shared_address(pipe.shared.totals[warp]), rounded[part], place);
    }
    __syncwarp();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_forward_hopper(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    u16* out, i64 out_row, i64 out_token, i64 out_head, float* lse, float* partial_sums, float* partial_totals,
    const int* table, i64 table_stride, int table_words, int page_size, int page_count, int pack, int pieces,
    float scale, SEQUENCES_PARAMETERS, SCHEDULE_PARAMETERS, int box_keys, int box_rows, int are_read_once) {
  extern __shared__ __align__(1024) char memory[];
  Pipeline pipe(*reinterpret_cast<Shared*>(memory));
  const Sequences all{SEQUENCES_ARGUMENTS};
  if (partial_sums) griddepcontrol_launch_dependents();
  if (threadIdx.x == 0) pipe.initialise();
  if (threadIdx.x == 32 && capacity) prefetch_tensormap(q), prefetch_tensormap(k), prefetch_tensormap(v);
  if (parts_of(all) < PARTS)  // TMA never fills the last part
    for (u32 at = 16 * threadIdx.x; at < Q_STAGES * Q_BYTES + 2 * STAGES * BLOCK_BYTES; at += 16 * THREADS)
      st_shared_zero_v4(shared_address(memory) + at);
  sync_block();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= CONSUMER_WARPS) {
    if (WARPGROUPS > 1) setmaxnreg_dec<WARPGROUPS == 2 ? 56 : 32>();
    if (warp == CONSUMER_WARPS) {
      const Schedule schedule{SCHEDULE_ARGUMENTS};
      schedule.run(pipe.queue, [&](Schedule::Item item) { return locate(all, schedule, item, pack, partial_sums); },
                   [&](const Tile& tile) { load_queries(pipe, all, q, tile, box_rows); });
    } else if (warp < CONSUMER_WARPS + 3) {
      const Pages pages{{table, table_words}, table_stride, page_size, page_count, box_keys, bool(are_read_once)};
      const bool of_values = warp == CONSUMER_WARPS + 2;
      load_blocks(pipe, all, pages, of_values ? v : k, of_values);
    } else {
      screen_values(pipe, all);
    }
  } else {
    if (WARPGROUPS > 1) setmaxnreg_inc<WARPGROUPS == 2 ? 224 : 160>();
    const Results results{out, out_row, out_token, out_head, lse, partial_sums, partial_totals, pieces};
    Consumer consumer{pipe, all, results, scale, pack, warp};
    if (consumer.warpgroup() == WARPGROUPS - 1) consumer.end_turn();
    consumer.pipe.queue.for_each([&](const Tile& tile) { consumer.attend(tile); });
  }
}
