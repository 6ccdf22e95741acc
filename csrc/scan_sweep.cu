// The fused scan for Hopper. The equations and names are those of scan/sweep_kernel.py, transposed:
//
//   outᵀ  = (state · queriesᵀ) ∘ read + valuesᵀ · mixedᵀ + D ∘ valuesᵀ     mixed = (queries · keysᵀ) ∘ mix
//   state = decay · state + (valuesᵀ ∘ write) · keys
//
// Transposed, the state (64 channels × DSTATE) is both an accumulator and a left operand, so it never leaves
// its registers. A thread block takes one sequence, head and 64 channels at a time, with three warp groups:
//
//   feed    one warp a stage: copies a block's panels in, works out its decays, and copies its output out
//   mix     builds `mixed`, which does not depend on the state, ahead of the chain
//   chain   owns the state and does all that is serial
//
// MODE 0 is the forward sweep, 1 the forward sweep that only leaves checkpoints, and 2 the reverse sweep.
#include "scan_common.cuh"

constexpr bool HAS_OUTPUT = MODE != 1, KEEPS_CHECKPOINTS = MODE != 0, REVERSE = MODE == 2;
constexpr int PANELS = DSTATE / 64;

// The gradient of A sums many terms that cancel. So the backward sweeps also add what rounding to bf16 took from
// valuesᵀ ∘ write, as a second product.
constexpr bool COMPENSATED = KEEPS_CHECKPOINTS && BF16;

struct Problem {
  const void *dt, *A, *bias;
  i64 dt_row, dt_token, dt_head;
  float dt_min, dt_max;
  const void *D, *initial;
  void* varlen;
  float* final;
  u16* checkpoints;
  const int* spans;
  int batch, length, heads, groups, headdim, dstate, first_final, programs, flags;
};

struct Maps { const TensorMap &values, &keys, &queries, &gate, &out; };

// ---- Shared memory

struct Decays { float cumulative[BLOCK], step[BLOCK], read[BLOCK], write[BLOCK]; };

constexpr u32 STAGE_BYTES = (HAS_OUTPUT ? 2 : 1) * (1 + PANELS) * PANEL;
constexpr u32 MIXED_AT = STAGES * STAGE_BYTES;
constexpr u32 DECAYS_AT = MIXED_AT + (HAS_OUTPUT ? 2 * PANEL : 0);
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

// ---- The schedule. Every warp group walks the same items, so they agree on turns without talking.

struct Item {
  Span span;
  int head, channel;
  DEVICE int blocks() const { return (span.end - span.start + BLOCK - 1) / BLOCK; }
  DEVICE int first_token(int visit) const { return span.start + BLOCK * (REVERSE ? blocks() - 1 - visit : visit); }
};

template <class Body>
DEVICE void for_each_item(const Problem& p, Body body) {
  const u32 parts = (p.headdim + 63) / 64, per_span = parts * p.heads, spans = span_count(p.spans, p.batch);
  for (u32 span = 0, within = blockIdx.x;; within += p.programs) {
    span += within / per_span;
    within %= per_span;
    if (span >= spans) return;
    body(Item{read_span(p.spans, span, p.length), int(within / parts), int(within % parts * 64)});
  }
}

// ---- feed

struct LaneDecays { float2 cumulative, step, read, write; };  // of tokens 2·lane and 2·lane + 1

DEVICE LaneDecays work_out_decays(const Problem& p, int row, int token, int live, int head) {
  const int lane = lane_index();
  float step[2], log2_decay[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const i64 at = row * p.dt_row + (token + min(2 * lane + i, live - 1)) * p.dt_token + head * p.dt_head;
    step[i] = load_any(p.dt, kind_of(p.flags, DT_KIND), at);
  }
  const float rate = load_any(p.A, kind_of(p.flags, A_KIND), head) * LOG2_E;
  const float shift = load_any(p.bias, kind_of(p.flags, BIAS_KIND), head);
  UNROLL for (int i = 0; i < 2; ++i) {
    float value = p.flags & SOFTPLUS ? softplus(step[i] + shift) : step[i] + shift;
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
  return {sums, {step[0], step[1]}, REVERSE ? until_end : since_start, REVERSE ? since_start : until_end};
}

DEVICE void feed(const Problem& p, const Maps& maps) {
  if (warp_in_group() >= STAGES) return;
  const bool leader = lane_index() == 0, gated = MODE == 0 && p.flags & GATED;
  Stage stage{u32(warp_in_group())};
  Coordinates owed;  // where the output of this stage's last use belongs
  const auto retire_last_use = [&] {
    if (stage.use() == 0) return;
    barrier_wait(stage.is_done(), stage.use() - 1);
    if (HAS_OUTPUT && leader) store_panel(stage.out(), maps.out, owed);
  };

  u32 first_turn = 0;
  for_each_item(p, [&](const Item& item) {
    const int row = item.span.start / max(p.length, 1), group = item.head / (p.heads / p.groups);
    for (; int(stage.turn - first_turn) < item.blocks(); stage.turn += STAGES) {
      const int first = item.first_token(stage.turn - first_turn);
      const int token = first - row * p.length, live = min(BLOCK, item.span.end - first);
      const auto copy_in = [&] {
        retire_last_use();
        owed = ragged(item.channel, row, token, live, item.head);
        if (!leader) return;
        barrier_expect_bytes(stage.is_fed(), STAGE_BYTES - (HAS_OUTPUT && !gated ? PANEL : 0));
        load_panel(stage.values(), maps.values, owed, stage.is_fed());
        UNROLL for (int n = 0; n < PANELS; ++n) {
          const Coordinates at = ragged(64 * n, row, token, live, group);
          load_panel(stage.keys(n), maps.keys, at, stage.is_fed());
          if (HAS_OUTPUT) load_panel(stage.queries(n), maps.queries, at, stage.is_fed());
        }
      };
      // A stage that is still free starts its copies at once. Later, the decays fill the wait for it.
      if (stage.use() == 0) copy_in();
      __syncwarp();
      const LaneDecays mine = work_out_decays(p, row, token, live, item.head);
      if (stage.use() != 0) copy_in();
      Decays& decays = stage.decays();
      reinterpret_cast<float2*>(decays.cumulative)[lane_index()] = mine.cumulative;
      reinterpret_cast<float2*>(decays.step)[lane_index()] = mine.step;
      reinterpret_cast<float2*>(decays.read)[lane_index()] = mine.read;
      reinterpret_cast<float2*>(decays.write)[lane_index()] = mine.write;
      if (HAS_OUTPUT && leader) {
        wait_for_stores();
        if (gated) load_panel(stage.out(), maps.gate, owed, stage.is_fed());
      }
      barrier_arrive(stage.is_fed());
    }
    first_turn += item.blocks();
  });
  retire_last_use();
  wait_for_stores();
}

// ---- mix

DEVICE void mix(const Problem& p) {
  Stage stage{0};
  for_each_item(p, [&](const Item& item) {
    for (int visit = 0; visit < item.blocks(); ++visit, ++stage.turn) {
      barrier_wait(stage.is_fed(), stage.use());
      Accumulator scores;
      products_begin();
      UNROLL for (int n = 0; n < PANELS; ++n)
        multiply_panels<AS_IS, TRANSPOSED>(scores, stage.queries(n), stage.keys(n), n > 0);
      products_commit();

      const Decays& decays = stage.decays();
      Accumulator weight;
      UNROLL for (int i = 0; i < 16; ++i) {
        const float own = decays.cumulative[row_of_pair(i)], own_step = decays.step[row_of_pair(i)];
        const float2 other = pair_at(decays.cumulative, i), other_step = pair_at(decays.step, i);
        weight[2 * i] = REVERSE ? exp2_fast(other.x - own) * own_step : exp2_fast(own - other.x) * other_step.x;
        weight[2 * i + 1] = REVERSE ? exp2_fast(other.y - own) * own_step : exp2_fast(own - other.y) * other_step.y;
      }
      pin(weight);
      products_wait<0>();
      pin(scores);

      Fragment mixed;
      UNROLL for (int i = 0; i < 16; ++i) {
        // Selected, not multiplied by 0: the masked half may hold Inf.
        const auto causal = [&](int e) {
          const int ahead = column_of_pair(i) + e - row_of_pair(i);
          return (REVERSE ? ahead >= 0 : ahead <= 0) ? scores[2 * i + e] * weight[2 * i + e] : 0.f;
        };
        mixed[i] = pack(causal(0), causal(1));
      }
      const Stage last_owner{stage.turn - 2};
      if (stage.turn >= 2) barrier_wait(last_owner.is_done(), last_owner.use());
      store_straight(mixed, stage.mixed());
      publish_shared();
      barrier_arrive(stage.is_mixed());
    }
  });
}

// ---- chain

using State = Accumulator[PANELS];

// Calls visit(element, offset) for this thread's part of states[slot, head], which is (headdim, dstate).
template <class Visit>
DEVICE void for_each_element(State& state, const Problem& p, const Item& item, int slot, Visit visit) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int channel = item.channel + row_of_pair(half);
    if (channel >= p.headdim) continue;
    const i64 first = ((i64(slot) * p.heads + item.head) * p.headdim + channel) * p.dstate + column_of_pair(0);
    const int columns = p.dstate - column_of_pair(0);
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

DEVICE void keep_checkpoint(const State& state, const Problem& p, const Item& item, int boundary) {
  const int width = padded(p.headdim), depth = padded(p.dstate), quad_lane = lane_index() % 4;
  u16* const kept = p.checkpoints + (i64(checkpoint_slot(boundary)) * p.heads + item.head) * width * depth;
  UNROLL for (int n = 0; n < PANELS; ++n)
    UNROLL for (int piece = 0; piece < 4; ++piece) {
      // Four lanes trade their pairs of 32 columns, so that each stores 16 contiguous bytes.
      const int half = piece % 2, first_pair = 8 * (piece / 2) + half;
      u32 word[4];
      UNROLL for (int j = 0; j < 4; ++j)
        word[j] = pack(state[n][2 * (first_pair + 2 * j)], state[n][2 * (first_pair + 2 * j) + 1]);
      UNROLL for (int bit = 1; bit <= 2; ++bit)
        UNROLL for (int j = 0; j < 4; ++j) {
          if (j & bit) continue;
          const bool upper = quad_lane & bit;
          const u32 received = __shfl_xor_sync(~0u, upper ? word[j] : word[j + bit], bit);
          word[j] = upper ? received : word[j];
          word[j + bit] = upper ? word[j + bit] : received;
        }
      const int channel = item.channel + row_of_pair(half), column = 64 * n + 32 * (piece / 2) + 8 * quad_lane;
      if (channel < width && column < depth)
        *reinterpret_cast<uint4*>(kept + channel * depth + column) = {word[0], word[1], word[2], word[3]};
    }
}

// Starts y = state · queriesᵀ. Registers hold two panels of the rounded state at a time.
DEVICE void start_reading(Accumulator& y, const State& state, const Stage& stage) {
  constexpr int AT_ONCE = PANELS == 1 ? 1 : 2;
  UNROLL for (int first = 0; first < PANELS; first += AT_ONCE) {
    if (first > 0) products_wait<0>();
    Fragment rounded[AT_ONCE];
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      UNROLL for (int i = 0; i < 16; ++i) rounded[n][i] = pack(state[first + n][2 * i], state[first + n][2 * i + 1]);
      pin(rounded[n]);
    }
    products_begin();
    UNROLL for (int n = 0; n < AT_ONCE; ++n)
      multiply_fragment<TRANSPOSED>(y, rounded[n], stage.queries(first + n), first + n > 0);
    products_commit();
  }
}

DEVICE void write_output(Accumulator& y, const Fragment& values, const float (&skip)[2], bool gated, u32 panel) {
  UNROLL for (int i = 0; i < 16; ++i) {
    // Adding +0 keeps the sign of a zero from depending on later tokens' masked products.
    y[2 * i] = fmaf(unpack(values[i]).x, skip[i % 2], y[2 * i]) + 0.f;
    y[2 * i + 1] = fmaf(unpack(values[i]).y, skip[i % 2], y[2 * i + 1]) + 0.f;
  }
  Fragment out;
  if (gated) {
    load_transposed(out, panel);
    UNROLL for (int i = 0; i < 16; ++i)
      out[i] = pack(y[2 * i] * silu(unpack(out[i]).x), y[2 * i + 1] * silu(unpack(out[i]).y));
  } else {
    UNROLL for (int i = 0; i < 16; ++i) out[i] = pack(y[2 * i], y[2 * i + 1]);
  }
  store_transposed(out, panel);
  publish_shared();
}

DEVICE void advance(State& state, const Stage& stage, const float (&skip)[2], bool gated) {
  barrier_wait(stage.is_fed(), stage.use());
  const Decays& decays = stage.decays();
  Accumulator y;
  if (HAS_OUTPUT) start_reading(y, state, stage);

  // While the matrix units read the old state, decay it and weigh the values.
  const float decay = REVERSE ? decays.write[BLOCK - 1] : decays.read[BLOCK - 1];
  UNROLL for (int n = 0; n < PANELS; ++n) {
    UNROLL for (int i = 0; i < 32; ++i) state[n][i] *= decay;
    pin(state[n]);
  }
  if (HAS_OUTPUT && PANELS > 2) products_wait<0>();  // frees the registers of the rounded state
  Fragment values, written, remainder;
  load_transposed(values, stage.values());
  UNROLL for (int i = 0; i < 16; ++i) {
    const float2 value = unpack(values[i]), write = pair_at(decays.write, i);
    const float low = value.x * write.x, high = value.y * write.y;
    written[i] = pack(low, high);
    if (COMPENSATED) remainder[i] = pack(low - unpack(written[i]).x, high - unpack(written[i]).y);
  }
  pin(written);
  if (COMPENSATED) pin(remainder);

  if (HAS_OUTPUT) {
    products_wait<0>();
    pin(y);
    UNROLL for (int i = 0; i < 16; ++i) {
      y[2 * i] *= pair_at(decays.read, i).x;
      y[2 * i + 1] *= pair_at(decays.read, i).y;
    }
    pin(y);
    barrier_wait(stage.is_mixed(), stage.use());
  }
  products_begin();
  if (HAS_OUTPUT) {
    multiply_fragment<TRANSPOSED>(y, values, stage.mixed(), true);
    products_commit();
  }
  UNROLL for (int n = 0; n < PANELS; ++n) {
    multiply_fragment<AS_IS>(state[n], written, stage.keys(n), true);
    if (COMPENSATED) multiply_fragment<AS_IS>(state[n], remainder, stage.keys(n), true);
  }
  products_commit();
  if (HAS_OUTPUT) {
    products_wait<1>();
    pin(y);
    write_output(y, values, skip, gated, stage.out());
  }
  products_wait<0>();
  UNROLL for (int n = 0; n < PANELS; ++n) pin(state[n]);
  barrier_arrive(stage.is_done());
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
      skip[half] = load_any(p.D, kind_of(p.flags, D_KIND), at);
    }
    State state = {};
    if (source >= 0)
      with_kind(kind_of(p.flags, INITIAL_KIND), [&](Kind kind) {
        for_each_element(state, p, item, source, [&](float& value, i64 at) { value = load_any(p.initial, kind, at); });
      });

    for (int visit = 0; visit < item.blocks(); ++visit, ++stage.turn) {
      advance(state, stage, skip, MODE == 0 && p.flags & GATED);
      const int boundary = item.first_token(visit) + (REVERSE ? 0 : BLOCK);
      if (KEEPS_CHECKPOINTS && (boundary - item.span.start) % CHUNK == 0 && visit < item.blocks() - 1)
        keep_checkpoint(state, p, item, boundary);
    }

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
    const void* D, const void* initial, void* varlen, float* final, u16* checkpoints, const int* spans,
    int batch, int length, int heads, int groups, int headdim, int dstate, int first_final, int programs, int flags) {
  const Problem p{dt, A, bias, dt_row, dt_token, dt_head, dt_min, dt_max, D, initial, varlen, final, checkpoints,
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
    if (HAS_OUTPUT) release_registers<112>();
    feed(p, Maps{values, keys, queries, gate, out});
  } else if (role == 1) {
    if (HAS_OUTPUT) claim_registers<256>();
    chain(p);
  } else if (HAS_OUTPUT) {
    release_registers<136>();
    mix(p);
  }
}
