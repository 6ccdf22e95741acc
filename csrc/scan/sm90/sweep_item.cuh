// The arguments of sweep.cu and lookahead.cu, and their unit of work.
#pragma once
#include "common/ssd_block.cuh"
#include "scan/spans.cuh"

constexpr int CHAINS = 2;

struct Steps {
  const void *dt, *A, *bias;
  i64 dt_row, dt_token, dt_head;
  float dt_min, dt_max;
};

// What handoff.cuh needs. `cuts` has 16 bits for each segment of a sweep with lookahead: the visit at which it ends.
struct Handoffs {
  u16* out;
  i64 out_row, out_token, out_head;
  u8* ready;
  u64 cuts[4];

  DEVICE int end_of(int segment) const {
    const u64 word = segment < 8 ? (segment < 4 ? cuts[0] : cuts[1]) : segment < 12 ? cuts[2] : cuts[3];
    return segment < 0 ? 0 : u16(word >> segment % 4 * 16);
  }
};

struct Problem : Steps {
  Handoffs handoffs;
  const void* initial;
  i64 gap;  // elements between one slot of states and the next
  int batch, length, heads, groups, headdim, dstate, chains_per_group, flags;
  int* spans;
  void* varlen;
  const void* D;
  float* final;
  u16* checkpoints;
  float* row_scales;
  int first_final, programs;

  DEVICE u32 pairs_per_group() const { return u32(chains_per_group + 1) / CHAINS; }
};

// A block's first token, counted within its row of the batch, and how many of its tokens exist.
struct Tokens { int first, live; };

// A work item is a segment of one or two chains. A visit handles one block of their tokens, and visits
// [first_output, visits) have output. The state before them comes from a handoff, or from a `prefix` of visits that
// only advance it, whose number is even. An item with no chains ends the kernel.
struct Item {
  int chains, prefix, first_output, visits;
  int start, end, source, sink;  // the span's tokens, and the slots of the states that the item begins and ends with
  int head[CHAINS], channel[CHAINS], row, group;
  int receives, sends;  // the numbers of its handoffs. These and the slots are -1 if there are none.
  DEVICE int blocks() const { return (end - start + BLOCK - 1) / BLOCK; }
  DEVICE int first_token(int visit) const { return start + BLOCK * (REVERSE ? blocks() - 1 - visit : visit); }
  DEVICE Tokens tokens_of(int visit, int length) const {
    return {first_token(visit) - row * length, min(BLOCK, end - first_token(visit))};
  }
};

// The quotient of numbers below 2²¹, in half the time of an integer division.
DEVICE u32 divide_small(u32 a, u32 b) { return u32((a + 0.5f) * reciprocal_fast(b)); }

DEVICE u32 divide(u32 a, u32 b) { return (a | b) >> 21 ? a / b : divide_small(a, b); }

// Fills in the span and the chains of a pair, or with `only` as 0 or 1, of that chain alone. Pairs are numbered by
// span, group and place. Returns false if there is no such chain.
DEVICE bool locate(Item& item, const Problem& p, u32 pair, int only) {
  const u32 list = divide(pair, p.pairs_per_group()), index = divide(list, p.groups);
  const u32 first_chain = (pair - list * p.pairs_per_group()) * CHAINS + (only > 0);
  const Span span = read_span(p.spans, index, p.length);
  item.start = span.start, item.end = span.end, item.row = p.spans ? span.start / max(p.length, 1) : index;
  item.source = REVERSE ? span.final_slot : span.initial_slot;
  item.sink = REVERSE ? span.initial_slot : span.final_slot;
  const u32 group = list - index * p.groups, p_blocks = u32(p.headdim + (BLOCK_P - 1)) / BLOCK_P;
  const int chains = only < 0 && first_chain + 1 < p.chains_per_group ? 2 : 1;
  const u32 first = group * p.chains_per_group + first_chain, head = p_blocks == 1 ? first : divide(first, p_blocks);
  const int channel = (first - head * p_blocks) * BLOCK_P, next = channel + BLOCK_P * (chains - 1);
  item.group = group, item.chains = chains, item.head[0] = head, item.channel[0] = channel;
  // An absent chain repeats the first.
  item.head[1] = head + (next >= p.headdim), item.channel[1] = next >= p.headdim ? 0 : next;
  return first_chain < p.chains_per_group;
}

// Requests a lane's two values of dt, for a block of one head.
DEVICE void request_dt(LazyLoad (&dt)[2], const Problem& p, int row, int head, Tokens tokens) {
  UNROLL for (int i = 0; i < 2; ++i) {
    const u32 token = tokens.first + min(2 * lane_index() + i, tokens.live - 1);
    const i64 at = (u32(row) * p.dt_row + u32(head) * p.dt_head) + token * p.dt_token;
    dt[i] = LazyLoad(p.dt, dtype_code(p.flags, DT_DTYPE), at);
  }
}
