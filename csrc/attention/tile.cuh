// The tiles of a call, and the order in which they are taken.
#pragma once
#include "attention/sequences.cuh"

// A tile is `tokens` tokens of one sequence, and meets the blocks from `begin` to before `end` of its other side: keys
// for a tile of queries, and queries for a tile of keys. `position` is that of its first token, counted as the other
// side's `length` tokens are. A tile with no tokens is the last.
struct alignas(16) Tile { int tokens, begin, end, position, length, token, head, row, start, sequence, piece; };

#define ORDER_PARAMETERS u32 items, u32 tracks, u32 slots, u32 section, u32 last_section
#define ORDER_ARGUMENTS items, tracks, slots, section, last_section

// A track is a row's head, or the heads that share a tile, and has `slots` tiles. A section of tracks, whose keys fit
// L2 together, is finished before the next. Within it the tiles go in order of rank, which puts the longest first.
// The last section, from track `last_section` on, is large enough for its short tiles to even out the SMs.
struct Order {
  u32 items, tracks, slots, section, last_section;

  struct Item { int track, rank, piece; };

  DEVICE Item operator[](u32 index) const {
    const u32 piece = index / (tracks * slots), within = index - piece * tracks * slots;
    const u32 first = min(within / (section * slots) * section, last_section), rest = within - first * slots;
    const u32 size = first < last_section ? section : tracks - first;
    return {int(first + rest % size), int(rest / size), int(piece)};
  }
};
