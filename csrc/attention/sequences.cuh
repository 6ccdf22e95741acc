// Where the sequences of a call lie. attention/common_kernels.py is the same for Triton.
#pragma once
#include "common/base.cuh"

#define SEQUENCES_PARAMETERS                                                                                         \
  const int *offsets, const int *key_starts, const int *key_ends, int offset_words, int start_words, int end_words, \
      int sequences, int queries, int capacity, int heads, int group, int width, int behind, int ahead
#define SEQUENCES_ARGUMENTS                                                                                   \
  {offsets, offset_words}, {key_starts, start_words}, {key_ends, end_words}, sequences, queries, capacity, heads, \
      group, width, behind, ahead

// An int32 or int64 tensor, which has one or two words to an element. An absent one has none.
struct Integers {
  const int* data;
  int words;

  // An element's first and last word. Nothing waits for them until they are clamped.
  DEVICE int2 load(i64 index) const { return {__ldg(data + index * words), __ldg(data + index * words + words - 1)}; }

  DEVICE int clamped(int2 element, int most) const {
    return element.y < 0 ? 0 : words == 2 && element.y ? most : min(u32(element.x), u32(most));
  }

  DEVICE int clamped(i64 index, int most) const { return clamped(load(index), most); }
};

struct Range { int start, count; };

struct Sequences {
  Integers offsets, key_starts, key_ends;
  int sequences, queries, capacity, heads, group, width, behind, ahead;

  DEVICE bool are_packed() const { return offsets.words; }

  // The queries before the first packed sequence count as sequence -1, and those after the last as one more.
  DEVICE Range queries_of(int sequence) const {
    if (!are_packed()) return {0, queries};
    const int start = sequence < 0 ? 0 : offsets.clamped(sequence, queries);
    const int end = sequence < sequences ? offsets.clamped(sequence + 1, queries) : queries;
    return {start, max(end - start, 0)};
  }

  DEVICE Range keys_of(int sequence) const {
    if (sequence < 0 || sequence >= sequences) return {0, 0};
    const int start = key_starts.words ? key_starts.clamped(sequence, capacity) : 0;
    const int end = key_ends.words ? key_ends.clamped(sequence, capacity) : capacity;
    return {start, max(end - start, 0)};
  }

  // Tiles of packed tokens are numbered with no table: those of sequence s start at slot cuts[s] / size + s + 1, which
  // leaves room for all of them. This turns `slot` into the tile's number in its sequence, which it returns.
  DEVICE int find(int& slot, const Integers& cuts, int limit, int size) const {
    int low = -1, first = 0;
    for (int high = sequences; low < high;) {
      const int middle = (low + high + 1) >> 1, start = cuts.clamped(middle, limit) / u32(size) + middle + 1;
      if (start <= slot) low = middle, first = start;
      else high = middle - 1;
    }
    slot -= first;
    return low;
  }

  // The packed sequence that holds this query.
  DEVICE int holder_of(int token) const {
    int low = -1;
    for (int high = sequences; low < high;) {
      const int middle = (low + high + 1) >> 1;
      if (offsets.clamped(middle, queries) <= token) low = middle;
      else high = middle - 1;
    }
    return low;
  }
};
