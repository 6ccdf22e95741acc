// Two orders for the steps of mainloop.cuh, which give the same bits. The tensor cores idle whenever all warpgroups are
// between their wgmmas, so each order keeps as little there as the tile's registers allow.
//
// Each adds up one tile of `blocks` blocks, whose first stage is full, and leaves the ring at the next tile's.
#pragma once
#include "fp8/sm90/mainloop.cuh"

// Whether it is one of the large tiles for block scales, whose rounds have few factors.
constexpr bool IS_LARGE = CONSUMERS == 256 && SEGMENT > 1 && K_BLOCKS == 1;

// With a factor for each sum, two warpgroups that start their wgmmas together would long scale their sums together. So
// they take turns, which gains nothing if a stage has more rounds. Named barrier 1 + g lets warpgroup g start.
struct Turns {
  static constexpr bool ARE_TAKEN = CONSUMERS == 256 && SEGMENT == 1 && ROUNDS == 1;
  int group;

  DEVICE void wait() const { if (ARE_TAKEN) wait_for_turn(1 + group); }
  DEVICE void pass() const { if (ARE_TAKEN) pass_turn(2 - group); }
  DEVICE void open() const { if (group == 1) pass(); }
  DEVICE void close() const { if (group == 0) wait(); }
};

// A round ends before the next begins. A large tile reads its factors before the wgmmas, since shared memory answers
// slowly during those, and ptxas would wait for it between two of them.
template <int FORMATS>
DEVICE void add_in_order(ScaledMainloop& loop, int blocks) {
  constexpr int UNROLLED = IS_LARGE && ROUNDS == 1 ? 4 : 1;
  Ring& ring = loop.ring;
  const Turns turns{loop.group};
  ScaledMainloop::Sums sums = {};
  _Pragma("unroll UNROLLED") do {
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      ScaledMainloop::Factors factors;
      if (IS_LARGE) loop.read_factors(factors, round);
      turns.wait(), loop.start<FORMATS, true>(sums, round), turns.pass();
      if (!IS_LARGE) loop.read_factors(factors, round);
      const u32 empty = ring.empty();
      if (round == ROUNDS - 1) ring.has_read(), ring.advance();
      loop.promote(sums, factors, round, empty, blocks);
    }
    blocks -= SCALED_BLOCKS;
    ring.wait_until_full(blocks > 0);
  } while (blocks > 0);
}

// A narrow tile has registers for two blocks' sums, so one's wgmmas run during the other's FMAs.
DEVICE void add_overlapping(ScaledMainloop& loop, int blocks) {
  struct Block {
    ScaledMainloop::Sums sums;
    ScaledMainloop::Factors factors;
    u32 empty;
  } even, odd;
  const auto begin = [&](Block& block) {
    loop.ring.wait_until_full();
    loop.start<0, false>(block.sums, 0);
    loop.read_factors(block.factors, 0);
    block.empty = loop.ring.empty();
    loop.ring.has_read(), loop.ring.advance();
  };
  const auto follow = [&](Block& running, Block& next) {
    begin(next);
    loop.promote<1>(running.sums, running.factors, 0, running.empty);
  };
  const auto end = [&](Block& last) { loop.promote(last.sums, last.factors, 0, last.empty); };
  begin(even);
  _Pragma("unroll 1") for (int left = blocks - 1; left >= 2; left -= 2) follow(even, odd), follow(odd, even);
  if (blocks % 2 == 0) follow(even, odd), end(odd);
  else end(even);
}

DEVICE void add_tile(ScaledMainloop& loop, int blocks, int mode) {
  const int formats = SEGMENT == 1 ? mode & (A_E5M2 | B_E5M2) : 0;
  if (IS_LARGE && TILE_N <= 128) add_overlapping(loop, blocks);
  else if (formats == 0) add_in_order<0>(loop, blocks);
  else if (formats == A_E5M2) add_in_order<A_E5M2>(loop, blocks);
  else if (formats == B_E5M2) add_in_order<B_E5M2>(loop, blocks);
  else add_in_order<A_E5M2 | B_E5M2>(loop, blocks);
}
