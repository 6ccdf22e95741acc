// The exact decode step. It recomputes a slot's unfinished block of 64 tokens with a few new tokens appended, so
// its output has the same bits as a scan of the whole sequence.
//
// A thread block is four warps, and takes one piece (the new tokens of one sequence), head and P block. Several
// share an SM, so that one computes while another waits for loads. stream/pool.py describes the pool. The pool keeps no
// queries or gates, because each affects only its own token's output, which is never needed again.
//
// A family's step.cu defines KERNEL, `sync_tiles`, `prefetch_ring`, `store_decays`, `advance` and `write_outputs`, with
// the arithmetic of its own sweep, and then includes this.
#pragma once
#include "ptx/cp_async.cuh"
#include "stream/state.cuh"

static_assert(STEP_TOKENS == THREADS / 8, "a thread copies one vector of one new token");

constexpr u32 SMALL_GRID = 256, NANS = ~0u;

struct Steps { float dt_min, dt_max; int flags; };

DEVICE i64 load_integer(const int* list, u32 index, int words) {
  return words == 1 ? __ldg(list + index) : __ldg(reinterpret_cast<const i64*>(list) + index);
}

// As in stream/pool.py.
struct Mark {
  int first_row, held, reach, blocks;

  // Returns false if the slot cannot go on from `position`.
  DEVICE bool move_to(i64 position, int rows, int window) {
    if (position == 0) return *this = {}, true;
    const i64 kept = position - i64(blocks) * BLOCK;
    const bool is_sound = u32(first_row) < rows && held <= reach && u32(reach) < BLOCK + window;
    const bool is_within = kept >= max(reach - window, 0) && kept <= held;
    return held = kept, is_sound && is_within;
  }
};

// The grid is (heads, P blocks, pieces). `sharers` is the number of heads in a group.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) KERNEL(
    const u16* x, i64 x_row, i64 x_token, i64 x_head, const u16* B, i64 B_row, i64 B_token, i64 B_head,
    const u16* C, i64 C_row, i64 C_token, i64 C_head, const u16* z, i64 z_row, i64 z_token, i64 z_head, u16* out,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    const void* D, float* states, u16* kept_x, u16* kept_B, float* kept_dt, int* marks,
    i64 states_slot, i64 kept_x_slot, i64 kept_B_slot, i64 kept_dt_slot, i64 marks_slot, int record_words,
    const int* slots, const int* pieces, const int* seq_lens, int slot_words, int seq_len_words, int slot_count,
    int padding, int rows, int window,
    int length, int sharers, int headdim, int depth, int flags) {
  const u32 head = blockIdx.x, heads = gridDim.x, piece = blockIdx.z, group = head / sharers;
  const int channel = BLOCK_P * blockIdx.y, channels = headdim - channel, width = padded(headdim);

  // With a table of pieces, all of them are packed into one row of the batch. Without one, each piece is a row.
  u32 row = 0, token = 0, slot;
  int count = length;
  bool is_skipped;
  if (pieces) {
    const int4 entry = __ldg(reinterpret_cast<const int4*>(pieces + piece * PIECE_WORDS));
    token = entry.x, count = entry.y, slot = entry.z, is_skipped = entry.z == SKIPPED;
  } else {
    const i64 given = load_integer(slots, piece, slot_words);
    row = piece, is_skipped = given < 0 || given == padding;
    slot = is_skipped ? slot_count : min(given, i64(slot_count));
  }
  if (count == 0 || (count > STEP_TOKENS && slot < slot_count)) return;
  // A grid too small to fill the SMs is bound by latency, so it prefetches everything that it might need.
  const bool is_small = gridDim.x * gridDim.y * gridDim.z <= SMALL_GRID;
  if (is_small && threadIdx.x >= 64 && threadIdx.x < 64 + STATE_TILES) {
    const int column = min(64 * int(threadIdx.x - 64), depth - 8), bytes = dtype_code(flags, DT_DTYPE) == FP32 ? 4 : 2;
    prefetch_l2(static_cast<const char*>(dt) + (row * dt_row + token * dt_token + head * dt_head) * bytes);
    prefetch_l2(x + row * x_row + token * x_token + head * x_head + channel);
    prefetch_l2(B + row * B_row + token * B_token + group * B_head + column);
    prefetch_l2(C + row * C_row + token * C_token + group * C_head + column);
  }
  const auto out_of = [&](u32 i) { return out + u64((row * length + token + i) * heads + head) * width + channel; };
  const auto fill = [&](u32 filler) {
    _Pragma("unroll 1") for (int i = threadIdx.x / 8; i < count; i += STEP_TOKENS)
      if (channel + threadIdx.x % 8 * 8 < width)
        reinterpret_cast<uint4*>(out_of(i))[threadIdx.x % 8] = {filler, filler, filler, filler};
  };
  if (slot >= slot_count) return fill(is_skipped ? 0 : NANS);

  // Addresses are recomputed where they are used. Keeping them live across the products would spill the state.
  const auto own_record = [&] {
    return marks + opaque(slot) * marks_slot + u64(head * gridDim.y + blockIdx.y) * record_words;
  };
  const auto own_state = [&] {
    return StoredState{states + opaque(slot) * states_slot + (u64(head) * headdim + channel) * depth, channels, depth};
  };
  const auto x_ring = [&] { return kept_x + opaque(slot) * kept_x_slot + u64(head * rows) * width; };
  const auto B_ring = [&] { return kept_B + opaque(slot) * kept_B_slot + u64(group * rows) * depth; };
  const auto dt_ring = [&] { return kept_dt + opaque(slot) * kept_dt_slot + head * rows; };
  RoundedState rounded;
  {
    int* const record = own_record();
    if (threadIdx.x < 2) cp_async_16(Stage().mark() + 16 * threadIdx.x, record + 4 * threadIdx.x, true);
    cp_async_commit();
    rounded.load(record, channels, depth);
  }
  if (threadIdx.x / 32 == 1) prefetch_l2(dt_ring() + min(32 * lane_index(), rows - 1));
  if (is_small && threadIdx.x / 32 == 3) {
    const u16 *const values = x_ring(), *const keys = B_ring();
    prefetch_ring(values, rows * min(width, 128) * 2, keys, rows * depth * 2);
  }
  const i64 seq_len = seq_lens ? load_integer(seq_lens, piece - (pieces != nullptr), seq_len_words) : 0;
  const LazyLoad rate(A, dtype_code(flags, A_DTYPE), head), shift(bias, dtype_code(flags, BIAS_DTYPE), head);
  // One thread loaded the mark for the whole block. If each loaded its own and the caller named a slot twice, warps
  // could see different marks and deadlock at a barrier.
  cp_async_wait<0>();
  sync_tiles();
  const uint4 words = ld_shared_v4(Stage().mark());
  Mark mark{int(words.x), int(words.y), int(words.z), int(words.w)};
  if (seq_lens && !mark.move_to(seq_len - count, rows, window)) return fill(NANS);
  if (mark.blocks <= 0) {
    rounded = {};
  } else if (!ld_shared_v4(Stage().mark() + 4 * IS_ROUNDED_AT).x) {  // the sweeps write only the float32 state
    rounded.round(Stage::KEYS_AT, [&](Accumulator& tile, int n) { own_state().load(tile, n); });
    sync_tiles();  // keys may now be copied in
    rounded.store(own_record(), channels, depth);
  }

  const int first_row = mark.first_row, held = mark.held, end = held + count, reach = max(mark.reach, end);
  const int closed = max(reach - window, 0) / BLOCK * BLOCK;
  const auto ring_row = [&](int offset) { return first_row + offset - (first_row + offset >= rows ? rows : 0); };
  const Stage stage;

  // Takes the block that starts `first` tokens after the last closed one.
  const auto scan_block = [&](int first) {
    const u32 thread = opaque(threadIdx.x), own = thread / 8, vector = thread % 8;
    const int column = channel + 8 * vector, own_row = held + own - first, live = min(BLOCK, end - first);
    u16* const own_x = x_ring() + column;
    u16* const own_B = B_ring() + 8 * vector;
    float* const own_dt = dt_ring();
    const bool has_token = own < count && u32(own_row) < BLOCK;
    const u32 own_at = swizzle_128b(own_row, vector);

    const auto request_step = [&](int i) {
      const int offset = first + min(2 * int(thread) + i, live - 1);
      const bool is_held = offset < held;
      const i64 at = row * dt_row + (token + offset - held) * dt_token + head * dt_head;
      return LazyLoad(is_held ? own_dt : dt, is_held ? FP32 : dtype_code(flags, DT_DTYPE),
                      is_held ? ring_row(offset) : at);
    };
    LazyLoad steps[2] = {rate, rate};
    if (thread < 32) steps[0] = request_step(0), steps[1] = request_step(1);
    // Values past the end must be zeros, since a masked zero times NaN is NaN. Keys past the end are masked later.
    _Pragma("unroll 1") for (int i = own; i < BLOCK; i += STEP_TOKENS) {
      const bool is_held = first + i < held;
      const u32 kept = is_held ? ring_row(first + i) : 0, at = swizzle_128b(i, vector);
      if (is_held || i >= live) cp_async_16(stage.values() + at, own_x + kept * width, is_held && column < width);
      UNROLL for (int n = 0; n < STATE_TILES; ++n)
        if (is_held) cp_async_16(stage.keys(n) + at, own_B + kept * depth + 64 * n, 64 * n + 8 * vector < depth);
    }
    if (has_token) {
      const u16* const key = B + row * B_row + (token + own) * B_token + group * B_head + 8 * vector;
      const u16* const query = C + row * C_row + (token + own) * C_token + group * C_head + 8 * vector;
      const u16* const value = x + row * x_row + (token + own) * x_token + head * x_head + column;
      cp_async_16(stage.values() + own_at, value, column < width);
      UNROLL for (int n = 0; n < STATE_TILES; ++n) {
        cp_async_16(stage.keys(n) + own_at, key + 64 * n, 64 * n + 8 * vector < depth);
        cp_async_16(stage.queries(n) + swizzle_128b(own, vector), query + 64 * n, 64 * n + 8 * vector < depth);
      }
    }
    cp_async_commit();

    if (thread < 32) {
      const LaneInputs inputs{{steps[0].value() + shift.value(), steps[1].value() + shift.value()}, rate.value(), live};
      store_decays(stage.decays(), Steps{dt_min, dt_max, flags}, inputs);
      UNROLL for (int i = 0; i < 2; ++i) {
        const int offset = first + 2 * thread + i;
        if (channel == 0 && offset >= held && offset < end) own_dt[ring_row(offset)] = steps[i].value();
      }
    }
    cp_async_wait<0>();
    sync_tiles();

    if (int* const record = own_record(); first == 0 && thread == 0) {
      *reinterpret_cast<int4*>(record) = {ring_row(closed), end - closed, reach - closed, mark.blocks + closed / BLOCK};
      record[IS_ROUNDED_AT] = 1;
    }
    // The ring has spare rows for one step, so these stores overwrite nothing that another head is still reading.
    if (has_token) {
      const u32 kept = ring_row(held + own);
      if (column < width) *reinterpret_cast<uint4*>(own_x + kept * width) = ld_shared_v4(stage.values() + own_at);
      UNROLL for (int n = 0; n < STATE_TILES; ++n)
        if (head == group * sharers && channel == 0 && 64 * n + 8 * vector < depth)
          *reinterpret_cast<uint4*>(own_B + kept * depth + 64 * n) = ld_shared_v4(stage.keys(n) + own_at);
    }

    if (first + BLOCK > held) {
      const auto request_skip = [&](int p) {
        const u32 within = channel + min(p, channels - 1);
        return LazyLoad(D, dtype_code(flags, D_DTYPE), flags & D_PER_CHANNEL ? head * headdim + within : head);
      };
      const auto gate_of = [&](int i, int p) {
        return z ? z + row * z_row + (token + i) * z_token + head * z_head + channel + p : nullptr;
      };
      write_outputs(rounded, held - first, count, channels, dt_min < 0.f, request_skip, gate_of, out_of);
      __syncwarp();
    }
  };

  // Most steps stay within one block. Inside the loop, they would pay for all that the compiler hoists out of it.
  scan_block(0);
  _Pragma("unroll 1") for (int next = BLOCK; next == closed || next < end; next += BLOCK) {
    // A piece that reaches a third block has closed the first, so memory has the state that this block starts from.
    advance(rounded, own_state(), mark.blocks <= 0 && next == BLOCK, next == closed);
    if (next == closed) rounded.store(own_record(), channels, depth);
    if (next >= end) return;
    scan_block(next);
  }
}
