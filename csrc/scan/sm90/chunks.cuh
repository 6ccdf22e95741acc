// How the chunked backward kernels find their work. They are persistent, and take the chunks in the same order.
//
// They can run side by side, each on its share of the SMs, and keep to about the same heads of the same chunks. Then x,
// dy and the states come from DRAM once, and from L2 for the other readers.
#pragma once
#include "ptx/flags.cuh"
#include "scan/spans.cuh"

constexpr int TILES = CHUNK / BLOCK;

struct Chunk {
  Span span;
  int first, end, row, row_start;
  DEVICE int tiles() const { return (end - first + BLOCK - 1) / BLOCK; }
  DEVICE int first_of(int tile) const { return first + BLOCK * tile; }
  DEVICE int live_in(int tile) const { return min(BLOCK, end - first_of(tile)); }
  DEVICE Coordinates at(int tile, int head, int column) const {
    return ragged(column, row, first_of(tile) - row_start, live_in(tile), head);
  }
};

struct Shape {
  const int* spans;
  int batch, length, heads, groups, headdim, dstate;
  DEVICE i64 tokens() const { return batch * length; }
  DEVICE int p_blocks() const { return (headdim + (BLOCK_P - 1)) / BLOCK_P; }  // in one head
  DEVICE u32 chunks_in_row() const { return (u32(length) + CHUNK - 1) / CHUNK; }

  // Chunks are counted from the start of their span. Without a span table, they are numbered by their place in the row
  // first, so that the rows' last chunks, which are less work, come last. With one, span s begins at number
  // s + start / CHUNK, which leaves some numbers unused.
  DEVICE u32 chunk_numbers() const {
    return spans ? span_count(spans, batch) + batch * length / CHUNK : batch * chunks_in_row();
  }

  // An unused number gives a chunk with no tiles.
  DEVICE Chunk chunk(u32 number) const {
    u32 index = number % batch, place = number / batch;
    if (spans) {
      const auto first_number = [&](u32 at) { return at + read_span(spans, at, length).start / CHUNK; };
      index = 0;
      for (u32 end = span_count(spans, batch); end - index > 1;) {
        const u32 middle = index + (end - index) / 2;
        if (first_number(middle) <= number) index = middle;
        else end = middle;
      }
      place = number - first_number(index);
    }
    const Span span = read_span(spans, index, length);
    const int size = span.end - span.start, skipped = min(place * CHUNK, u32(size)), row = span.start / length;
    return {span, span.start + skipped, span.start + skipped + min(size - skipped, CHUNK), row, row * length};
  }
};

// This thread block's piece of each sum over a group's P blocks. If the sum is `split`, the two thread blocks of a
// cluster take the even and the odd P blocks of the same items. Otherwise each takes items of its own.
struct Piece {
  int per_group, split, first, count, rank = blockIdx.x % 2;

  DEVICE Piece(const Shape& shape, int split_from) : per_group(shape.heads / shape.groups * shape.p_blocks()) {
    split = per_group >= split_from, first = split & rank, count = per_group + split - first >> split;
  }

  // Calls body(kind, rest) for this thread block's share of KINDS × `count` items. The kinds differ in cost, so they
  // are rotated, or a thread block could get the same kind in every round.
  template <u32 KINDS, class Body>
  DEVICE void for_each_item(u32 count, Body body) const {
    const u32 stride = gridDim.x >> split;
    _Pragma("unroll 1") for (u32 item = blockIdx.x >> split; item < KINDS * count; item += stride)
      body((item + item / KINDS * KINDS / stride * (stride % KINDS == 0)) % KINDS, item / KINDS);
  }

  // Calls visit(head, channel) for each of its P blocks of a group.
  template <class Visit>
  DEVICE void for_each_p_block(const Shape& shape, int group, Visit visit) const {
    int head = group * (shape.heads / shape.groups), channel = 0;
    const auto advance = [&] {
      channel += BLOCK_P;
      if (channel >= shape.headdim) channel = 0, ++head;
    };
    if (first) advance();
    _Pragma("unroll 1") for (int left = count; left > 0; --left) {
      visit(head, channel);
      advance();
      if (split) advance();
    }
  }
};

// pairs.cu tells projections.cu which `d_scores` it has stored. Each consumer warp of each quadrant has a flag.
constexpr int QUADRANTS = 3, QUADRANT_FLAGS = 8;

// `list` counts the chunks' numbers, and within each its groups.
DEVICE u8* flags_of(u8* ready, u32 list) { return ready + u64(list) * (QUADRANTS * QUADRANT_FLAGS); }
