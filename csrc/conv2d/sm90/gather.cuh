// Collects terms from the images, by cp.async. Unlike TMA's im2col mode, this takes any stride, padding and dilation,
// and fills a block of terms with several taps if each has few channels.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/warp.cuh"

// `cp_async_16`, but L1 keeps what it reads.
DEVICE void cp_async_16_cached(u32 to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// As conv2d/common_kernels.py describes it.
struct Divisor {
  u64 bits;

  DEVICE int value() const { return int(bits); }
  DEVICE int quotient(int count) const {
    const int estimate = __umulhi(count, u32(bits >> 32));
    return estimate + (count - estimate * value() >= value());
  }
};

struct Indices { int first, middle, last; };

DEVICE Indices split(int count, Divisor middle, Divisor last) {
  const int rest = last.quotient(count), first = middle.quotient(rest);
  return {first, rest - first * middle.value(), count - rest * last.value()};
}

// As in conv2d/geometry.py.
struct Axis {
  u32 size;
  Divisor extent, taps;
  int stride, hop, origin;
};

constexpr u32 OUTSIDE = 1 << 29;  // a coordinate that no tap or pixel brings back into an image

// Where a vector of terms lies from a pixel's first tap: `down` and `across`, which is `step` pixels modulo 2³².
struct Tap {
  u32 down, across, step;
  const char* channel;
};

// `pixels` counts those of the result, and `vectors` one group's channels.
struct Images {
  const u16* source;
  u32 pitch_bytes;
  Axis y, x;
  int pixels;
  Divisor vectors;

  DEVICE int terms() const { return 8 * y.taps.value() * x.taps.value() * vectors.value(); }

  // That of this lane, in the block of 64 terms that starts at `first_term`.
  DEVICE Tap tap_at(int group, int first_term) const {
    const Indices at = split(u32(first_term) / 8 + lane_index() % 8, x.taps, vectors);
    const u32 down = at.first < y.taps.value() ? at.first * y.hop : OUTSIDE, across = at.middle * x.hop;
    const u16* channel = source + 8 * (group * vectors.value() + at.last);
    return {down, across, down * x.size + across, reinterpret_cast<const char*>(channel)};
  }
};

#define COMMON_PARAMETERS                                                                                   \
  const u16 *source, u32 pitch, u32 height, u64 rows, u64 taps_y, int stride_y, int hop_y, int origin_y,    \
      u32 width, u64 columns, u64 taps_x, int stride_x, int hop_x, int origin_x, int pixels, u64 vectors,   \
      int outputs, u64 groups, u64 tiles, u32 count, int is_pointwise
#define IMAGES                                                                   \
  {source, 2 * pitch, {height, {rows}, {taps_y}, stride_y, hop_y, origin_y},     \
   {width, {columns}, {taps_x}, stride_x, hop_x, origin_x}, pixels, {vectors}}

// A warpgroup's copies for ROWS pixels. Eight neighbouring threads copy a pixel's 128 bytes, so a warp takes four at a
// time.
template <int ROWS>
struct Gather {
  static constexpr int WARP_ROWS = ROWS / 4, TURNS = WARP_ROWS / 4;
  u32 corner[TURNS], top[TURNS], left[TURNS];  // of each pixel's first tap; `corner` is its index, modulo 2³²

  // Each lane finds one pixel in the images, and passes that to the lanes that copy it.
  DEVICE void locate(const Images& images, int first_pixel) {
    const Axis &y = images.y, &x = images.x;
    UNROLL for (int start = 0; start < WARP_ROWS; start += 32) {
      const int pixel = first_pixel + warp_in_warpgroup() * WARP_ROWS + start + lane_index();
      const Indices at = split(pixel, y.extent, x.extent);
      const u32 down = pixel < images.pixels ? at.middle * y.stride + y.origin : OUTSIDE;
      const u32 across = at.last * x.stride + x.origin, index = (at.first * y.size + down) * x.size + across;
      UNROLL for (int turn = start / 4; turn < start / 4 + 8 && turn < TURNS; ++turn) {
        const int owner = turn % 8 * 4 + lane_index() / 8;
        corner[turn] = __shfl_sync(~0u, index, owner);
        top[turn] = __shfl_sync(~0u, down, owner), left[turn] = __shfl_sync(~0u, across, owner);
      }
    }
  }

  // Padding, and whatever lies beyond the last pixel or the last term, is filled with zeros.
  DEVICE void load(const Images& images, const Tap& tap, u32 smem_tile) const {
    const int vector = lane_index() % 8, row = warp_in_warpgroup() * WARP_ROWS + lane_index() / 8;
    const u32 to[2] = {smem_tile + swizzle_128b(row, vector), smem_tile + swizzle_128b(row + 4, vector)};
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const bool inside = (top[turn] + tap.down < images.y.size) & (left[turn] + tap.across < images.x.size);
      const char* from = tap.channel + u64(corner[turn] + tap.step) * images.pitch_bytes;
      if (THROUGH_L1) cp_async_16_cached(to[turn % 2] + turn / 2 * 1024, from, inside);
      else cp_async_16(to[turn % 2] + turn / 2 * 1024, from, inside);
    }
  }
};
