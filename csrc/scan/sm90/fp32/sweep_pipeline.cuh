// What the warpgroups of sweep.cu share: the problem, its cutting into items, and the buffers in shared memory.
#pragma once
#include "ptx/cp_async.cuh"
#include "scan/sm90/fp32/pieces.cuh"
#include "scan/spans.cuh"

constexpr int STATE_TILES = DSTATE / 64;

struct Problem {
  float* out;
  const float *decays, *initial;
  const void* D;
  float *final, *checkpoints;
  const int* spans;
  int batch, length, heads, groups, headdim, dstate, first_final, programs, flags;
  i64 gap;  // elements between one slot of `initial` or `final` and the next

  DEVICE bool reverse() const { return flags & REVERSE; }
  DEVICE bool gated() const { return flags & GATED; }
};

// ---- Items

// One head's P block along one sequence is a chain, and an item is a segment of a chain. It visits the chain's blocks
// from the first on, but before `first_output` it only advances the state.
struct Item {
  int start, end, source, sink;  // its sequence's tokens, and its slots in `initial` and `final`
  int head, first_channel;
  int blocks, first_output, visits;
  bool closes;  // it is the chain's last segment

  DEVICE int first_token(const Problem& p, int visit) const {
    return start + (p.reverse() ? blocks - 1 - visit : visit) * BLOCK;
  }
};

// A block without output takes 1 - 2^LOG2_SAVING of the time of one with. Then these segments take equally long.
DEVICE int segment_start(int segment, int segments, int blocks) {
  if (segment == segments) return blocks;
  const float share =
      (1.f - exp2_fast(LOG2_SAVING * segment)) * reciprocal_fast(1.f - exp2_fast(LOG2_SAVING * segments));
  return __float2int_rn(share * blocks);
}

// The programs take the chains in rounds. The last round's are cut if programs would be idle, but never if a segment
// would overwrite the state that others start from.
template <class Work>
DEVICE void for_each_item(const Problem& p, Work work) {
  const u32 spans = span_count(p.spans, p.batch), parts = (p.headdim + BLOCK_P - 1) / BLOCK_P, chains = p.heads * parts;
  const bool cuts = p.out && !(p.final && p.final == p.initial);
  for (u32 first_span = 0, first = 0;; first += p.programs) {
    first_span += first / chains, first %= chains;
    if (first_span >= spans) return;
    const u32 in_round = min(u64(spans - first_span) * chains - first, u64(p.programs));
    const int segments = cuts ? min(p.programs / in_round, MAX_SEGMENTS) : 1, segment = blockIdx.x / in_round;
    if (segment >= segments) return;
    const u32 own = first + blockIdx.x % in_round, chain = own % chains;
    const auto [start, end, opening, closing] = read_span(p.spans, first_span + own / chains, p.length);
    const int blocks = (end - start + BLOCK - 1) / BLOCK;
    const Item item{start, end, p.reverse() ? closing : opening, p.reverse() ? opening : closing,
                    int(chain / parts), int(chain % parts * BLOCK_P), blocks,
                    p.out ? segment_start(segment, segments, blocks) : blocks,
                    segment_start(segment + 1, segments, blocks), segment + 1 == segments};
    if (item.closes || item.first_output < item.visits) work(item);
  }
}

// ---- Shared memory

// The loader copies the first three from the planes of decay_kernel.py, and the splitter computes the others.
// Tokens beyond the sequence's end repeat its last.
struct alignas(16) Decays { float step[BLOCK], coarse[BLOCK], fine[BLOCK], read[BLOCK], write[BLOCK], decay; };

struct Shared {
  unsigned char tiles[SLOTS + 1][FloatTile::BYTES];  // the last is `mixed`
  Decays decays[SLOTS];
  u64 landed[SLOTS], full[SLOTS], empty[SLOTS], mixed_full, mixed_empty;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "routes.py gives too little shared memory");
static_assert(SLOTS >= 2 * STATE_TILES + 2, "a block's tiles must fit the ring together");

DEVICE Shared& smem() { return *reinterpret_cast<Shared*>(shared); }

// A place in the ring of tiles. A block takes, in this order: STATE_TILES of queries if it has output, as many of keys,
// one of values, with the decays beside it, and one of the gate if it has output and there is a gate.
// Every warpgroup passes through every slot, so that none is ever two phases from a barrier.
struct Slot {
  u32 index = 0, phase = 0;

  DEVICE Slot take() {
    const Slot taken = *this;
    if (++index == SLOTS) index = 0, phase ^= 1;
    return taken;
  }
  DEVICE FloatTile tile() const { return {shared_address(smem().tiles[index])}; }
  DEVICE Decays& decays() const { return smem().decays[index]; }
  DEVICE u32 landed_barrier() const { return shared_address(smem().landed + index); }
  DEVICE u32 full_barrier() const { return shared_address(smem().full + index); }
  DEVICE u32 empty_barrier() const { return shared_address(smem().empty + index); }

  // The rest is for the consumers.
  DEVICE Slot take_full() {
    mbarrier_wait(full_barrier(), phase);
    return take();
  }
  // This has no proxy fence, so it is for a tile that was read through wgmma or not at all. TMA does not touch the
  // decays.
  DEVICE void release() const { mbarrier_arrive_unfenced(empty_barrier()); }
  DEVICE void release_raw() const { mbarrier_arrive(empty_barrier()); }
};

struct Mixed {
  u32 phase = 0;
  DEVICE static FloatTile tile() { return {shared_address(smem().tiles[SLOTS])}; }
  DEVICE static u32 full_barrier() { return shared_address(&smem().mixed_full); }
  DEVICE static u32 empty_barrier() { return shared_address(&smem().mixed_empty); }
};

DEVICE void init_barriers() {
  if (threadIdx.x < SLOTS) {
    const Slot slot{threadIdx.x};
    mbarrier_init(slot.landed_barrier(), 32);
    mbarrier_init(slot.full_barrier(), 128), mbarrier_init(slot.empty_barrier(), 256);
  }
  if (threadIdx.x == 32) mbarrier_init(Mixed::full_barrier(), 4), mbarrier_init(Mixed::empty_barrier(), 4);
}
