// A slot's state in step.cuh. A token's output uses the state only after rounding it to 16 bits, and the state changes
// once in 64 tokens. So the pool also keeps the rounded state, and most steps read that alone, which is half the bytes.
//
// The family's `Decays` must be declared before this header.
#pragma once
#include "common/ssd_state.cuh"

// A barrier that also orders what the family's matrix instructions read from shared memory.
DEVICE void sync_tiles();

constexpr u32 STRIP_BYTES = STEP_TOKENS * 128;  // a strip is the first 16 rows of a shared-memory tile

// Values and keys have a row for each token of the block. Queries and `mixed` have one for each new token.
struct Stage {
  static constexpr u32 KEYS_AT = SMEM_TILE_BYTES;
  DEVICE u32 values() const { return shared_address(shared); }
  DEVICE u32 keys(int n) const { return values() + KEYS_AT + n * SMEM_TILE_BYTES; }
  DEVICE u32 queries(int n) const { return keys(STATE_TILES) + n * STRIP_BYTES; }
  DEVICE u32 mixed() const { return queries(STATE_TILES); }
  DEVICE Decays& decays() const {
    return *reinterpret_cast<Decays*>(shared + (1 + STATE_TILES) * (SMEM_TILE_BYTES + STRIP_BYTES));
  }
  DEVICE u32 mark() const { return mixed() + STRIP_BYTES + sizeof(Decays); }
};
static_assert((1 + STATE_TILES) * (SMEM_TILE_BYTES + STRIP_BYTES) + sizeof(Decays) + 32 <= SHARED_BYTES,
              "the route declares too little shared memory");

// A P block's float32 state in memory. Only the first `depth` columns of the first `channels` rows exist.
struct StoredState {
  float* first;
  int channels, depth;

  // Calls visit(pair, address) for this thread's part of tile n. Rows past the end are skipped, unless `repeat_last` is
  // set, which gives them the address of the last row.
  template <class Visit>
  DEVICE void for_each_pair(Accumulator& tile, int n, bool repeat_last, Visit visit) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      float* const row = first + opaque(min(row_of_pair(half), channels - 1) * depth + column_of_pair(0));
      if (!repeat_last && row_of_pair(half) >= channels) continue;
      UNROLL for (int i = half; i < 16; i += 2)
        if (64 * n + 8 * (i / 2) < depth) visit(tile + 2 * i, reinterpret_cast<float2*>(row + 64 * n + 8 * (i / 2)));
    }
  }

  DEVICE void load(Accumulator& tile, int n) const {
    for_each_pair(tile, n, true, [](float* pair, const float2* at) {
      const float2 value = __ldcs(at);
      pair[0] = value.x, pair[1] = value.y;
    });
  }

  DEVICE void store(Accumulator& tile, int n) const {
    for_each_pair(tile, n, false, [](const float* pair, float2* at) { *at = {pair[0], pair[1]}; });
  }
};

// The state as an operand. Memory holds it in the order of the registers, so every access is a whole vector.
struct RoundedState {
  Fragment tiles[STATE_TILES] = {};
  float scales[2] = {1.f, 1.f};  // those of RowScales, which only fp16 has

  // Rounds the state whose tile n make(tile, n) gives, starting from zeros. bf16 needs only one tile at a time, which
  // leaves registers for more thread blocks on an SM. Finished tiles wait in shared memory from byte `spare` on.
  // A scale of fp16 depends on a whole row.
  template <class Make>
  DEVICE void round(u32 spare, Make make) {
    if (BF16) {
      const auto parked = [&](int n, int k) {
        return reinterpret_cast<uint4*>(shared + spare + n * SMEM_TILE_BYTES) + k * THREADS + threadIdx.x;
      };
      _Pragma("unroll 1") for (int n = 0; n < STATE_TILES; ++n) {
        Accumulator tile = {};
        Fragment f;
        make(tile, n);
        round_tile(f, tile);
        sync_tiles();  // no warp still reads what lay in the spare tile
        UNROLL for (int k = 0; k < 4; ++k) *parked(n, k) = {f[4 * k], f[4 * k + 1], f[4 * k + 2], f[4 * k + 3]};
      }
      UNROLL for (int i = 0; i < 4 * STATE_TILES; ++i) {
        const uint4 words = *parked(i / 4, i % 4);
        u32* const to = tiles[i / 4] + i % 4 * 4;
        to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
      }
      return;
    }
    State state = {};
    UNROLL for (int n = 0; n < STATE_TILES; ++n) make(state[n], n);
    const RowScales of_rows(state);
    UNROLL for (int n = 0; n < STATE_TILES; ++n) of_rows.round(tiles[n], state[n]);
    UNROLL for (int half = 0; half < 2; ++half) scales[half] = of_rows.of(half, 1);
  }

  // Calls visit(four registers, address). Warps with no channel, and tiles past `depth`, have no memory.
  template <class Visit>
  DEVICE void for_each_vector(int* record, int channels, int depth, Visit visit) {
    const u32 thread = opaque(threadIdx.x), warp = thread / 32;
    uint4* const first = reinterpret_cast<uint4*>(record + ROUNDED_AT) + warp * ((depth + 63) / 64 * 128) + thread % 32;
    UNROLL for (int n = 0; n < STATE_TILES; ++n)
      UNROLL for (int k = 0; k < 4; ++k)
        if (16 * warp < channels && 64 * n < depth) visit(tiles[n] + 4 * k, first + 128 * n + 32 * k);
  }

  DEVICE static float2* scales_in(int* record) {
    return reinterpret_cast<float2*>(record + SCALES_AT) + threadIdx.x / 4;
  }

  DEVICE void load(int* record, int channels, int depth) {
    for_each_vector(record, channels, depth, [](u32* to, const uint4* from) {
      asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from) : "memory");
    });
    if (BF16) return;
    const float2 pair = *scales_in(record);
    scales[0] = pair.x, scales[1] = pair.y;
  }

  DEVICE void store(int* record, int channels, int depth) {
    for_each_vector(record, channels, depth, [](u32* from, uint4* to) { *to = {from[0], from[1], from[2], from[3]}; });
    if (!BF16 && threadIdx.x % 4 == 0) *scales_in(record) = {scales[0], scales[1]};
  }
};
