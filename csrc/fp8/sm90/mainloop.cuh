// The steps of product.cu's mainloop. Each warpgroup owns 64 rows of the tile, in parts of PART_N columns.
//
// For each block, wgmmas add its TERMS terms from zero, and one FMA scales that sum and adds it to the total:
//     total = fma(sum, a_scale·b_scale, total)
// The tensor cores keep only 14 bits of a sum of FP8 products, so it must not grow any longer there. Neither the
// instruction's width nor the tile has a say in the bits.
#pragma once
#include "fp8/sm90/ring.cuh"
#include "gemm/sm90/mainloop_wgmma.cuh"

#define NEW_SUM_OPERAND(i) , "=f"(d[i - 2])
#define WGMMA_FP8(formats, add, first, others)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" TEXT_OF(PART_N) "k32.f32." formats " {%2"   \
               SUMS_OF(PART_N, SUM_NAME) "}, %0, %1, " add ", 1, 1;"                           \
               : "+l"(a), "+l"(b), first(d[0]) SUMS_OF(PART_N, others))
#define WGMMA_STEP(formats)                                        \
  if (step > 0) WGMMA_FP8(formats, "1", "+f", SUM_OPERAND);        \
  else if (IN_PLACE) WGMMA_FP8(formats, "0", "+f", SUM_OPERAND);   \
  else WGMMA_FP8(formats, "0", "=f", NEW_SUM_OPERAND)

constexpr int PARTS = TILE_N / PART_N, ROUNDS = PARTS * PIECES;  // a stage's rounds, each of wgmmas and then FMAs

// The totals, and their way out, are those of the half-precision GEMM.
struct ScaledMainloop : Mainloop {
  static constexpr int SUMS = PART_N / 2, FACTORS = SEGMENT == 1 ? SUMS : 2 * PART_N / SEGMENT;
  using Sums = float[K_BLOCKS][SUMS];
  using Factors = float[K_BLOCKS][FACTORS];

  Ring& ring;
  int group, row;  // the thread's warpgroup, and its first row

  DEVICE ScaledMainloop(Ring& ring, int group, int row) : ring(ring), group(group), row(row) {}

  // Sum i lies in the thread's row i / 2 % 2, and in column 8·(i / 4) + 2·(lane % 4) + i % 2.
  DEVICE static constexpr int factor_of(int i) { return SEGMENT == 1 ? i : 8 * (i / 4) / SEGMENT * 2 + i / 2 % 2; }

  // Starts the wgmmas of a round of the ring's stage. They overwrite the sums. IN_PLACE names those as inputs too, so
  // that ptxas keeps them in the last round's registers, and does not spill to start this one before that one's FMAs.
  template <int FORMATS, bool IN_PLACE>
  DEVICE void start(Sums& sums, int round) const {
    // In a cluster, the upper bits of a shared-memory address identify the thread block, so they are masked off.
    const u32 terms = (ring.stage() & 0x3ffff) / 16 + round % PIECES * TERMS / 16;
    const u32 a_start = terms + group * (SMEM_TILE_BYTES / 16);
    const u32 b_start = terms + (A_BYTES + round / PIECES * PART_N * 128) / 16;
    wgmma_fence();
    UNROLL for (int block = 0; block < K_BLOCKS; ++block)
      UNROLL for (int step = 0; step < TERMS / 32; ++step) {
        float(&d)[SUMS] = sums[block];
        u64 a = operand_descriptor<false>(a_start, block * K_BLOCK_BYTES, step);
        u64 b = operand_descriptor<false>(b_start, block * K_BLOCK_BYTES, step);
        if constexpr (FORMATS == 0) { WGMMA_STEP("e4m3.e4m3"); }
        else if constexpr (FORMATS == A_E5M2) { WGMMA_STEP("e5m2.e4m3"); }
        else if constexpr (FORMATS == B_E5M2) { WGMMA_STEP("e4m3.e5m2"); }
        else { WGMMA_STEP("e5m2.e5m2"); }
      }
    wgmma_commit();
  }

  DEVICE void read_factors(Factors& factors, int round) const {
    UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
      const float* const a = ring.scales().a[round % PIECES + block] + row;
      const float* const b = ring.scales().b[round % PIECES + block] + round / PIECES * PART_N / SEGMENT;
      const float of_row[2] = {a[0], a[8]};
      UNROLL for (int i = 0; i < FACTORS; ++i) {
        if constexpr (SEGMENT == 1) factors[block][i] = of_row[i / 2 % 2] * b[column_of_pair(i / 2) + i % 2];
        else factors[block][i] = of_row[i % 2] * b[i / 2];
        asm volatile("" : "+f"(factors[block][i])::"memory");
      }
    }
  }

  // Ends a round, while PENDING later ones run. A stage's last round frees it, by its barrier `empty`. Blocks of the
  // stage past the first `blocks` were not loaded, and their sums are dropped.
  template <int PENDING = 0>
  DEVICE void promote(Sums& sums, const Factors& factors, int round, u32 empty, int blocks = 1) {
    wgmma_wait<PENDING>();
    UNROLL for (auto& of_block : sums)
      UNROLL for (float& sum : of_block) asm volatile("" : "+f"(sum)::"memory");
    if (round == ROUNDS - 1) mbarrier_arrive_warp<CLUSTER, false>(empty);
    UNROLL for (int block = 0; block < K_BLOCKS; ++block)
      if (round % PIECES + block == 0 || round % PIECES + block < blocks) {
        UNROLL for (int i = 0; i < SUMS; ++i) {
          float& total = d[round / PIECES * SUMS + i];
          total = __fmaf_rn(sums[block][i], factors[block][factor_of(i)], total);
        }
      }
    fence_operand();
  }

  // Replaces each total by `change(total, x)`, where x is its column's element of a float32 vector.
  template <typename Change>
  DEVICE void by_column(const float* vector, int columns, Change change) {
    int first = column_of_pair(0);
    asm volatile("" : "+r"(first));  // or the compiler would hoist every address out of the loop over tiles
    UNROLL for (int i = 0; i < COUNT / 2; ++i) {
      const int column = first + 8 * (i / 2) + i % 2, at = i / 2 * 4 + i % 2;
      const float x = column < columns ? vector[column] : 0.0f;
      d[at] = change(d[at], x), d[at + 2] = change(d[at + 2], x);
    }
  }

  // `finish` for a call with no epilogue and no groups. The tensor cores idle meanwhile, so it has no step to skip.
  DEVICE void store_plainly(const Problem& p, const Tile& tile, const TensorMap& map, u32 buffers, int warp) {
    if (16 * warp >= tile.rows) return;
    UNROLL for (int piece = 0; piece * PIECE < COUNT; ++piece) {
      float v[PIECE] = {};
      UNROLL for (int i = 0; i < PIECE; ++i)
        if (piece * PIECE + i < COUNT) v[i] = d[piece * PIECE + i];
      int first = column_of_pair(0);
      asm volatile("" : "+r"(first));
      const auto place = [&](int r) { return Place{row + r % 2 * 8, first + WIDTH * piece + r / 2 * 8}; };
      if (OUT_BUFFERS && piece < TILE_N / WIDTH) store_by_tma(v, map, buffers, tile, piece, warp);
      else store_as<Input, 2>(v, p, tile, place);
    }
  }
};
