// Loads and stores the states of sweep.cu: a span's first and last, and the checkpoints of the backward pass.
#pragma once
#include "scan/sm80/sweep_item.cuh"

// A strip is 16 channels of a chain. The consumer warps take the bunch's strips in order.
constexpr int STRIPS = CHAINS;
using States = State[STRIPS];
DEVICE int own_chain() { return warp_in_warpgroup() * STRIPS / 4; }
DEVICE int own_strip(int s) { return warp_in_warpgroup() * STRIPS % 4 + s; }

// Calls visit(pair, address, elements) for each pair of this thread's elements of a float32 state, with the number of
// elements that its row has from there on. `slot` is the slot's first.
template <class Float, class Visit>
DEVICE void for_each_pair(States& states, const Problem& p, Chain chain, Float* slot, Visit visit) {
  UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
    const int channel = chain.channel + opaque(16 * own_strip(i / 2) + row_in_square(i));
    const int column = opaque(column_of_pair(0));
    Float* const first = slot + (i64(chain.head) * p.headdim + channel) * p.dstate + column;
    const int elements = channel < p.headdim ? p.dstate - column : 0;
    UNROLL for (int j = 0; j < 8 * STATE_TILES; ++j)
      visit(states[i / 2][j / 8] + j % 8 * 4 + i % 2 * 2, first + 8 * j, elements - 8 * j);
  }
}

DEVICE void load_initial_state(States& states, const Problem& p, const Item& item, Chain chain) {
  if (!p.initial || item.source < 0) return;
  const float* const slot = p.initial + item.source * (i64(p.heads) * p.headdim * p.dstate + p.gap);
  for_each_pair(states, p, chain, slot, [](float* pair, const float* at, int elements) {
    UNROLL for (int i = 0; i < 2; ++i)
      if (i < elements) pair[i] = at[i];
  });
}

DEVICE void store_final_state(States& states, const Problem& p, const Item& item, Chain chain) {
  if (!p.final || item.sink < max(p.first_final, 0)) return;
  float* const slot = p.final + (item.sink - p.first_final) * (i64(p.heads) * p.headdim * p.dstate) + item.sink * p.gap;
  if (p.dstate % 2 == 0) {
    for_each_pair(states, p, chain, slot, [](const float* pair, float* at, int elements) {
      if (elements > 0) *reinterpret_cast<float2*>(at) = {pair[0], pair[1]};
    });
  } else {
    for_each_pair(states, p, chain, slot, [](const float* pair, float* at, int elements) {
      UNROLL for (int i = 0; i < 2; ++i)
        if (i < elements) at[i] = pair[i];
    });
  }
}

// Pair i of a tile, as RowScales::round gives it. With no branch, this can lie between products.
DEVICE u32 round_pair(const Accumulator& tile, int i, const RowScales& scales) {
  if (BF16) return pack(tile[2 * i], tile[2 * i + 1]);
  return pack(tile[2 * i] * scales.of(i % 2, -1), tile[2 * i + 1] * scales.of(i % 2, -1));
}

// If a chunk ends with this visit, stores the state for the backward pass's other kernels.
DEVICE void keep_checkpoint(const States& states, const Problem& p, const Item& item, Chain chain, int visit) {
  const u32 block = p.reverse() ? item.blocks() - 1 - visit : visit + 1;
  if (!p.checkpoints || block % (CHUNK / BLOCK) || visit + 1 == item.blocks()) return;
  if (p.out && visit < item.first_output) return;  // an earlier segment stores it
  const i64 slot = checkpoint_slot(item.row * p.length + item.start + BLOCK * block);
  const int lane = opaque(lane_index());
  UNROLL for (int s = 0; s < STRIPS; ++s) {
    const RowScales scales(states[s]);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int channel = chain.channel + 16 * own_strip(s) + 8 * half + lane / 4;
      const i64 row = (slot * p.heads + chain.head) * p.width() + channel;
      const int columns = channel < p.width() ? p.dstate - lane % 4 * 8 : 0;
      u16* const first = p.checkpoints + row * p.depth() + lane % 4 * 8;
      if (scales.any && channel < p.width() && lane % 4 == 0) p.row_scales[row] = scales.of(half, 1);
      UNROLL for (int j = 0; j < 2 * STATE_TILES; ++j) {
        u32 words[4];
        UNROLL for (int i = 0; i < 4; ++i) words[i] = round_pair(states[s][j / 2], j % 2 * 8 + 2 * i + half, scales);
        st_global_v4_if(first + 32 * j, transpose_quad(words), 32 * j < columns);
      }
    }
  }
}
