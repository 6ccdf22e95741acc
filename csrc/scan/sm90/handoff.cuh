// Hands a chain's float32 state from one thread block to another, which continues the chain.
//
// The state waits in the output that the receiver has yet to write, so it takes no memory: a tile of the state fills
// the chain's output for two whole blocks. Each warp has a flag in `ready` for each tile, which starts as 0.
// A receiver waits only for a thread block that started before it and waits for nothing, so there is no deadlock.
#pragma once
#include "ptx/flags.cuh"
#include "scan/sm90/sweep_item.cuh"

struct Handoff {
  const Problem& p;
  int row, head, channel, chain, number;

  DEVICE u8* flag(int tile) const {
    return p.handoffs.ready + ((number * CHAINS + chain) * 4 + warp_in_warpgroup()) * MAX_STATE_TILES + tile;
  }

  // Calls move(values, address) for each vector of this thread's share of a tile. The receiver's first block begins
  // with token `start` of the row.
  template <class Move>
  DEVICE void for_each_vector(Accumulator& values, int start, int tile, Move move) const {
    const Handoffs& to = p.handoffs;
    constexpr int NEXT_BLOCK = REVERSE ? -BLOCK : BLOCK;
    const int thread = opaque(threadIdx.x % 128), token = start + 2 * tile * NEXT_BLOCK + thread / 8;
    u16* const first = to.out + row * to.out_row + token * to.out_token + head * to.out_head + channel + thread % 8 * 8;
    UNROLL for (int i = 0; i < 8; ++i) {
      const int later = 16 * (i % 4) + i / 4 * NEXT_BLOCK;
      move(values + 4 * i, reinterpret_cast<float4*>(first + later * to.out_token));
    }
  }

  // `state` begins with tile `first`.
  DEVICE void send(State& state, int start, int first = 0) const {
    UNROLL for (int n = 0; n < STATE_TILES; ++n)
      if (64 * (first + n) < p.dstate) for_each_vector(state[n], start, first + n, [](const float* v, float4* at) {
        __stcg(at, {v[0], v[1], v[2], v[3]});
      });
    raise_flags(flag(first + lane_index()), lane_index() < STATE_TILES);
  }

  DEVICE void receive(State& state, int start) const {
    wait_for_flags(flag(min(lane_index() % STATE_TILES, (p.dstate - 1) / 64)));
    UNROLL for (int n = 0; n < STATE_TILES; ++n)
      if (64 * n < p.dstate) for_each_vector(state[n], start, n, [](float* v, const float4* at) {
        const float4 vector = __ldcg(at);
        v[0] = vector.x, v[1] = vector.y, v[2] = vector.z, v[3] = vector.w;
      });
    fence_proxy_async_global();  // TMA overwrites it
  }
};
