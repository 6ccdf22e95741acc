// A P block's state in registers, and its rounding to 16 bits. Each of four warps holds 16 channels, in the layout of
// ptx/ldmatrix.cuh, which is that of wgmma's accumulators and of mma.sync's.
#pragma once
#include "common/ssd.cuh"

constexpr int STATE_TILES = DSTATE / 64;

using State = Accumulator[STATE_TILES];

DEVICE void round_tile(Fragment& rounded, const Accumulator& tile) {
  UNROLL for (int i = 0; i < 16; ++i) rounded[i] = pack(tile[2 * i], tile[2 * i + 1]);
}

// fp16 ends at 65504, far below a float32 state. So a row that exceeds it is divided by a power of two before it is
// rounded, and its products are multiplied by that again. The scale depends on the row alone, as in `fp16_scale`
// of common_kernels.py.
struct RowScales {
  u32 exponents = 0;  // the scales of this thread's two rows, 16 bits each
  bool any = false;  // whether any of the warp's rows may need a scale

  RowScales() = default;
  DEVICE explicit RowScales(const State& state) {
    if (BF16) return;
    // Most states need no scale. A sum of squares shows that in half the time that a maximum takes.
    float squares[4] = {};
    UNROLL for (int i = 0; i < 32 * STATE_TILES; ++i)
      squares[i % 4] = fmaf(state[i / 32][i % 32], state[i / 32][i % 32], squares[i % 4]);
    any = __any_sync(~0u, !((squares[0] + squares[1]) + (squares[2] + squares[3]) < 0x1p31f));
    if (!any) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      float top = 0.f;
      UNROLL for (int i = 0; i < 32 * STATE_TILES; ++i)
        if (i / 2 % 2 == half) top = fmaxf(top, fabsf(state[i / 32][i % 32]));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      if (top > 65504.f) exponents |= ((__float_as_uint(top) >> 23) - (127 + 14)) << 16 * half;
    }
  }

  // Returns the scale of this thread's row `half` if `sign` is 1, and its reciprocal if `sign` is -1.
  DEVICE float of(int half, int sign) const {
    return __uint_as_float((127 + sign * (exponents >> 16 * half & 0xffff)) << 23);
  }

  DEVICE void round(Fragment& rounded, const Accumulator& tile) const {
    if (!any) return round_tile(rounded, tile);
    UNROLL for (int i = 0; i < 16; ++i)
      rounded[i] = pack(tile[2 * i] * of(i % 2, -1), tile[2 * i + 1] * of(i % 2, -1));
  }

  template <int COUNT>
  DEVICE void restore(float (&products)[COUNT]) const {
    if (any) UNROLL for (int i = 0; i < COUNT; ++i) products[i] *= of(i / 2 % 2, 1);
  }
};
