// The mainloop of product.cu. Each warpgroup owns 64 rows of the tile, which it takes in parts of PART_N columns.
//
// For each block, wgmmas add its TERMS terms from zero, and one FMA scales that sum and adds it to the total:
//     total = fma(sum, a_scale·b_scale, total)
// The tensor cores keep only 14 bits of a sum of FP8 products, so it must not grow any longer there. Neither the
// instruction's width nor the tile has a say in the bits.
#pragma once
#include "fp8/sm90/scales.cuh"
#include "gemm/sm90/mainloop_wgmma.cuh"

#define NEW_SUM_OPERAND(i) , "=f"(d[i - 2])
#define WGMMA_FP8(formats, add, first, others)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" TEXT_OF(PART_N) "k32.f32." formats " {%2"   \
               SUMS_OF(PART_N, SUM_NAME) "}, %0, %1, " add ", 1, 1;"                           \
               : "+l"(a), "+l"(b), first(d[0]) SUMS_OF(PART_N, others))
#define WGMMA_STEP(formats) \
  if (step == 0) WGMMA_FP8(formats, "0", "=f", NEW_SUM_OPERAND); else WGMMA_FP8(formats, "1", "+f", SUM_OPERAND)

// Two warpgroups that start their wgmmas together also end together, and the tensor cores idle while both scale their
// sums. So they take turns, which gains nothing if a tile has two parts. Named barrier 1 + g lets warpgroup g start.
struct Turns {
  static constexpr bool ARE_TAKEN = CONSUMERS == 256 && PART_N == TILE_N && PIECES == 1;
  int group;

  DEVICE void wait() const { if (ARE_TAKEN) wait_for_turn(1 + group); }
  DEVICE void pass() const { if (ARE_TAKEN) pass_turn(2 - group); }
  DEVICE void open() const { if (group == 1) pass(); }
  DEVICE void close() const { if (group == 0) wait(); }
};

// The totals, and their way out, are those of the half-precision GEMM.
struct ScaledMainloop : Mainloop {
  static constexpr int SUMS = PART_N / 2, FACTORS = SEGMENT == 1 ? SUMS : 2 * PART_N / SEGMENT;
  static constexpr int ROUNDS = TILE_N / PART_N * PIECES;  // of wgmmas and then FMAs, in a stage
  using Sums = float[K_BLOCKS][SUMS];

  // Sum i lies in the thread's row i / 2 % 2, and in column 8·(i / 4) + 2·(lane % 4) + i % 2.
  DEVICE static constexpr int factor_of(int i) { return SEGMENT == 1 ? i : 8 * (i / 4) / SEGMENT * 2 + i / 2 % 2; }

  template <int FORMATS>
  DEVICE static void start(Sums& sums, u32 a_start, u32 b_start) {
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

  DEVICE static void read_factors(float (&factors)[FACTORS], const float* a, const float* b, int part) {
    const float of_row[2] = {a[0], a[8]};
    UNROLL for (int i = 0; i < FACTORS; ++i) {
      if constexpr (SEGMENT == 1) factors[i] = of_row[i / 2 % 2] * b[part * PART_N + column_of_pair(i / 2) + i % 2];
      else factors[i] = of_row[i % 2] * b[part * PART_N / SEGMENT + i / 2];
      asm volatile("" : "+f"(factors[i])::"memory");
    }
  }

  // Adds the first `blocks` blocks of a stage. Any others were not loaded, and their sums are dropped. `row` is the
  // thread's first. `acquire` waits for the stage, and `release` is called as soon as that has been read.
  template <int FORMATS, typename Acquire, typename Release>
  DEVICE void add(
      u32 stage, const StageScales& scales, int blocks, int row, const Turns& turns, Acquire acquire, Release release) {
    // In a cluster, the upper bits of a shared-memory address identify the thread block, so they are masked off.
    const u32 first = (stage & 0x3ffff) / 16;
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const int part = round / PIECES, piece = round % PIECES;
      const u32 terms = first + piece * TERMS / 16;
      Sums sums;
      float factors[K_BLOCKS][FACTORS];
      // A later round has nothing to wait for. But ptxas moves nothing across this loop, and would otherwise start the
      // round's wgmmas before the last FMAs, in registers that it has to spill for.
      acquire();
      turns.wait();
      start<FORMATS>(sums, terms + turns.group * (SMEM_TILE_BYTES / 16), terms + (A_BYTES + part * PART_N * 128) / 16);
      turns.pass();
      UNROLL for (int block = 0; block < K_BLOCKS; ++block)
        read_factors(factors[block], scales.a[piece + block] + row, scales.b[piece + block], part);
      wgmma_wait<0>();
      UNROLL for (auto& of_block : sums)
        UNROLL for (float& sum : of_block) asm volatile("" : "+f"(sum)::"memory");
      if (round == ROUNDS - 1) release();
      UNROLL for (int block = 0; block < K_BLOCKS; ++block)
        if (piece + block == 0 || piece + block < blocks) {
          UNROLL for (int i = 0; i < SUMS; ++i)
            d[part * SUMS + i] = __fmaf_rn(sums[block][i], factors[block][factor_of(i)], d[part * SUMS + i]);
        }
      fence_operand();
    }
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
};
