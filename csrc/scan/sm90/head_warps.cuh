// The layout of decay.cu and finish.cu. A warp takes one head of a chunk, and lane l has tokens l, l + 32, and so on.
//
// Heads are the innermost axis of dt and its gradient, and tokens that of the workspace. So a thread block takes
// neighbouring heads, and transposes those two in shared memory.
#pragma once
#include "scan/spans.cuh"

constexpr int HEADS = THREADS / 32, RUNS = CHUNK / 32;
using Runs = float[RUNS];  // a value for each of a lane's tokens
using HeadTile = float[HEADS][CHUNK + 32 / HEADS];  // the padding avoids bank conflicts
static_assert(sizeof(HeadTile) <= SHARED_BYTES, "the route declares too little shared memory");

struct Steps { const void *dt, *A, *bias; i64 row, token, head; float min, max; int flags; };

// Its tokens are [first, first + count).
struct HeadChunk {
  Span span;
  int first, count;
  DEVICE bool has(int run) const { return 32 * run + lane_index() < count; }
};

struct HeadWarps {
  const Steps& steps;
  const int* spans;
  int batch, length, heads;
  u32 tiles = (heads + HEADS - 1) / HEADS;
  int number = blockIdx.x / tiles, first_head = blockIdx.x % tiles * HEADS;
  bool exists = first_head + threadIdx.x / 32 < heads;  // a warp beyond the heads repeats the last, and stores nothing
  int head = min(first_head + int(threadIdx.x / 32), heads - 1);
  LazyLoad A{steps.A, dtype_code(steps.flags, A_DTYPE), head};
  LazyLoad bias{steps.bias, dtype_code(steps.flags, BIAS_DTYPE), head};

  DEVICE static HeadTile& tile() { return *reinterpret_cast<HeadTile*>(shared); }
  DEVICE float rate() const { return max_nan(A.value(), float(MIN_RATE)); }
  DEVICE float activated(float raw) const { return steps.flags & SOFTPLUS ? softplus(raw) : raw; }

  // A span's chunks are counted from its own start. A thread block takes those that begin inside chunk `number` of the
  // whole batch, at most one of each span, so the grid does not depend on the spans. These may have gaps between them.
  template <class Body>
  DEVICE void for_each_chunk(Body body) const {
    const int opening = number * CHUNK, count = span_count(spans, batch);
    int index = spans ? 0 : opening / length;
    for (int end = spans ? count : 0; end - index > 1;) {
      const int middle = index + (end - index) / 2;
      if (read_span(spans, middle, length).start <= opening) index = middle;
      else end = middle;
    }
    _Pragma("unroll 1") for (; index < count; ++index) {
      const Span span = read_span(spans, index, length);
      const u32 first = span.start + (u32(max(opening - span.start, 0)) + CHUNK - 1) / CHUNK * CHUNK;
      if (first < span.end && first - opening < CHUNK)
        body(HeadChunk{span, int(first), min(span.end - int(first), CHUNK)});
      if (span.end - opening >= CHUNK) return;
    }
  }

  // Calls visit(turn, token, head) for this thread's elements of the transposed tile.
  template <class Visit>
  DEVICE static void for_each_transposed(Visit visit) {
    UNROLL for (int turn = 0; turn < RUNS; ++turn) visit(turn, 32 * turn + threadIdx.x / HEADS, threadIdx.x % HEADS);
  }

  DEVICE void request_dt(LazyLoad (&dt)[RUNS], const HeadChunk& chunk) const {
    const int row = chunk.first / length, first = chunk.first - row * length;
    for_each_transposed([&](int turn, int token, int of) {
      const i64 at = row * steps.row + min(first_head + of, heads - 1) * steps.head;
      dt[turn] = LazyLoad(steps.dt, dtype_code(steps.flags, DT_DTYPE),
                          at + (first + min(token, chunk.count - 1)) * steps.token);
    });
  }

  // Gives dt plus its bias.
  DEVICE void receive_dt(Runs& raw, const LazyLoad (&dt)[RUNS]) const {
    for_each_transposed([&](int turn, int token, int of) { tile()[of][token] = dt[turn].value(); });
    sync_block_unfenced();
    UNROLL for (int run = 0; run < RUNS; ++run)
      raw[run] = tile()[threadIdx.x / 32][32 * run + lane_index()] + bias.value();
  }
};

// Replaces each value with the sum of those up to it, or from it on if BACKWARD. Sums restart every `period` runs.
template <bool BACKWARD = false>
DEVICE void accumulate(Runs& values, int period = RUNS) {
  const int lane = BACKWARD ? 31 - lane_index() : lane_index();
  UNROLL for (int distance = 1; distance < 32; distance *= 2)
    UNROLL for (float& value : values) {
      const float other = BACKWARD ? __shfl_down_sync(~0u, value, distance) : __shfl_up_sync(~0u, value, distance);
      if (lane >= distance) value += other;
    }
  float carry = 0.f;
  UNROLL for (int i = 0; i < RUNS; ++i) {
    float& value = values[BACKWARD ? RUNS - 1 - i : i];
    const float total = __shfl_sync(~0u, value, BACKWARD ? 0 : 31);
    value += carry;
    carry = (i + 1 & period - 1) == 0 ? 0.f : carry + total;
  }
}
