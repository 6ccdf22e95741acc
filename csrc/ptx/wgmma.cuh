// wgmma: a warpgroup's matrix products on the tensor cores. They are asynchronous: `wgmma_fence` comes before them,
// `wgmma_commit` closes a group, and the results are ready only after `wgmma_wait`.
#pragma once
#include "ptx/ldmatrix.cuh"
#include "ptx/math.cuh"
#include "ptx/mbarrier.cuh"

// Keeps the compiler from moving reads or writes of these registers across the start or the end of a wgmma.
DEVICE void fence_operand(Accumulator& d) {
  UNROLL for (int i = 0; i < 32; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
DEVICE void fence_operand(Fragment& f) { UNROLL for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(f[i])::"memory"); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Waits for every wgmma in flight, then arrives. The proxy fence comes first so that it overlaps with the wait.
DEVICE void mbarrier_arrive_after_wgmma(u32 barrier) {
  fence_proxy_async();
  wgmma_wait<0>();
  mbarrier_arrive_unfenced(barrier);
}

// The upper word of a matrix descriptor selects the 128-byte swizzle, and 1024 bytes between groups of 8 rows.
constexpr u64 SWIZZLE_128B_DESCRIPTOR = u64(1u << 30 | 1024 / 16) << 32;

// The matrix descriptor of the operand that starts `offset` bytes into a shared-memory tile.
// `leading` is the distance to its next 64 columns, if it has more.
DEVICE u64 smem_descriptor(u32 smem_tile, u32 offset, u32 leading = 1024) {
  return SWIZZLE_128B_DESCRIPTOR | (leading / 16 << 16) + smem_tile / 16 + offset / 16;
}

#define EIGHT(how, d, i) how(d[i]), how(d[i + 1]), how(d[i + 2]), how(d[i + 3]), \
                         how(d[i + 4]), how(d[i + 5]), how(d[i + 6]), how(d[i + 7])
#define WGMMA_AS(how, add, d, operands, ...)                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF                           \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "  \
               "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands    \
               : EIGHT(how, d, 0), EIGHT(how, d, 8), EIGHT(how, d, 16), EIGHT(how, d, 24) : "n"(add), __VA_ARGS__)
// A wgmma that overwrites `d` must not list it as an input, or `d` would occupy registers from the kernel's start.
#define WGMMA(add, ...) if (add) WGMMA_AS("+f", 1, __VA_ARGS__); else WGMMA_AS("=f", 0, __VA_ARGS__)

// The bytes from one k-step of 16 to the next. K runs along the rows of a K-major tile, and down an MN-major one.
DEVICE constexpr u32 k_stride(bool mn_major) { return mn_major ? 16 * 128 : 32; }

constexpr bool AS_IS = false, TRANSPOSED = true;

// Starts the 64×64×64 product d = a·b, or d += a·b, with both operands in shared memory. `add` must be a compile-time
// constant.
template <bool TRANSPOSE_A, bool TRANSPOSE_B>
DEVICE void wgmma_ss(Accumulator& d, u32 a, u32 b, bool add) {
  UNROLL for (int k = 0; k < 4; ++k)
    WGMMA(add || k > 0, d, "%33, %34, %32, 1, 1, %35, %36;", "l"(smem_descriptor(a, k_stride(TRANSPOSE_A) * k)),
          "l"(smem_descriptor(b, k_stride(!TRANSPOSE_B) * k)), "n"(int(TRANSPOSE_A)), "n"(int(!TRANSPOSE_B)));
}

// Starts the same product with `a` in registers.
template <bool TRANSPOSE_B>
DEVICE void wgmma_rs(Accumulator& d, const Fragment& a, u32 b, bool add) {
  UNROLL for (int k = 0; k < 4; ++k)
    WGMMA(add || k > 0, d, "{%33, %34, %35, %36}, %37, %32, 1, 1, %38;",
          "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]),
          "l"(smem_descriptor(b, k_stride(!TRANSPOSE_B) * k)), "n"(int(!TRANSPOSE_B)));
}

// Starts the 64×128×64 product d += a·b, where `b` is two tiles that follow each other. It reads `a` only once.
DEVICE void wgmma_rs_n128(Accumulator& left, Accumulator& right, const Fragment& a, u32 b) {
  UNROLL for (int k = 0; k < 4; ++k)
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." HALF "." HALF
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
                 "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, "
                 "%41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, "
                 "%61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : EIGHT("+f", left, 0), EIGHT("+f", left, 8), EIGHT("+f", left, 16), EIGHT("+f", left, 24),
                   EIGHT("+f", right, 0), EIGHT("+f", right, 8), EIGHT("+f", right, 16), EIGHT("+f", right, 24)
                 : "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]),
                   "l"(smem_descriptor(b, k_stride(true) * k, SMEM_TILE_BYTES)));
}

// The accumulator of an m64n16 wgmma, which is the first four pairs of an Accumulator.
using AccumulatorN16 = float[8];

DEVICE void fence_operand(AccumulatorN16& d) {
  UNROLL for (int i = 0; i < 8; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

#define WGMMA_N16(d, operands, ...)                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32." HALF "." HALF  \
               " {%0, %1, %2, %3, %4, %5, %6, %7}, " operands : EIGHT("+f", d, 0) : __VA_ARGS__)

// Starts the 64×16×64 product d += a·stripᵀ. A strip is the first 16 rows of a shared-memory tile. `a` is a whole tile,
// in shared memory or in registers.
DEVICE void wgmma_n16(AccumulatorN16& d, u32 a, u32 strip) {
  UNROLL for (int k = 0; k < 4; ++k)
    WGMMA_N16(d, "%8, %9, 1, 1, 1, 0, 0;", "l"(smem_descriptor(a, 32 * k)), "l"(smem_descriptor(strip, 32 * k)));
}

DEVICE void wgmma_n16(AccumulatorN16& d, const Fragment& a, u32 strip) {
  UNROLL for (int k = 0; k < 4; ++k)
    WGMMA_N16(d, "{%8, %9, %10, %11}, %12, 1, 1, 1, 0;",
                 "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]),
                 "l"(smem_descriptor(strip, 32 * k)));
}
