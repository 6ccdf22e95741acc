// The arguments of sweep.cu, its unit of work, and how its warps meet.
#pragma once
#include "common/ssd_mma.cuh"
#include "scan/sm80/shape.cuh"

struct Problem : Shape {
  Operand values, keys, queries, gate;
  u16* out;
  const void *dt, *A, *bias, *D;
  i64 dt_row, dt_token, dt_head;
  float dt_min, dt_max;
  const float* initial;
  float* final;
  u16* checkpoints;
  float* row_scales;
  i64 gap;  // elements between one slot of states and the next
  int first_final, flags;

  DEVICE bool reverse() const { return flags & REVERSE; }
  DEVICE int state_tiles() const { return STATE_TILES == 2 && dstate <= 64 ? 1 : STATE_TILES; }  // that are worked on
  DEVICE int flip() const { return reverse() ? BLOCK - 1 : 0; }  // token i of a block is row i ^ flip() of its tiles
  DEVICE u32 bunches_of_group() const { return u32(sharers() * p_blocks() + CHAINS - 1) / CHAINS; }
};

// A visit that only advances the state takes about a third of the time of one with output. Segments then finish
// together if each is two thirds as long as the one before it.
constexpr float LOG2_SEGMENT_RATIO = -0.6f;

// The walk of one head's P block along one span. One that only fills up a bunch has a `channel` beyond the head's.
struct Chain { int head, channel; };

// A segment of a bunch, which is CHAINS chains of one span and group. A visit handles one block of tokens.
// Visits [first_output, visits) have output, and those before them only advance the state.
struct Item {
  int row, start, count;  // the span's row of the batch, its place in that row, and its tokens
  int group, first_chain, first_output, visits;
  int source, sink;  // the slots of the states that it begins and ends with, or -1

  DEVICE Item(const Problem& p, u32 bunch, int segment, int segments) {
    const u32 list = bunch / p.bunches_of_group();
    const Span span = read_span(p.spans, list / p.groups, p.length);
    row = u32(span.start) / max(p.length, 1), start = span.start - row * p.length, count = span.end - span.start;
    group = list % p.groups, first_chain = (bunch - list * p.bunches_of_group()) * CHAINS;
    source = p.reverse() ? span.final_slot : span.initial_slot;
    sink = segment + 1 < segments ? -1 : p.reverse() ? span.initial_slot : span.final_slot;
    const auto share = [](int first_ones) { return 1.f - exp2_fast(LOG2_SEGMENT_RATIO * first_ones); };
    const auto cut = [&](int at) {
      return at == segments ? blocks() : int(blocks() * share(at) * reciprocal_fast(share(segments)));
    };
    first_output = segment ? cut(segment) : 0, visits = cut(segment + 1);
    if (first_output == visits && sink < 0) visits = 0;
    if (!p.out) first_output = visits = max(count - 1, 0) / CHUNK * (CHUNK / BLOCK);  // up to the last checkpoint
  }

  DEVICE Chain chain(const Problem& p, int i) const {
    const int index = first_chain + i, sharer = min(int(u32(index) / p.p_blocks()), p.sharers() - 1);
    return {group * p.sharers() + sharer, (index - sharer * p.p_blocks()) * BLOCK_P};
  }

  DEVICE int blocks() const { return u32(count + BLOCK - 1) / BLOCK; }
  DEVICE bool has_output(int visit) const { return visit >= first_output && visit < visits; }

  // The first token of a visit's block, counted within the span.
  DEVICE int first_of(const Problem& p, int visit) const {
    return BLOCK * (p.reverse() ? blocks() - 1 - visit : visit);
  }
};

constexpr int CONSUMERS = 128;  // the first threads
static_assert(THREADS == 2 * CONSUMERS, "the route declares other warps");

// Every warp calls this before each visit, and after the last. The visit's tiles and decays are then in shared memory,
// and the consumers have finished the one before it.
DEVICE void begin_visit() { sync_block_unfenced(); }

// Shared memory. Values and decays have two buffers, which visits take in turn, and so have the keys if they fit.
// Queries are read only early in a visit, so one is enough. A block's output takes the place of its values.
struct Buffers {
  static constexpr u32 SQUARES = 10;  // `mixed` has none above its diagonal
  static constexpr u32 MIXED_AT = (2 * CHAINS + (1 + KEY_BUFFERS) * STATE_TILES) * SMEM_TILE_BYTES;
  static constexpr u32 DECAYS_AT = MIXED_AT + CHAINS * SQUARES * 512;
  static constexpr u32 EVENTS_AT = DECAYS_AT + 2 * CHAINS * sizeof(Decays);

  DEVICE static u32 values_at(int visit, int chain) { return ((visit & 1) * CHAINS + chain) * SMEM_TILE_BYTES; }
  DEVICE static u32 values(int visit, int chain) { return shared_address(shared) + values_at(visit, chain); }
  DEVICE static u32 queries(int n) { return values(0, 2 * CHAINS + n); }
  DEVICE static u32 keys(int visit, int n) { return queries((1 + u32(visit) % KEY_BUFFERS) * STATE_TILES + n); }
  DEVICE static Decays& decays(int visit, int chain) {
    return reinterpret_cast<Decays*>(shared + DECAYS_AT)[(visit & 1) * CHAINS + chain];
  }

  // This lane's four words of a square, in the order of its registers.
  DEVICE static uint4& mixed(int chain, int row, int column) {
    const int square = chain * SQUARES + row * (row + 1) / 2 + column;
    return reinterpret_cast<uint4*>(shared + MIXED_AT)[32 * square + lane_index()];
  }
};

// Within a visit, consumers or producers announce these, and the others await them. Each is an mbarrier: with
// bar.arrive, racecheck once reported a read that the machine code does order after its write.
enum Event { QUERIES_READ, KEYS_READ, MIXED_WRITTEN, EVENTS };
static_assert(Buffers::EVENTS_AT + 8 * EVENTS <= SHARED_BYTES, "the route declares too little shared memory");

DEVICE u32 barrier_of(int event) { return shared_address(shared) + Buffers::EVENTS_AT + 8 * event; }
DEVICE void announce(Event event) { mbarrier_arrive_unfenced(barrier_of(event)); }
DEVICE void await(Event event) { mbarrier_arrive_and_wait_unfenced(barrier_of(event)); }

// The first `begin_visit` publishes them.
DEVICE void init_events() {
  if (threadIdx.x < EVENTS) mbarrier_init(barrier_of(threadIdx.x), THREADS);
}
