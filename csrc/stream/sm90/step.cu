// The exact decode step for Hopper. It recomputes a slot's unfinished block of 64 tokens with a few new tokens
// appended, so its output has the same bits as a scan of the whole sequence.
//
// A thread block is one warpgroup, and takes one piece (the new tokens of one sequence), head and P block. Several
// share an SM, so that one computes while another waits for loads. stream/pool.py describes the pool. The pool keeps no
// queries or gates, because each affects only its own token's output, which is never needed again.
#include "ptx/cp_async.cuh"
#include "ptx/tma.cuh"
#include "stream/sm90/output.cuh"

static_assert(STEP_TOKENS == THREADS / 8, "a thread copies one vector of one new token");

constexpr u32 SMALL_GRID = 256;

struct Steps { float dt_min, dt_max; int flags; };

// Calls visit(pair, address) for this thread's part of a (channels, depth) state. Rows past the end are skipped, unless
// `repeat_last` is set, which gives them the address of the last row.
template <class Visit>
DEVICE void for_each_pair(State& state, float* first, int channels, int depth, bool repeat_last, Visit visit) {
  UNROLL for (int half = 0; half < 2; ++half) {
    float* const row = first + opaque(min(row_of_pair(half), channels - 1) * depth + column_of_pair(0));
    if (!repeat_last && row_of_pair(half) >= channels) continue;
    UNROLL for (int n = 0; n < STATE_TILES; ++n)
      UNROLL for (int i = half; i < 16; i += 2)
        if (64 * n + 8 * (i / 2) < depth)
          visit(state[n] + 2 * i, reinterpret_cast<float2*>(row + 64 * n + 8 * (i / 2)));
  }
}

DEVICE void advance(State& state) {
  const Stage stage;
  Fragment values;
  Written written;
  ldmatrix_trans(values, stage.values());
  weigh(written, values, Columns(stage.decays().write, Offsets()));
  decay_state(state, stage.decays().decay);
  wgmma_fence();
  start_writing(state, written, stage.keys(0));
  wgmma_wait<0>();
  UNROLL for (int n = 0; n < STATE_TILES; ++n) fence_operand(state[n]);
  sync_block();  // the next block may now be copied in
}

// The grid is (heads, P blocks, pieces). `sharers` is the number of heads in a group.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) ssd_step_hopper(
    const u16* x, i64 x_row, i64 x_token, i64 x_head, const u16* B, i64 B_row, i64 B_token, i64 B_head,
    const u16* C, i64 C_row, i64 C_token, i64 C_head, const u16* z, i64 z_row, i64 z_token, i64 z_head, u16* out,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    const void* D, float* states, u16* kept_x, u16* kept_B, float* kept_dt, int4* marks,
    const int* slots, const int* pieces, int slot_words, int slot_count, int rows, int window,
    int length, int groups, int sharers, int headdim, int depth, int flags) {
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
    const i64 given = slot_words == 1 ? __ldg(slots + piece) : __ldg(reinterpret_cast<const i64*>(slots) + piece);
    row = piece, slot = min(u64(given), u64(slot_count)), is_skipped = given < 0;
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
  if (slot >= slot_count) {
    const u32 filler = is_skipped ? 0 : ~0u;  // zero or NaN
    _Pragma("unroll 1") for (int i = threadIdx.x / 8; i < count; i += STEP_TOKENS)
      if (channel + threadIdx.x % 8 * 8 < width)
        reinterpret_cast<uint4*>(out_of(i))[threadIdx.x % 8] = {filler, filler, filler, filler};
    return;
  }

  const u64 entry = u64(slot) * heads + head;
  int4* const own_mark = marks + entry * gridDim.y + blockIdx.y;
  float* const own_state = states + (entry * headdim + channel) * depth;
  if (threadIdx.x == 0) cp_async_16(Stage().mark(), own_mark, true);
  cp_async_commit();
  if (threadIdx.x == 0) tma_prefetch_l2(own_state, min(channels, BLOCK_P) * depth * 4);
  if (is_small && threadIdx.x == 32) {
    tma_prefetch_l2(kept_x + entry * rows * width, rows * min(width, 128) * 2);
    tma_prefetch_l2(kept_B + (u64(slot) * groups + group) * rows * depth, rows * depth * 2);
    prefetch_l2(kept_dt + entry * rows), prefetch_l2(kept_dt + entry * rows + 32);
    prefetch_l2(kept_dt + entry * rows + 64), prefetch_l2(kept_dt + entry * rows + rows - 1);
  }
  const LazyLoad rate(A, dtype_code(flags, A_DTYPE), head), shift(bias, dtype_code(flags, BIAS_DTYPE), head);
  // One thread loaded the mark for the whole block. If each loaded its own and the caller named a slot twice, warps
  // could see different marks and deadlock at a barrier.
  cp_async_wait<0>();
  sync_block();
  const uint4 mark = ld_shared_v4(Stage().mark());

  const int first_row = mark.x, held = mark.y, end = held + count, reach = max(int(mark.z), end);
  const int closed = max(reach - window, 0) / BLOCK * BLOCK;
  const auto ring_row = [&](int offset) { return first_row + offset - (first_row + offset >= rows ? rows : 0); };
  const Stage stage;
  State state = {};

  _Pragma("unroll 1") for (int first = 0; first < end; first += BLOCK) {
    // Addresses are recomputed in each iteration. Keeping them live across the wgmmas would spill the state.
    const u32 thread = opaque(threadIdx.x), own = thread / 8, vector = thread % 8;
    const int column = channel + 8 * vector, own_row = held + own - first, live = min(BLOCK, end - first);
    u16* const own_x = kept_x + entry * rows * width + column;
    u16* const own_B = kept_B + (u64(slot) * groups + group) * rows * depth + 8 * vector;
    float* const own_dt = kept_dt + entry * rows;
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
    if (first == 0 && mark.w > 0)
      for_each_pair(state, own_state, channels, depth, true, [](float* pair, const float2* at) {
        const float2 value = __ldcs(at);
        pair[0] = value.x, pair[1] = value.y;
      });

    if (thread < 32) {
      LaneDecays decays[1];
      const LaneInputs inputs{{steps[0].value() + shift.value(), steps[1].value() + shift.value()}, rate.value(), live};
      compute_decays(decays, Steps{dt_min, dt_max, flags}, {inputs});
      decays[0].store(stage.decays());
      UNROLL for (int i = 0; i < 2; ++i) {
        const int offset = first + 2 * thread + i;
        if (channel == 0 && offset >= held && offset < end) own_dt[ring_row(offset)] = steps[i].value();
      }
    }
    cp_async_wait<0>();
    sync_block();

    if (first == 0 && thread == 0)
      *own_mark = {ring_row(closed), end - closed, reach - closed, int(mark.w) + closed / BLOCK};
    // The ring has spare rows for one step, so these stores overwrite nothing that another head is still reading.
    if (has_token) {
      const u32 kept = ring_row(held + own);
      if (column < width) *reinterpret_cast<uint4*>(own_x + kept * width) = ld_shared_v4(stage.values() + own_at);
      UNROLL for (int n = 0; n < STATE_TILES; ++n)
        if (head == group * sharers && channel == 0 && 64 * n + 8 * vector < depth)
          *reinterpret_cast<uint4*>(own_B + kept * depth + 64 * n) = ld_shared_v4(stage.keys(n) + own_at);
    }

    if (first + BLOCK > held) {
      const auto request_skip = [&](int half) {
        const u32 within = channel + min(row_of_pair(half), channels - 1);
        return LazyLoad(D, dtype_code(flags, D_DTYPE), flags & D_PER_CHANNEL ? head * headdim + within : head);
      };
      const LazyLoad skips[2] = {request_skip(0), request_skip(1)};
      AccumulatorN16 y;
      read_out(y, state, held - first, dt_min < 0.f);
      // This loop is not unrolled, because a decode step runs it once, with a cold instruction cache.
      _Pragma("unroll 1") for (int e = 0; e < 4; ++e) {
        const int i = e / 2 * 8 + column_of_pair(0) + e % 2, at = held - first + i;
        if (i >= count) break;
        UNROLL for (int half = 0; half < 2; ++half) {
          const int p = row_of_pair(half), j = 2 * half;
          if (u32(at) >= BLOCK || p >= channels) continue;
          const u16 value = *reinterpret_cast<const u16*>(shared + swizzle_128b(at, p / 8) + p % 8 * 2);
          const u16* const gate = z ? z + row * z_row + (token + i) * z_token + head * z_head + channel + p : nullptr;
          const float sum = e == 0 ? y[j] : e == 1 ? y[j + 1] : e == 2 ? y[j + 4] : y[j + 5];
          out_of(i)[p] = finished(sum, value, skips[half].value(), gate);
        }
      }
      __syncwarp();
    }
    if (first + BLOCK < end || first + BLOCK == closed) advance(state);
    if (first + BLOCK == closed)
      for_each_pair(state, own_state, channels, depth, false,
                    [](const float* pair, float2* at) { *at = {pair[0], pair[1]}; });
  }
}
