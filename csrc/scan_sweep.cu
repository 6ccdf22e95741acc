// The fused scan for Hopper. The equations and names are those of scan/sweep_kernel.py, transposed:
//
//   outᵀ  = (state · queriesᵀ) ∘ read + valuesᵀ · mixedᵀ + D ∘ valuesᵀ     mixed = (queries · keysᵀ) ∘ mix
//   state = decay · state + (valuesᵀ ∘ write) · keys
//
// Transposed, the state (64 channels × DSTATE) is both an accumulator and a left operand, so it never leaves
// its registers. A thread block takes one sequence, head and 64 channels at a time. Its warp groups are:
//
//   feed    one warp a stage: copies a block's panels in, works out its decays, and copies its output out
//   mix     builds `mixed`, which does not depend on the state, ahead of the chain (not in MODE 1)
//   chain   owns the state and does all that is serial
//
// MODE 0 is the forward sweep, 1 the forward sweep that only leaves checkpoints, and 2 the reverse sweep.
#include "scan_common.cuh"

constexpr bool HAS_OUTPUT = MODE != 1, KEEPS_CHECKPOINTS = MODE != 0, REVERSE = MODE == 2;
constexpr int PANELS = DSTATE / 64;
constexpr bool INTERLEAVED = PANELS <= 2;

// The gradient of A sums many terms that cancel. So the sweep that has matrix units to spare also adds what
// rounding to bf16 took from valuesᵀ ∘ write, as a second product.
constexpr bool COMPENSATED = !HAS_OUTPUT && BF16;

struct Problem {
  const void *dt, *A, *bias;
  i64 dt_row, dt_token, dt_head;
  float dt_min, dt_max;
  const void* initial;
  void* varlen;
  const void* D;
  float* final;
  u16* checkpoints;
  const int* spans;
  int batch, length, heads, groups, headdim, dstate, first_final, programs, flags;
};

struct Maps { const TensorMap &values, &keys, &queries, &gate, &out; };

// ---- Shared memory

// |mix| of two tokens is 2^(as_later[the later] - as_earlier[the earlier]): the step size is in the exponent.
struct Decays { float as_later[BLOCK], as_earlier[BLOCK], read[BLOCK], write[BLOCK]; };

constexpr u32 STAGE_BYTES = (HAS_OUTPUT ? 2 : 1) * (1 + PANELS) * PANEL;
constexpr u32 MIXED_AT = STAGES * STAGE_BYTES;
constexpr u32 SCRATCH_AT = MIXED_AT + (HAS_OUTPUT ? 2 * PANEL : 0);
constexpr u32 DECAYS_AT = SCRATCH_AT + (KEEPS_CHECKPOINTS ? PANEL : 0);
constexpr u32 BARRIERS_AT = DECAYS_AT + STAGES * sizeof(Decays);
static_assert(BARRIERS_AT + STAGES * 24 <= SHARED_BYTES, "the route declares too little shared memory");

// The buffers of the thread block's `turn`-th block of tokens.
struct Stage {
  u32 turn;
  DEVICE u32 index() const { return turn % STAGES; }
  DEVICE u32 use() const { return turn / STAGES; }
  DEVICE u32 values() const { return shared_address(shared) + index() * STAGE_BYTES; }
  DEVICE u32 keys(int panel) const { return values() + (1 + panel) * PANEL; }
  DEVICE u32 queries(int panel) const { return keys(PANELS + panel); }
  DEVICE u32 out() const { return queries(PANELS); }  // holds the gate until the output replaces it
  DEVICE u32 mixed() const { return shared_address(shared) + MIXED_AT + turn % 2 * PANEL; }
  DEVICE Decays& decays() const { return reinterpret_cast<Decays*>(shared + DECAYS_AT)[index()]; }
  DEVICE u32 is_fed() const { return shared_address(shared) + BARRIERS_AT + index() * 24; }
  DEVICE u32 is_mixed() const { return is_fed() + 8; }
  DEVICE u32 is_done() const { return is_fed() + 16; }  // the chain, which goes last, has let go of it
};

// A vector's entries at this thread's columns. Reads of shared memory queue behind a running product's, so
// they are made before it starts.
struct Columns {
  float2 pairs[8];
  DEVICE explicit Columns(const float (&vector)[BLOCK]) { UNROLL for (int j = 0; j < 8; ++j) pairs[j] = pair_at(vector, 2 * j); }
  DEVICE float of(int element) const { return element % 2 ? pairs[element / 4].y : pairs[element / 4].x; }
};

// ---- The schedule. Every warp group walks the same items, so they agree on turns without talking.

// Visits before `first_output` only advance the state.
struct Item {
  Span span;
  int head, channel, first_output, visits;
  bool reaches_end;
  DEVICE int blocks() const { return (span.end - span.start + BLOCK - 1) / BLOCK; }
  DEVICE int first_token(int visit) const { return span.start + BLOCK * (REVERSE ? blocks() - 1 - visit : visit); }
};

// Where segment k of `segments` begins. Each first recomputes the state up to there, which takes about a third
// of the time, so the segments shrink to finish together.
DEVICE int segment_start(int blocks, int k, int segments) {
  constexpr float LOG2_RATIO = -0.65f;
  if (k == segments) return blocks;
  const float share = (1.f - exp2_fast(LOG2_RATIO * k)) * reciprocal_fast(1.f - exp2_fast(LOG2_RATIO * segments));
  return k == 0 ? 0 : min(blocks, int(blocks * share));
}

// Items go round the thread blocks. Those of a last, partial round are cut into segments for the idle ones.
// The state takes the same steps however an item is cut, so the schedule changes no bit.
template <class Body>
DEVICE void for_each_item(const Problem& p, Body body) {
  const u32 parts = (p.headdim + 63) / 64, per_span = parts * p.heads;
  // The spans round those of `cu_seqlens` usually hold nothing, and must not take the place of segments.
  const auto is_idle = [&](int index) {
    const Span outer = read_span(p.spans, index, p.length);
    return outer.start == outer.end && outer.initial_slot < 0 && outer.final_slot < 0;
  };
  const int spans = span_count(p.spans, p.batch);
  u32 span = is_idle(0), within = 0;  // of the round's first item
  const i64 items = i64(spans - int(span) - is_idle(spans - 1)) * per_span;
  for (i64 left = items; left > 0; left -= p.programs, within += p.programs) {
    span += within / per_span;
    within %= per_span;
    const u32 round = min(left, i64(p.programs)), segments = HAS_OUTPUT ? min(int(p.programs / round), MAX_SEGMENTS) : 1;
    const u32 segment = blockIdx.x / round, mine = within + blockIdx.x % round;
    if (segment >= segments) return;
    Item item{read_span(p.spans, span + mine / per_span, p.length), int(mine % per_span / parts), int(mine % parts * 64)};
    item.first_output = segment_start(item.blocks(), segment, segments);
    item.visits = segment_start(item.blocks(), segment + 1, segments);
    item.reaches_end = segment + 1 == segments;
    if (item.visits > item.first_output || item.reaches_end) body(item);
  }
}

// ---- feed

// A lane works on tokens 2·lane and 2·lane + 1.
struct LaneInputs { Raw dt[2], A, bias; };

DEVICE LaneInputs request_steps(const Problem& p, int row, int token, int live, int head) {
  const auto dt = [&](int i) {
    const i64 at = row * p.dt_row + (token + min(2 * lane_index() + i, live - 1)) * p.dt_token + head * p.dt_head;
    return Raw(p.dt, kind_of(p.flags, DT_KIND), at);
  };
  return {{dt(0), dt(1)}, Raw(p.A, kind_of(p.flags, A_KIND), head), Raw(p.bias, kind_of(p.flags, BIAS_KIND), head)};
}

DEVICE void work_out_decays(Decays& decays, const Problem& p, const LaneInputs& inputs, int live) {
  const int lane = lane_index();
  const float rate = inputs.A.value() * LOG2_E;
  float step[2], log2_decay[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    float value = inputs.dt[i].value() + inputs.bias.value();
    if (p.flags & SOFTPLUS) value = softplus(value);
    value = value < p.dt_min ? p.dt_min : value > p.dt_max ? p.dt_max : value;
    step[i] = 2 * lane + i < live ? value : 0.f;
    log2_decay[i] = step[i] * rate < float(MIN_LOG2_DECAY) ? float(MIN_LOG2_DECAY) : step[i] * rate;
  }
  // Each running sum is built from earlier tokens alone, so later ones cannot change its bits.
  float through = log2_decay[0] + log2_decay[1];
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(~0u, through, distance);
    if (lane >= distance) through += earlier;
  }
  const float before = __shfl_up_sync(~0u, through, 1), total = __shfl_sync(~0u, through, 31);
  const float2 sums = {(lane ? before : 0.f) + log2_decay[0], through};
  const float2 since_start = {exp2_fast(sums.x), exp2_fast(sums.y)};
  const float2 until_end = {step[0] * exp2_fast(total - sums.x), step[1] * exp2_fast(total - sums.y)};
  const auto put = [&](float* vector, float2 pair) { reinterpret_cast<float2*>(vector)[lane] = pair; };
  put(decays.as_later, sums);
  put(decays.as_earlier, {sums.x - log2_fast(fabsf(step[0])), sums.y - log2_fast(fabsf(step[1]))});
  put(decays.read, REVERSE ? until_end : since_start);
  put(decays.write, REVERSE ? since_start : until_end);
}

DEVICE void feed(const Problem& p, const Maps& maps) {
  if (warp_in_group() >= STAGES) return;
  const bool leader = lane_index() == 0, gated = MODE == 0 && p.flags & GATED;
  Stage stage{u32(warp_in_group())};
  Coordinates owed;  // where the output of this stage's last use belongs
  bool owes = false;
  const auto retire_last_use = [&] {
    if (stage.use() == 0) return;
    barrier_wait(stage.is_done(), stage.use() - 1);
    if (owes && leader) store_panel(stage.out(), maps.out, owed);
  };

  u32 first_turn = 0;
  for_each_item(p, [&](const Item& item) {
    const int row = item.span.start / max(p.length, 1), group = item.head / (p.heads / p.groups);
    for (; int(stage.turn - first_turn) < item.visits; stage.turn += STAGES) {
      const int visit = stage.turn - first_turn, first = item.first_token(visit);
      const int token = first - row * p.length, live = min(BLOCK, item.span.end - first);
      const LaneInputs inputs = request_steps(p, row, token, live, item.head);  // they arrive during the wait
      retire_last_use();
      owed = ragged(item.channel, row, token, live, item.head);
      owes = HAS_OUTPUT && visit >= item.first_output;
      if (leader) {
        barrier_expect_bytes(stage.is_fed(), (1 + PANELS + (owes ? PANELS + gated : 0)) * PANEL);
        load_panel(stage.values(), maps.values, owed, stage.is_fed());
        UNROLL for (int n = 0; n < PANELS; ++n) {
          const Coordinates at = ragged(64 * n, row, token, live, group);
          load_panel(stage.keys(n), maps.keys, at, stage.is_fed());
          if (owes) load_panel(stage.queries(n), maps.queries, at, stage.is_fed());
        }
      }
      __syncwarp();
      work_out_decays(stage.decays(), p, inputs, live);
      if (HAS_OUTPUT && leader) {
        wait_for_stores();
        if (gated && owes) load_panel(stage.out(), maps.gate, owed, stage.is_fed());
      }
      barrier_arrive(stage.is_fed());
    }
    first_turn += item.visits;
  });
  retire_last_use();
  wait_for_stores();
}

// ---- mix

// `causal` has the bits to keep of each pair. They are masked, not multiplied by 0: the rest may hold Inf.
DEVICE void mix_block(const Stage& stage, const Fragment& causal, bool steps_may_be_negative) {
  const Decays& decays = stage.decays();
  const Columns columns(REVERSE ? decays.as_later : decays.as_earlier);
  const float* const by_row = REVERSE ? decays.as_earlier : decays.as_later;
  const float rows[2] = {by_row[row_of_pair(0)], by_row[row_of_pair(1)]};
  Accumulator scores, weight;
  products_begin();
  UNROLL for (int n = 0; n < PANELS; ++n)
    multiply_panels<AS_IS, TRANSPOSED>(scores, stage.queries(n), stage.keys(n), n > 0);
  products_commit();

  UNROLL for (int i = 0; i < 32; ++i)
    weight[i] = exp2_fast(REVERSE ? columns.of(i) - rows[i / 2 % 2] : rows[i / 2 % 2] - columns.of(i));
  if (steps_may_be_negative) {
    const Columns write(decays.write);
    UNROLL for (int i = 0; i < 32; ++i)
      weight[i] = copysignf(weight[i], REVERSE ? decays.read[row_of_pair(i / 2)] : write.of(i));
  }
  pin(weight);
  const Stage last_owner{stage.turn - 2};  // of the buffer for `mixed`
  if (stage.turn >= 2) barrier_wait(last_owner.is_done(), last_owner.use());
  products_wait<0>();
  pin(scores);

  Fragment mixed;
  UNROLL for (int i = 0; i < 16; ++i)
    mixed[i] = pack(scores[2 * i] * weight[2 * i], scores[2 * i + 1] * weight[2 * i + 1]) & causal[i];
  store_straight(mixed, stage.mixed());
  publish_shared();
}

DEVICE void mix(const Problem& p) {
  Fragment causal;
  UNROLL for (int i = 0; i < 16; ++i) {
    const int ahead = column_of_pair(i) - row_of_pair(i);
    causal[i] = ((REVERSE ? ahead >= 0 : ahead <= 0) ? 0xffffu : 0) | ((REVERSE ? ahead >= -1 : ahead < 0) ? 0xffff0000u : 0);
    causal[i] = opaque(causal[i]);
  }
  Stage stage{0};
  for_each_item(p, [&](const Item& item) {
    for (int visit = 0; visit < item.visits; ++visit, ++stage.turn) {
      barrier_wait(stage.is_fed(), stage.use());
      if (visit >= item.first_output) mix_block(stage, causal, p.dt_min < 0.f);
      barrier_arrive(stage.is_mixed());
    }
  });
}

// ---- chain

using State = Accumulator[PANELS];

// Calls visit(element, offset) for this thread's part of states[slot, head], which is (headdim, dstate).
template <class Visit>
DEVICE void for_each_element(State& state, const Problem& p, const Item& item, int slot, Visit visit) {
  const int columns = opaque(p.dstate - column_of_pair(0));
  UNROLL for (int half = 0; half < 2; ++half) {
    const int channel = item.channel + row_of_pair(half);
    if (channel >= p.headdim) continue;
    const i64 first = ((i64(slot) * p.heads + item.head) * p.headdim + channel) * p.dstate + column_of_pair(0);
    UNROLL for (int n = 0; n < PANELS; ++n)
      UNROLL for (int i = half; i < 16; i += 2)
        UNROLL for (int e = 0; e < 2; ++e) {
          const int column = 64 * n + 8 * (i / 2) + e;
          if (column < columns) visit(state[n][2 * i + e], first + column);
        }
  }
}

// Calls body(kind) with a constant, so that the loads of a whole state are in flight together.
template <class Body>
DEVICE void with_kind(Kind kind, Body body) {
  if (kind == FP32) body(FP32);
  else if (kind == BFLOAT16) body(BFLOAT16);
  else if (kind == FLOAT16) body(FLOAT16);
}

DEVICE void round_panel(Fragment& rounded, const Accumulator& panel) {
  UNROLL for (int i = 0; i < 16; ++i) rounded[i] = pack(panel[2 * i], panel[2 * i + 1]);
}

// Each warp passes its 16 rows through its part of a scratch panel, to store them in whole lines.
DEVICE void keep_checkpoint(const State& state, const Problem& p, const Item& item, int visit) {
  const int boundary = item.first_token(visit) + (REVERSE ? 0 : BLOCK);
  if ((boundary - item.span.start) % CHUNK != 0 || visit == item.blocks() - 1) return;
  const int width = padded(p.headdim), depth = padded(p.dstate), lane = opaque(lane_index()), piece = lane % 8;
  u16* const kept = p.checkpoints + (i64(checkpoint_slot(boundary)) * p.heads + item.head) * width * depth;
  UNROLL for (int n = 0; n < PANELS; ++n) {
    Fragment rounded;
    round_panel(rounded, state[n]);
    __syncwarp();
    store_straight(rounded, shared_address(shared) + SCRATCH_AT);
    __syncwarp();
    UNROLL for (int k = 0; k < 4; ++k) {
      const int row = 16 * warp_in_group() + 4 * k + lane / 8;
      const int channel = item.channel + row, column = 64 * n + 8 * piece;
      const uint4 line = *reinterpret_cast<const uint4*>(shared + SCRATCH_AT + in_panel(row, piece));
      if (channel < width && column < depth) *reinterpret_cast<uint4*>(kept + channel * depth + column) = line;
    }
  }
}

struct Written { Fragment rounded, remainder; };  // valuesᵀ ∘ write

DEVICE void weigh(Written& written, const Fragment& values, const Columns& write) {
  UNROLL for (int i = 0; i < 16; ++i) {
    const float2 value = unpack(values[i]);
    written.rounded[i] = pack(value.x * write.of(2 * i), value.y * write.of(2 * i + 1));
    const float2 rounded = unpack(written.rounded[i]);
    if (COMPENSATED)
      written.remainder[i] = pack(fmaf(value.x, write.of(2 * i), -rounded.x), fmaf(value.y, write.of(2 * i + 1), -rounded.y));
  }
  pin(written.rounded);
  if (COMPENSATED) pin(written.remainder);
}

DEVICE float decay_of(const Stage& stage) { return (REVERSE ? stage.decays().write : stage.decays().read)[BLOCK - 1]; }

DEVICE void decay_state(State& state, float decay) {
  UNROLL for (int n = 0; n < PANELS; ++n) {
    UNROLL for (int i = 0; i < 32; ++i) state[n][i] *= decay;
    pin(state[n]);
  }
}

DEVICE void start_writing(State& state, const Written& written, const Stage& stage) {
  UNROLL for (int n = 0; n < PANELS; ++n) {
    multiply_fragment<AS_IS>(state[n], written.rounded, stage.keys(n), true);
    if (COMPENSATED) multiply_fragment<AS_IS>(state[n], written.remainder, stage.keys(n), true);
  }
  products_commit();
}

DEVICE void finish_writing(State& state, const Stage& stage) {
  products_wait<0>();
  UNROLL for (int n = 0; n < PANELS; ++n) pin(state[n]);
  barrier_arrive(stage.is_done());
}

// Starts y = state · queriesᵀ. Registers hold two panels of the rounded state at a time.
DEVICE void start_reading(Accumulator& y, const State& state, const Stage& stage) {
  constexpr int AT_ONCE = PANELS == 1 ? 1 : 2;
  UNROLL for (int first = 0; first < PANELS; first += AT_ONCE) {
    if (first > 0) products_wait<0>();
    Fragment rounded[AT_ONCE];
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      round_panel(rounded[n], state[first + n]);
      pin(rounded[n]);
    }
    products_begin();
    UNROLL for (int n = 0; n < AT_ONCE; ++n)
      multiply_fragment<TRANSPOSED>(y, rounded[n], stage.queries(first + n), first + n > 0);
    products_commit();
  }
}

DEVICE void write_output(Accumulator& y, const Fragment& values, const float (&skip)[2], bool gated, u32 panel) {
  pin(y);
  UNROLL for (int i = 0; i < 16; ++i) {
    y[2 * i] = fmaf(unpack(values[i]).x, skip[i % 2], y[2 * i]);
    y[2 * i + 1] = fmaf(unpack(values[i]).y, skip[i % 2], y[2 * i + 1]);
  }
  Fragment out;
  if (gated) {
    load_transposed(out, panel);
    UNROLL for (int i = 0; i < 16; ++i)
      out[i] = pack(y[2 * i] * silu(unpack(out[i]).x), y[2 * i + 1] * silu(unpack(out[i]).y));
  } else {
    round_panel(out, y);
  }
  // The sign of a zero could otherwise depend on later tokens, through their masked products.
  UNROLL for (int i = 0; i < 16; ++i) out[i] = with_positive_zeros(out[i]);
  store_transposed(out, panel);
  publish_shared();
}

// Waits for `start_reading`, and starts adding the block's own tokens.
DEVICE void start_mixing(Accumulator& y, const Fragment& values, const Stage& stage) {
  barrier_wait(stage.is_mixed(), stage.use());
  const Columns read(stage.decays().read);
  products_wait<0>();
  pin(y);
  UNROLL for (int i = 0; i < 32; ++i) y[i] *= read.of(i);
  pin(y);
  products_begin();
  multiply_fragment<TRANSPOSED>(y, values, stage.mixed(), true);
  products_commit();
}

// A block's output and its step of the state, interleaved: each has its arithmetic under the other's products.
DEVICE void advance_with_output(State& state, const Stage& stage, const float (&skip)[2], bool gated) {
  barrier_wait(stage.is_fed(), stage.use());
  const float decay = decay_of(stage);
  Accumulator y;
  Fragment values;
  load_transposed(values, stage.values());
  const Columns write(stage.decays().write);
  start_reading(y, state, stage);
  decay_state(state, decay);
  Written written;
  weigh(written, values, write);
  start_mixing(y, values, stage);
  start_writing(state, written, stage);
  products_wait<1>();
  write_output(y, values, skip, gated, stage.out());
  finish_writing(state, stage);
}

// The output alone, where the state is too large to leave registers for both.
DEVICE void output_only(const State& state, const Stage& stage, const float (&skip)[2], bool gated) {
  barrier_wait(stage.is_fed(), stage.use());
  Accumulator y;
  start_reading(y, state, stage);
  Fragment values;
  load_transposed(values, stage.values());
  start_mixing(y, values, stage);
  products_wait<0>();
  write_output(y, values, skip, gated, stage.out());
}

struct Prepared { Written written; float decay; };

DEVICE void prepare(Prepared& block, const Stage& stage) {
  // `mix` passes on every stage, so it cannot fall a whole use behind and miss its barrier.
  barrier_wait(HAS_OUTPUT ? stage.is_mixed() : stage.is_fed(), stage.use());
  Fragment values;
  load_transposed(values, stage.values());
  block.decay = decay_of(stage);
  weigh(block.written, values, Columns(stage.decays().write));
}

DEVICE void start_block(State& state, const Prepared& block, const Stage& stage) {
  decay_state(state, block.decay);
  products_begin();
  start_writing(state, block.written, stage);
}

DEVICE void advance_without_output(State& state, const Stage& stage) {
  Prepared block;
  prepare(block, stage);
  start_block(state, block, stage);
  finish_writing(state, stage);
}

// With no output at all, the next block is prepared while this one is written. The two buffers take turns by
// name: were one copied to the other, the compiler would merge them and overwrite a running product's operand.
DEVICE void leave_checkpoints(State& state, Stage& stage, const Problem& p, const Item& item) {
  int visit = 0;
  const auto step = [&](const Prepared& block, Prepared& next) {
    start_block(state, block, stage);
    if (visit + 1 < item.visits) prepare(next, Stage{stage.turn + 1});
    finish_writing(state, stage);
    keep_checkpoint(state, p, item, visit);
    ++stage.turn;
    return ++visit < item.visits;
  };
  if (item.visits == 0) return;
  Prepared even, odd = {};
  prepare(even, stage);
  while (step(even, odd) && step(odd, even)) {}
}

DEVICE void chain(const Problem& p) {
  Stage stage{0};
  for_each_item(p, [&](const Item& item) {
    const int source = REVERSE ? item.span.final_slot : item.span.initial_slot;
    const int sink = REVERSE ? item.span.initial_slot : item.span.final_slot;
    float skip[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int channel = min(item.channel + row_of_pair(half), p.headdim - 1);
      const i64 at = p.flags & D_PER_CHANNEL ? i64(item.head) * p.headdim + channel : item.head;
      skip[half] = Raw(p.D, kind_of(p.flags, D_KIND), at).value();
    }
    State state = {};
    if (source >= 0)
      with_kind(kind_of(p.flags, INITIAL_KIND), [&](Kind kind) {
        for_each_element(state, p, item, source, [&](float& value, i64 at) { value = Raw(p.initial, kind, at).value(); });
      });

    if (!HAS_OUTPUT) leave_checkpoints(state, stage, p, item);
    _Pragma("unroll 1") for (int visit = 0; HAS_OUTPUT && visit < item.visits; ++visit, ++stage.turn) {
      const bool outputs = visit >= item.first_output, gated = MODE == 0 && p.flags & GATED;
      if (outputs && INTERLEAVED) {
        advance_with_output(state, stage, skip, gated);
      } else {
        if (outputs) output_only(state, stage, skip, gated);
        advance_without_output(state, stage);
      }
      if (KEEPS_CHECKPOINTS && outputs) keep_checkpoint(state, p, item, visit);
    }

    if (!item.reaches_end) return;
    if (MODE == 0 && sink >= 0)
      with_kind(kind_of(p.flags, VARLEN_KIND), [&](Kind kind) {
        for_each_element(state, p, item, sink, [&](float value, i64 at) { store_any(p.varlen, kind, at, value); });
      });
    if (HAS_OUTPUT && p.final && sink >= p.first_final)
      for_each_element(state, p, item, sink - p.first_final, [&](float value, i64 at) { p.final[at] = value; });
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) ssd_sweep_hopper(
    const __grid_constant__ TensorMap values, const __grid_constant__ TensorMap keys,
    const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap gate,
    const __grid_constant__ TensorMap out,
    const void* dt, const void* A, const void* bias, i64 dt_row, i64 dt_token, i64 dt_head, float dt_min, float dt_max,
    const void* initial, void* varlen, const void* D, float* final, u16* checkpoints, const int* spans,
    int batch, int length, int heads, int groups, int headdim, int dstate, int first_final, int programs, int flags) {
  const Problem p{dt, A, bias, dt_row, dt_token, dt_head, dt_min, dt_max, initial, varlen, D, final, checkpoints,
                  spans, batch, length, heads, groups, headdim, dstate, first_final, programs, flags};
  if (threadIdx.x < STAGES) {
    const Stage stage{threadIdx.x};
    barrier_init(stage.is_fed(), 32);
    barrier_init(stage.is_mixed(), 128);
    barrier_init(stage.is_done(), 128);
    publish_shared();
  }
  __syncthreads();

  const int role = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (role == 0) {
    if (HAS_OUTPUT) release_registers<96>();
    feed(p, Maps{values, keys, queries, gate, out});
  } else if (role == 1) {
    if (HAS_OUTPUT) claim_registers<256>();
    chain(p);
  } else if (HAS_OUTPUT) {
    release_registers<152>();
    mix(p);
  }
}
