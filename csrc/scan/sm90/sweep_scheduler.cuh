// The scheduler warp of sweep.cu. It chooses the thread block's work items, and queues them for the other warps.
//
// Pairs of chains are dealt in rounds, one to a thread block. If the last round would leave SMs idle, its pairs are cut
// into single chains or into segments to occupy them. A state takes the same steps however its work is cut, so the
// schedule changes no bit.
#pragma once
#include "scan/sm90/sweep_pipeline.cuh"

// Returns the block at which segment k of `segments` begins. A segment first recomputes the state up to its start, at a
// fraction of a block's full cost, so later segments are shorter and all finish together.
DEVICE int segment_start(int blocks, int k, int segments, bool paired) {
  if (k == segments) return blocks;
  const float log2_ratio = paired ? -0.68f : -0.6f;  // of a segment's length to that of the one before
  const float share = (1.f - exp2_fast(log2_ratio * k)) * reciprocal_fast(1.f - exp2_fast(log2_ratio * segments));
  return k == 0 ? 0 : min(blocks, int(blocks * share + 1.f)) / 2 * 2;
}

struct Schedule {
  u32 p_blocks, chains_per_group, pairs_per_group, first_span = 0, pairs = 0;
  bool has_long_spans = false;  // on average

  DEVICE explicit Schedule(const Problem& p) {
    p_blocks = (p.headdim + (BLOCK_P - 1)) / BLOCK_P;
    chains_per_group = p.heads / p.groups * p_blocks, pairs_per_group = (chains_per_group + 1) / CHAINS;
    // The spans before and after those of `cu_seqlens` are usually empty. Skipping them leaves more SMs for segments.
    const auto is_idle = [&](int index) {
      const Span outer = read_span(p.spans, index, p.length);
      return outer.start == outer.end && outer.initial_slot < 0 && outer.final_slot < 0;
    };
    const int spans = span_count(p.spans, p.batch);
    if (spans == 0) return;
    first_span = is_idle(0);
    const u32 busy = max(spans - int(first_span) - is_idle(spans - 1), 0);
    pairs = busy * pairs_per_group * p.groups, has_long_spans = p.batch * p.length / (8 * BLOCK) >= busy;
  }

  // Ticket t is place t % programs of round t / programs. Returns false if it has no work.
  DEVICE bool find(Item& item, const Problem& p, u32 ticket) const {
    const u32 place = ticket % p.programs, round = min(pairs - (ticket - place), u32(p.programs));
    // When states are updated in place, one segment could read the initial state after another has overwritten it.
    const u32 max_segments = !HAS_OUTPUT || (MODE == FORWARD_SWEEP && p.flags & IN_PLACE) ? 1 : MAX_SEGMENTS;
    // With two or three SMs for a pair, segments of the pair beat single chains, unless they are short.
    const u32 sms = p.programs / round;
    const bool paired = chains_per_group == 1 || sms == 1 || (sms < 4 && max_segments > 1 && has_long_spans);
    const u32 units = paired ? round : 2 * round, segments = min(p.programs / units, max_segments);
    const u32 segment = place / units, unit = place % units, pair = ticket - place + (paired ? unit : unit / 2);
    const u32 first_chain = pair % pairs_per_group * CHAINS + (paired ? 0 : unit % 2);
    if (segment >= segments || first_chain >= chains_per_group) return false;

    const Span span = read_span(p.spans, first_span + pair / pairs_per_group / p.groups, p.length);
    item.start = span.start, item.end = span.end, item.row = span.start / max(p.length, 1);
    item.source = REVERSE ? span.final_slot : span.initial_slot;
    item.sink = REVERSE ? span.initial_slot : span.final_slot;
    item.group = pair / pairs_per_group % p.groups;
    item.chains = paired && first_chain + 1 < chains_per_group ? 2 : 1;
    UNROLL for (int chain = 0; chain < CHAINS; ++chain) {  // an absent chain repeats the first
      const u32 index = item.group * chains_per_group + first_chain + (chain < item.chains ? chain : 0);
      item.head[chain] = index / p_blocks, item.channel[chain] = index % p_blocks * BLOCK_P;
    }
    item.reaches_end = HAS_OUTPUT && segment + 1 == segments;
    if (!HAS_OUTPUT) {  // it stops at the last checkpoint
      item.first_output = item.visits = (span.end - span.start - 1) / CHUNK * (CHUNK / BLOCK);
      return item.visits > 0;
    }
    item.first_output = segment_start(item.blocks(), segment, segments, paired);
    item.visits = segment_start(item.blocks(), segment + 1, segments, paired);
    return item.visits > item.first_output || item.reaches_end;
  }
};

DEVICE void prefetch_initial_states(const Problem& p, const Item& item) {
  const DtypeCode dtype = dtype_code(p.flags, INITIAL_DTYPE);
  if (item.source < 0 || dtype == ABSENT || !has_whole_vectors(p.initial, p.dstate)) return;
  const u32 row_bytes = p.dstate * (dtype == FP32 ? 4 : 2);
  for (int chain = 0; chain < item.chains; ++chain) {
    const i64 first_row = (i64(item.source) * p.heads + item.head[chain]) * p.headdim + item.channel[chain];
    const int rows = min(p.headdim - item.channel[chain], BLOCK_P);
    const i64 at = first_row * row_bytes + item.source * p.gap * (dtype == FP32 ? 4 : 2);
    tma_prefetch_l2(static_cast<const char*>(p.initial) + at, rows * row_bytes);
  }
}

DEVICE void scheduler(const Problem& p) {
  if (lane_index() != 0) return;
  const Schedule schedule(p);
  const u32 tickets = (schedule.pairs + p.programs - 1) / p.programs * p.programs;
  // Packed sequences differ in length, so thread blocks draw their later tickets from a counter in the span table. Each
  // stops at its first ticket past the end, so the last draw is known, and it leaves the counter at 0 again.
  // The states sweep has a counter of its own, since it runs beside the reverse sweep.
  const bool draws = p.spans && tickets > p.programs;
  Queued queued{0};
  const auto wait_for_item = [&](u32 behind) {
    const Queued earlier{queued.count - behind};
    if (queued.count >= behind) mbarrier_wait(earlier.empty_barrier(), earlier.phase());
  };
  for (u32 ticket = blockIdx.x; ticket < tickets;) {
    wait_for_item(QUEUED_ITEMS);
    if (schedule.find(queued.item(), p, ticket)) {
      mbarrier_arrive_unfenced(queued.full_barrier());
      prefetch_initial_states(p, queued.item());
      ++queued.count;
    }
    if (draws && schedule.has_long_spans) wait_for_item(2);  // drawing further ahead would be dealing again
    ticket = p.programs + (draws ? atomicInc(reinterpret_cast<u32*>(p.spans) + 1 + !HAS_OUTPUT, tickets - 1) : ticket);
  }
  wait_for_item(QUEUED_ITEMS);
  queued.item().chains = 0;
  mbarrier_arrive_unfenced(queued.full_barrier());
}
