// A tile of the forward pass. Its ROWS rows are the `pack` heads of each of its tokens, which share their keys.
#pragma once
#include "attention/tile.cuh"

// With `partial_sums`, a tile covers one piece, and combine.cu joins them.
struct Results {
  u16* out;
  i64 out_row, out_token, out_head;
  float *lse, *partial_sums, *partial_totals;
  int pieces;
};

DEVICE Tile locate(const Sequences& all, const Order& order, Order::Item item, int pack, bool is_split) {
  const int size = ROWS / u32(pack), packs = all.heads / u32(pack), row = item.track / u32(packs);
  int slot = order.slots - 1 - item.rank;
  const int sequence = all.are_packed() ? all.find(slot, all.offsets, all.queries, size) : row;
  const Range queries = all.queries_of(sequence), keys = all.keys_of(sequence);
  const int tokens = max(min(queries.count - slot * size, size), 0);
  const int position = keys.count - queries.count + slot * size;
  int low = max(position - all.behind, 0), high = min(position + tokens + all.ahead, keys.count);
  if (is_split) low = max(low, item.piece * PIECE), high = min(high, (item.piece + 1) * PIECE);
  const bool sees_keys = low < high;
  return {sees_keys || !is_split ? tokens : 0, sees_keys ? low / BLOCK : 0, sees_keys ? (high - 1) / BLOCK + 1 : 0,
          position, keys.count, queries.start + slot * size, (item.track - row * packs) * pack, row, keys.start,
          sequence, item.piece};
}

// The keys that every query of a tile sees, and the blocks that hold no others. The other blocks are the tile's edges.
struct Interior {
  int first_key, end_key, begin, end;

  DEVICE Interior(const Sequences& all, const Tile& tile)
      : first_key(max(tile.position + tile.tokens - 1 - all.behind, 0)),
        end_key(max(min(tile.position + all.ahead + 1, tile.length), 0)),
        begin(u32(first_key + BLOCK - 1) / BLOCK), end(u32(end_key) / BLOCK) {}

  DEVICE bool holds(int block) const { return block >= begin && block < end; }
};
