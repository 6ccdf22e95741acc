// A tile of the backward pass: ROWS queries of one head, or with OF_KEYS, as many keys.
//
// A tile of keys meets a squad, which is up to SQUAD heads of its group, so that few key heads still fill the GPU. If a
// group has several squads, their shares are float32, and totals.cu adds them. It takes the blocks from the last to the
// first, so that causal tiles which start together read the same ones, from L2.
#pragma once
#include "attention/tile.cuh"

// How far a tile's tokens see, or are seen, into the other side.
struct Reach { int before, after; };

DEVICE Reach reach_of(const Sequences& all) {
  return OF_KEYS ? Reach{all.ahead, all.behind} : Reach{all.behind, all.ahead};
}

DEVICE int own_heads(const Sequences& all) { return OF_KEYS ? all.heads / u32(all.group) : all.heads; }
DEVICE int squads_of(const Sequences& all) { return OF_KEYS ? (all.group + SQUAD - 1) / u32(SQUAD) : 1; }

// The steps of a tile, whose `piece` is its squad.
struct Steps {
  int heads, left, block, turn = 0;

  DEVICE Steps(const Sequences& all, int squad, int begin, int end)
      : heads(OF_KEYS ? min(all.group - squad * SQUAD, SQUAD) : 1), left(heads * (end - begin)),
        block(OF_KEYS ? end - 1 : begin) {}

  // Returns whether there is another.
  DEVICE bool advance() {
    if (!OF_KEYS) ++block;
    else if (++turn == heads) turn = 0, --block;
    return --left;
  }
};

// The host has zeroed the gradients of tokens that no tile covers.
DEVICE Tile locate(const Sequences& all, const Order& order, Order::Item item) {
  const int track = item.track / u32(squads_of(all)), heads = own_heads(all), row = track / u32(heads);
  int slot = OF_KEYS ? item.rank : order.slots - 1 - item.rank, sequence = row;
  if (all.are_packed())
    sequence = all.find(slot, OF_KEYS ? all.key_starts : all.offsets, OF_KEYS ? all.capacity : all.queries, ROWS);
  Range queries = all.queries_of(sequence);
  const Range keys = all.keys_of(sequence);
  const int blind = max(queries.count - keys.count - all.ahead, 0);  // left padding, which must not shift the blocks
  queries.start += blind, queries.count -= blind;
  const Range own = OF_KEYS ? keys : queries, other = OF_KEYS ? queries : keys;
  const int tokens = min(own.count - slot * ROWS, ROWS), position = other.count - own.count + slot * ROWS;
  const int low = max(position - reach_of(all).before, 0);
  const int high = min(position + tokens + reach_of(all).after, other.count);
  return {low < high ? max(tokens, 0) : 0, low / BLOCK, (high - 1) / BLOCK + 1, position, other.count,
          own.start + slot * ROWS, track - row * heads, row, other.start, sequence,
          item.track - track * squads_of(all)};
}
