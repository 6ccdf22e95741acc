// What pairs.cu and projections.cu share: how they find their tokens and states, as in scan/common_kernels.py, and
// their pipeline of copies.
#pragma once
#include "scan/sm80/shape.cuh"

constexpr int TILES = CHUNK / BLOCK;

// Where the states on one side of a chunk are kept: among the checkpoints, or at a span's edge in a tensor of its own.
struct Boundary {
  bool is_edge;
  int slot;

  // Returns the slot's first element, or null if there is no such state.
  template <class T>
  DEVICE const T* in(const T* checkpoints, const T* edges, i64 slot_size) const {
    const T* const tensor = is_edge ? edges : checkpoints;
    return tensor && slot >= 0 ? tensor + slot * slot_size : nullptr;
  }
};

// Up to CHUNK tokens of one span. `first` counts through the whole batch.
struct Chunk {
  int first, count, row, in_row;
  Boundary before, after;

  DEVICE int clamped(int offset) const { return first + min(offset, count - 1); }

  // 64 columns of one tile of tokens.
  DEVICE TileSource tile(const Operand& of, int tile, int head, int column, int width) const {
    return {of.at(row, in_row + BLOCK * tile, head) + column, of.token, count - BLOCK * tile, width - column};
  }
};

// Calls work(chunk) for each of the spans' chunks that begins inside chunk `number` of the whole batch. A span has at
// most one such.
template <class Work>
DEVICE void for_each_chunk(const Shape& shape, int number, Work work) {
  const int opening = number * CHUNK, spans = span_count(shape.spans, shape.batch);
  int index = shape.spans ? 0 : opening / shape.length;
  for (int beyond = shape.spans ? spans : 0; beyond - index > 1;) {
    const int middle = index + (beyond - index) / 2;
    (read_span(shape.spans, middle, shape.length).start <= opening ? index : beyond) = middle;
  }
  _Pragma("unroll 1") for (; index < spans; ++index) {
    const Span span = read_span(shape.spans, index, shape.length);
    if (span.start - opening >= CHUNK) return;
    const int first = opening + ((span.start - opening) & (CHUNK - 1)), left = span.end - first;
    if (left <= 0) continue;
    const bool opens = first == span.start, closes = left <= CHUNK;
    work(Chunk{first, min(left, CHUNK), first / shape.length, first % shape.length,
               {opens, opens ? span.initial_slot : checkpoint_slot(first)},
               {closes, closes ? span.final_slot : checkpoint_slot(first) + 1}});
  }
}

// Counts through the P blocks of a group's heads.
struct HeadPart {
  int head, channel = 0;
  DEVICE void advance(int headdim) {
    channel += BLOCK_P;
    if (channel >= headdim) channel = 0, ++head;
  }
};

// Runs STAGES - 1 steps ahead of the arithmetic. request(step, stage) starts a step's copies, and is called for the
// steps in order, and for some past the last.
template <class Request>
struct Pipeline {
  Request request;
  int step = 0, stage = 0;  // of the next request

  DEVICE explicit Pipeline(Request request) : request(request) {
    _Pragma("unroll 1") while (step < STAGES - 1) issue();
  }
  DEVICE void issue() {
    request(step++, stage);
    cp_async_commit();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  // Waits for the next step's copies, and for every warp to finish the last step. Returns its stage.
  DEVICE int next() {
    cp_async_wait<STAGES - 2>();
    sync_block_unfenced();
    issue();
    return stage;
  }
};
