// The pipeline of the chunked float32 kernels: a series of 64×64×64 products. A thread block is one warpgroup. It loads
// the next operands into registers while it multiplies, and splits them on their way to shared memory. Two thread
// blocks share an SM, and fill each other's waits.
#pragma once
#include "scan/sm90/fp32/pieces.cuh"

static_assert(THREADS == 2 * BLOCK, "one warpgroup, with a thread for each token of two tiles");

// A tile in global memory. What lies beyond `rows` or `columns`, a multiple of 4, counts as 0.
struct Source { const float* corner; i64 stride; int rows, columns; };

// One product's operands. `step` is the place in the first plane of `decays` from which this thread fetches a token.
struct Sources { Source left, right; const float* step; };

// The planes of decay_kernel.py, at the token that each thread fetched.
struct alignas(16) Planes { float step[THREADS], coarse[THREADS], fine[THREADS]; };

struct Shared {
  unsigned char tiles[2][2][FloatTile::BYTES];
  Planes planes[2];
  float column_sums[4][BLOCK];  // one row for each warp
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "routes.py gives too little shared memory");

DEVICE Shared& smem() { return *reinterpret_cast<Shared*>(shared); }

// A thread's share of a tile in flight.
struct Staged {
  float4 vectors[8];
  DEVICE static int row() { return threadIdx.x / 16; }
  DEVICE static int column() { return threadIdx.x % 16 * 4; }

  DEVICE void load(const Source& source) {
    const int left = column() < source.columns ? source.rows - row() : 0;
    const float* from = source.corner + row() * source.stride + column();
    UNROLL for (int i = 0; i < 8; ++i, from += 8 * source.stride)
      vectors[i] = 8 * i < left ? __ldg(reinterpret_cast<const float4*>(from)) : float4{};
  }

  DEVICE void store(FloatTile to) const {
    UNROLL for (int i = 0; i < 8; ++i) to.store(FloatTile::offset(row(), column()) + 8 * 128 * i, vectors[i]);
  }
};

// Products take two buffers in turn, so the one barrier of each also frees the buffer of the one before.
struct Products {
  i64 plane;  // the stride between the planes of `decays`
  int turn = 0;

  // Calls next() for each product's Sources, in order, and consume(product, planes) with each result.
  template <bool TRANSPOSE_LEFT, bool TRANSPOSE_RIGHT, class Next, class Consume>
  DEVICE void run(int count, Next next, Consume consume) {
    Staged left, right;
    float step, coarse, fine;
    const auto load = [&] {
      const Sources from = next();
      left.load(from.left), right.load(from.right);
      step = __ldg(from.step), coarse = __ldg(from.step + plane), fine = __ldg(from.step + 2 * plane);
    };
    load();
    _Pragma("unroll 1") do {
      const FloatTile a{shared_address(smem().tiles[turn][0])}, b{shared_address(smem().tiles[turn][1])};
      Planes& planes = smem().planes[turn];
      left.store(a), right.store(b);
      planes.step[threadIdx.x] = step, planes.coarse[threadIdx.x] = coarse, planes.fine[threadIdx.x] = fine;
      sync_block();
      Accumulator product;
      wgmma_fence();
      start_product<TRANSPOSE_LEFT, TRANSPOSE_RIGHT>(product, a, b, false);
      wgmma_commit();
      if (--count) load();
      wgmma_wait<0>();
      fence_operand(product);
      consume(product, planes);
      turn ^= 1;
    } while (count);
  }

  template <bool TRANSPOSE_LEFT, bool TRANSPOSE_RIGHT, class Next>
  DEVICE void add_to(Accumulator& total, int count, Next next) {
    run<TRANSPOSE_LEFT, TRANSPOSE_RIGHT>(count, next, [&](const Accumulator& product, const Planes&) {
      UNROLL for (int i = 0; i < 32; ++i) total[i] += product[i];
    });
  }
};

// Calls visit(address, pair) for each of this thread's pairs of a tile that lies within `rows` and `columns`.
template <class Float, class Visit>
DEVICE void visit_pairs(Accumulator& tile, Float* corner, i64 stride, int rows, int columns, Visit visit) {
  UNROLL for (int i = 0; i < 16; ++i)
    if (row_of_pair(i) < rows && column_of_pair(i) < columns)
      visit(corner + row_of_pair(i) * stride + column_of_pair(i), tile + 2 * i);
}

DEVICE void load_tile(Accumulator& tile, const Source& from) {
  UNROLL for (int i = 0; i < 32; ++i) tile[i] = 0.f;
  visit_pairs(tile, from.corner, from.stride, from.rows, from.columns, [](const float* at, float* pair) {
    const float2 loaded = __ldg(reinterpret_cast<const float2*>(at));
    pair[0] = loaded.x, pair[1] = loaded.y;
  });
}

DEVICE void store_tile(Accumulator& tile, float* corner, i64 stride, int rows, int columns) {
  visit_pairs(tile, corner, stride, rows, columns,
      [](float* at, const float* pair) { *reinterpret_cast<float2*>(at) = {pair[0], pair[1]}; });
}
