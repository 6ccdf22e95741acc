// The scheduler warp of sweep.cu. It chooses the thread block's work items, and queues them for the other warps.
//
// Pairs of chains are dealt in rounds, one to a thread block. If the last round would leave SMs idle, it is cut up in
// one of the ways below. A state takes the same steps however its work is cut, so the schedule changes no bit.
#pragma once
#include "ptx/griddepcontrol.cuh"
#include "scan/sm90/sweep_pipeline.cuh"
#include "scan/sm90/sweep_state_io.cuh"

// Part of a pair's work: visits [first, end) if it has handoffs, and else one of its segments that need none.
struct Share {
  u32 pair;
  int only = -1;  // as for `locate`
  int segment = 0, segments = 1, first = 0, end = 0, receives = -1, sends = -1;
};

// Returns the block at which segment k of `segments` begins. A segment first recomputes the state up to its start, at a
// fraction of a block's full cost, so later segments are shorter and all finish together.
DEVICE int segment_start(int blocks, int k, int segments, bool paired) {
  if (k == segments) return blocks;
  const float log2_ratio = paired ? -0.67f : -0.7f;  // of a segment's length to that of the one before
  const float share = (1.f - exp2_fast(log2_ratio * k)) * reciprocal_fast(1.f - exp2_fast(log2_ratio * segments));
  return k == 0 ? 0 : min(blocks, int(blocks * share + 1.f)) / 2 * 2;
}

struct Schedule {
  const Problem& p;
  u32 first_pair = 0, pairs = 0, blocks = (u32(p.length) + BLOCK - 1) / BLOCK;
  bool has_long_spans = false;  // on average

  DEVICE explicit Schedule(const Problem& p) : p(p) {
    // The spans before and after those of `cu_seqlens` are usually empty. Skipping them leaves more SMs for segments.
    const auto is_idle = [&](int index) {
      const Span outer = read_span(p.spans, index, p.length);
      return p.spans && outer.start == outer.end && outer.initial_slot < 0 && outer.final_slot < 0;
    };
    const int spans = span_count(p.spans, p.batch);
    if (spans == 0) return;
    const u32 first_span = is_idle(0), busy = max(spans - int(first_span) - is_idle(spans - 1), 0);
    first_pair = first_span * p.pairs_per_group() * p.groups, pairs = busy * p.pairs_per_group() * p.groups;
    has_long_spans = u32(p.batch * p.length) / (8 * BLOCK) >= busy;
  }

  // Each of these fills in the share of one place in the round that begins with pair `first`, or returns false.

  // Single chains, or segments that each recompute the state up to their start. This serves spans of any length.
  DEVICE bool deal(Share& share, u32 first, u32 place) const {
    const u32 round = min(pairs - first, u32(p.programs)), sms = divide_small(p.programs, round);
    // When states are updated in place, one segment could read the initial state after another has overwritten it.
    const u32 max_segments = !HAS_OUTPUT || (MODE == FORWARD_SWEEP && p.flags & IN_PLACE) ? 1 : MAX_SEGMENTS;
    // With two or three SMs for a pair, segments of the pair beat single chains, unless they are short.
    const bool paired = p.chains_per_group == 1 || sms == 1 || (sms < 4 && max_segments > 1 && has_long_spans);
    const u32 units = paired ? round : 2 * round;
    share.segments = min(paired ? sms : sms / 2, max_segments), share.segment = divide_small(place, units);
    const u32 unit = place - share.segment * units;
    share.pair = first_pair + first + (paired ? unit : unit / 2), share.only = paired ? -1 : int(unit % 2);
    return share.segment < share.segments;
  }

  // Segments that get their states from lookahead.cu, for a call with few chains. There is one round.
  DEVICE bool follow(Share& share, u32 place) const {
    const int segment = divide_small(place, pairs);
    share.pair = place - segment * pairs, share.receives = segment > 0 ? int(place) : -1;
    share.first = p.handoffs.end_of(segment - 1), share.end = p.handoffs.end_of(segment);
    return true;
  }

  // The last two rounds are laid end to end, and cut into equal runs, one for each thread block. It takes the parts of
  // its run last to first: it begins the pair that its neighbour will finish, and ends with the pair that its other
  // neighbour began. A TEAM of thread blocks keeps to the same tokens of neighbouring pairs, which suits DRAM.
  DEVICE bool wrap(Share& share, u32 first, u32 place, u32 part) const {
    const u32 teams = p.programs / TEAM, visits = (pairs - first + TEAM - 1) / TEAM * blocks;
    const u32 shortest = 2 * ((p.dstate + 63) / 64) + 1;  // the receiver's output must have room for the state
    const auto cut = [&](u32 team) {
      const u32 even = team * visits / teams, within = even % blocks;
      return even - within + (within < 2 ? 0 : min(within, blocks - shortest));
    };
    const int begin = cut(place / TEAM), end = cut(place / TEAM + 1), unit = (end - 1) / blocks - part;
    share.pair = first + unit * TEAM + place % TEAM;
    share.first = max(begin - unit * int(blocks), 0), share.end = min(end - unit * blocks, blocks);
    share.receives = share.first > 0 ? int(place) : -1, share.sends = share.end < blocks ? int(place + TEAM) : -1;
    return share.first < share.end && share.pair < pairs;
  }
};

// Returns false if the share holds no work.
DEVICE bool fill(Item& item, const Problem& p, const Share& share) {
  if (!locate(item, p, share.pair, share.only)) return false;
  if (!HAS_OUTPUT) {  // it stops at the last checkpoint
    item.prefix = item.first_output = item.visits = (item.end - item.start - 1) / CHUNK * (CHUNK / BLOCK);
    return item.visits > 0;
  }
  const int blocks = item.blocks();
  const auto start_of = [&](int segment) { return segment_start(blocks, segment, share.segments, share.only < 0); };
  const int first = share.end ? share.first : start_of(share.segment);
  const int end = share.end ? share.end : start_of(share.segment + 1);
  const bool is_last = share.end ? end == blocks : share.segment + 1 == share.segments;
  item.prefix = share.end ? 0 : first, item.first_output = first, item.visits = end;
  item.receives = share.receives, item.sends = share.sends;
  if (share.receives >= 0) item.source = -1;
  if (!is_last) item.sink = -1;
  return end > first || is_last;
}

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
  // All else waits for an item, and so for this. With lookahead, a sweep runs beside lookahead.cu, and the states
  // sweep beside the reverse sweep. Their inputs were ready before that kernel began.
  if (HAS_OUTPUT && !(p.flags & LOOKS_AHEAD)) griddepcontrol_wait();
  if (REVERSE && p.flags & LEAVES_SMS) griddepcontrol_launch_dependents();
  const Schedule schedule(p);
  const bool looks_ahead = HAS_OUTPUT && p.flags & LOOKS_AHEAD, wraps = HAS_OUTPUT && p.flags & WRAPS;
  Queued queued{0};
  const auto wait_for_item = [&](u32 behind) {
    const Queued earlier{queued.count - behind};
    if (queued.count >= behind) mbarrier_wait(earlier.empty_barrier(), earlier.phase());
  };
  for (u32 first = 0, place = blockIdx.x, part = 0; first < schedule.pairs && part < 3;) {
    wait_for_item(QUEUED_ITEMS);
    Share share;
    const bool in_run = wraps && schedule.pairs - first < 2 * p.programs;
    const bool exists = looks_ahead ? schedule.follow(share, place)
        : in_run ? schedule.wrap(share, first, place, part++) : schedule.deal(share, first, place);
    if (exists && fill(queued.item(), p, share)) {
      mbarrier_arrive_unfenced(queued.full_barrier());
      prefetch_initial_states(p, queued.item());
      ++queued.count;
    }
    if (!p.spans || schedule.pairs <= p.programs) {
      first += in_run ? 0 : p.programs;
      continue;
    }
    // Packed sequences differ in length, so thread blocks draw their later places from a counter in the span table.
    // Each stops at its first draw past the end, so the last draw is known, and it leaves the counter at 0 again.
    // The states sweep has a counter of its own, since it runs beside the reverse sweep.
    if (schedule.has_long_spans) wait_for_item(2);  // drawing further ahead would be dealing again
    const u32 tickets = (schedule.pairs + p.programs - 1) / p.programs * p.programs;
    const u32 ticket = p.programs + atomicInc(reinterpret_cast<u32*>(p.spans) + 1 + !HAS_OUTPUT, tickets - 1);
    place = ticket % p.programs, first = ticket - place;
  }
  wait_for_item(QUEUED_ITEMS);
  queued.item().chains = 0;
  mbarrier_arrive_unfenced(queued.full_barrier());
}
