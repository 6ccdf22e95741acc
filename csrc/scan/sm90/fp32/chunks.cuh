// How the chunked float32 kernels find their tokens and states, as in scan/common_kernels.py.
#pragma once
#include "scan/sm90/fp32/products.cuh"
#include "scan/spans.cuh"

constexpr int TILES = CHUNK / BLOCK;

// A tensor's address, and its strides between batch rows, tokens and heads.
struct Operand { const float* data; i64 row, token, head; };

// A kernel's parameters for one operand, and the Operand that they make.
#define OPERAND(name) const float* name, i64 name##_row, i64 name##_token, i64 name##_head
#define OF(name) Operand{name, name##_row, name##_token, name##_head}

struct Shape {
  const int* spans;
  int batch, length, heads, groups, headdim, dstate;
  DEVICE i64 tokens() const { return batch * length; }
  DEVICE int p_blocks() const { return (headdim + (BLOCK_P - 1)) / BLOCK_P; }  // in one head
  DEVICE i64 state_size() const { return i64(padded(headdim)) * padded(dstate); }  // of one head

  DEVICE Span span_at(int token) const {
    int low = spans ? 0 : token / length;
    for (int high = spans ? span_count(spans, batch) : 0; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      if (read_span(spans, middle, length).start <= token) low = middle;
      else high = middle;
    }
    return read_span(spans, low, length);
  }
};

// Counts through a group's P blocks.
struct PBlock {
  int head, channel = 0;
  DEVICE void advance(const Shape& shape) {
    if ((channel += BLOCK_P) >= shape.headdim) channel = 0, ++head;
  }
};

struct Chunk {
  Span span;
  int first, end, row, in_row;
  DEVICE int tiles() const { return (end - first + BLOCK - 1) / BLOCK; }
  DEVICE int live_in(int tile) const { return min(BLOCK, end - first - BLOCK * tile); }

  DEVICE Source tile(const Operand& of, int tile, int head, int column, int width) const {
    const float* corner = of.data + row * of.row + (in_row + BLOCK * tile) * of.token + head * of.head + column;
    return {corner, of.token, live_in(tile), padded(width) - column};
  }

  // Token `offset` of the chunk. Those beyond its end count as the last: their operands are zeros.
  DEVICE int clamped(int offset) const { return min(first + offset, end - 1); }

  // These return the first head's state before the chunk and after it, or null if there is none.
  DEVICE const float* before(const Shape& shape, const float* checkpoints, const float* initial) const {
    return first == span.start ? at(shape, initial, span.initial_slot) : at(shape, checkpoints, checkpoint_slot(first));
  }
  DEVICE const float* after(const Shape& shape, const float* checkpoints, const float* final) const {
    return end == span.end ? at(shape, final, span.final_slot) : at(shape, checkpoints, checkpoint_slot(end));
  }
  DEVICE static const float* at(const Shape& shape, const float* states, int slot) {
    return states && slot >= 0 ? states + i64(slot) * shape.heads * shape.state_size() : nullptr;
  }
};

// Calls work(chunk) for each of the spans' chunks that begins inside chunk `number` of the whole batch.
template <class Work>
DEVICE void for_each_chunk(const Shape& shape, int number, Work work) {
  const int opening = number * CHUNK, limit = min(opening + CHUNK, shape.batch * shape.length);
  const Span around = shape.span_at(opening);
  int first = min(around.start + (opening - around.start + CHUNK - 1) / CHUNK * CHUNK, around.end);
  _Pragma("unroll 1") while (first < limit) {
    const Span span = shape.span_at(first);
    const Chunk chunk{span, first, min(span.end, first + CHUNK), first / shape.length, first % shape.length};
    work(chunk);
    first = chunk.end;
  }
}
