// float32 products on bf16 tensor cores. A value is split into two bf16 pieces, `high` and the `low` that its rounding
// left, and a·b is a.low·b.high + a.high·b.low + a.high·b.high. That is within 2^-15 of the product, and typically
// 4e-6.
#pragma once
#include "common/ssd.cuh"

static_assert(BF16, "the pieces are bf16, which has float32's range");

// Both pieces of a finite value are finite, so a weight of 0 hides it. An infinity ends up in `low`.
DEVICE void split(u32& high, u32& low, float first, float second) {
  high = pack_bf16_satfinite(first, second);
  low = pack(first - unpack(high).x, second - unpack(high).y);
}

struct Pieces {
  Fragment high, low;
  DEVICE void set(const Accumulator& tile) {
    UNROLL for (int i = 0; i < 16; ++i) split(high[i], low[i], tile[2 * i], tile[2 * i + 1]);
    fence_operand(high), fence_operand(low);
  }
};

// 64×64 floats in shared memory. They arrive raw, and may then be split in place into a tile of each piece.
struct FloatTile {
  static constexpr u32 BYTES = 2 * SMEM_TILE_BYTES;
  u32 address;

  DEVICE u32 high() const { return address; }
  DEVICE u32 low() const { return address + SMEM_TILE_BYTES; }

  // The address of a raw float. Each half of a row lies where that row of one piece will.
  DEVICE u32 raw(u32 row, u32 column) const {
    return address + column / 32 * SMEM_TILE_BYTES + swizzle_128b(row, column / 4 % 8) + column % 4 * 4;
  }

  // Stores the pieces of four floats. `offset` is in either piece's tile.
  DEVICE void store(u32 offset, float4 floats) const {
    u32 highs[2], lows[2];
    split(highs[0], lows[0], floats.x, floats.y), split(highs[1], lows[1], floats.z, floats.w);
    st_shared_v2(high() + offset, __uint_as_float(highs[0]), __uint_as_float(highs[1]));
    st_shared_v2(low() + offset, __uint_as_float(lows[0]), __uint_as_float(lows[1]));
  }
  DEVICE static u32 offset(u32 row, u32 column) { return swizzle_128b(row, column / 8) + column % 8 * 2; }

  // A warpgroup splits the tile. Each row belongs to one warp. What lies beyond `columns` becomes 0.
  DEVICE void split_in_place(int columns) const {
    const int row = threadIdx.x % 128 / 16, column = threadIdx.x % 16 * 4;
    uint4 bits[8] = {};
    if (column < columns) UNROLL for (int i = 0; i < 8; ++i) bits[i] = ld_shared_v4(raw(row, column) + 8 * 128 * i);
    __syncwarp();
    UNROLL for (int i = 0; i < 8; ++i)
      store(offset(row, column) + 8 * 128 * i,
            {__uint_as_float(bits[i].x), __uint_as_float(bits[i].y), __uint_as_float(bits[i].z),
                __uint_as_float(bits[i].w)});
  }
};

// These start d = a·b, or d += a·b. The small terms come first, because the tensor cores truncate each sum.
template <bool TRANSPOSE_B>
DEVICE void start_product(Accumulator& d, const Pieces& a, FloatTile b, bool add) {
  wgmma_rs<TRANSPOSE_B>(d, a.low, b.high(), add);
  wgmma_rs<TRANSPOSE_B>(d, a.high, b.low(), true);
  wgmma_rs<TRANSPOSE_B>(d, a.high, b.high(), true);
}

template <bool TRANSPOSE_A, bool TRANSPOSE_B>
DEVICE void start_product(Accumulator& d, FloatTile a, FloatTile b, bool add) {
  wgmma_ss<TRANSPOSE_A, TRANSPOSE_B>(d, a.low(), b.high(), add);
  wgmma_ss<TRANSPOSE_A, TRANSPOSE_B>(d, a.high(), b.low(), true);
  wgmma_ss<TRANSPOSE_A, TRANSPOSE_B>(d, a.high(), b.high(), true);
}
