// The backward pass's pairs of tokens, with mma.sync. The equations, buffers and grid are scan/pairs_kernel.py's.
// A thread block takes 64 later and 64 earlier tokens of a chunk, and each of its warps 32 of both.
#include "scan/sm80/chunks.cuh"

constexpr int SQUARES = TILES * (TILES + 1) / 2;

struct Memory {
  u8 tiles[STAGES][2][SMEM_TILE_BYTES];                         // of the later tokens, and of the earlier ones
  struct { float sums[2][BLOCK], steps[BLOCK]; } decays[STAGES];  // the running sums of both, and the latter's steps
  float shares[2][2][2][BLOCK];  // for two head parts in turn: the row sums and the column sums, from two warps each
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "the route declares too little shared memory");

DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared); }

// A warp's quarter is four squares. A thread has 4 of its rows and 8 of its columns.
DEVICE constexpr int element(int row, int column) {
  return row / 2 * 16 + column / 2 * 4 + row % 2 * 2 + column % 2;
}
DEVICE int own_row(int i) { return threadIdx.x / 64 * 32 + 8 * i + lane_index() / 4; }
DEVICE int own_column(int j) { return threadIdx.x / 32 % 2 * 32 + column_of_pair(j & ~1) + j % 2; }

// product += later · earlierᵀ
DEVICE void multiply(Accumulator& product, int stage) {
  const u32 later = shared_address(memory().tiles[stage]), warp = threadIdx.x / 32;
  UNROLL for (int k = 0; k < 4; ++k) {
    u32 left[2][4], right[2][4];
    UNROLL for (int i = 0; i < 2; ++i) {
      load_left(left[i], later, warp / 2 * 2 + i, k);
      load_right_transposed(right[i], later + SMEM_TILE_BYTES, warp % 2 * 2 + i, k);
    }
    UNROLL for (int i = 0; i < 4; ++i) multiply_square(product + 8 * i, left[i / 2], right[i % 2]);
  }
}

// These two take how far this thread's first row is ahead of its first column, in tokens. They have no branch, which
// would keep the products from overlapping with the exponentials.
DEVICE void store_diagonal(float* to, const Accumulator& product, int ahead, int live) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float entry = ahead ? product[element(i, 2 * i + 1)] : product[element(i, 2 * i)];
    st_global_if(to + own_row(0) + 8 * i, entry, u32(ahead) < 2 && own_row(i) < live);
  }
}

// Clears the entries whose later token comes before the earlier one.
DEVICE void mask(Accumulator& product, int ahead) {
  UNROLL for (int i = 0; i < 4; ++i)
    UNROLL for (int j = 0; j < 8; ++j)
      if (ahead < 8 * (j / 2 - i) + j % 2) product[element(i, j)] = 0.f;
}

// Adds one head part's P ∘ Δ to `total`, and leaves the warp's shares of its sums in shared memory.
DEVICE void add_pairs(Accumulator& total, Accumulator& pairs, const Accumulator& scores, int stage, int turn,
                      int ahead) {
  const auto& decays = memory().decays[stage];
  UNROLL for (int i = 0; i < 4; ++i)
    UNROLL for (int j = 0; j < 8; ++j)
      pairs[element(i, j)] *= exp2_fast(decays.sums[0][own_row(i)] - decays.sums[1][own_column(j)]);
  mask(pairs, ahead);
  float rows[4] = {}, columns[8] = {};
  UNROLL for (int i = 0; i < 4; ++i)
    UNROLL for (int j = 0; j < 8; ++j) {
      const int e = element(i, j);
      const float step = decays.steps[own_column(j)], weight = pairs[e] * scores[e];
      total[e] = fmaf(pairs[e], step, total[e]);
      rows[i] = fmaf(weight, step, rows[i]), columns[j] = i ? columns[j] + weight : weight;
    }
  const float row = sum_and_deal<1>(rows), column = sum_and_deal<4>(columns);
  memory().shares[turn][0][threadIdx.x / 32 % 2][own_row(lane_index() % 4)] = row;
  memory().shares[turn][1][threadIdx.x / 64][own_column(lane_index() / 4)] = column;
}

// A warp's ⟨h, dh⟩ of one head.
DEVICE float overlap(const u16* h, const u16* dh, i64 size) {
  float sums[2] = {};
  _Pragma("unroll 8") for (i64 at = 8 * lane_index(); at < size; at += 8 * 32) {
    const uint4 a = __ldg(reinterpret_cast<const uint4*>(h + at)), b = __ldg(reinterpret_cast<const uint4*>(dh + at));
    const u32 words[2][4] = {{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}};
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 left = unpack(words[0][i]), right = unpack(words[1][i]);
      sums[0] = fmaf(left.x, right.x, sums[0]), sums[1] = fmaf(left.y, right.y, sums[1]);
    }
  }
  float sum = sums[0] + sums[1];
  UNROLL for (int apart = 1; apart < 32; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) ssd_pairs_mma(
    OPERAND(x), OPERAND(dy), OPERAND(B), OPERAND(C),
    const u16* states, const u16* initial, const u16* d_states, const u16* d_final,
    const float* decays, u16* d_scores, float* self_scores, float* sums, float* overlaps,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate) {
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  const int square = blockIdx.x % SQUARES, group = blockIdx.x / SQUARES % groups, first_head = group * shape.sharers();
  const int r = (square >= 1) + (square >= 3) + (square >= 6), c = square - r * (r + 1) / 2;
  static_assert(TILES == 4, "r has a term for each row of squares");
  const int slices = (dstate + 63) / 64, parts = shape.sharers() * shape.p_blocks();
  const i64 tokens = shape.tokens(), size = i64(shape.width()) * shape.depth();
  const int ahead = BLOCK * (r - c) + own_row(0) - own_column(0);
  // Half of the threads look after the later tokens, and half after the earlier ones.
  const int side = threadIdx.x / BLOCK, own = BLOCK * (side ? c : r) + threadIdx.x % BLOCK;

  for_each_chunk(shape, blockIdx.x / SQUARES / groups, [&](const Chunk& chunk) {
    const u16 *const h = chunk.before.in(states, initial, heads * size);
    const u16 *const dh = chunk.after.in(d_states, d_final, heads * size);
    const i64 row = chunk.before.slot + (chunk.before.is_edge ? (tokens + CHUNK - 1) / CHUNK : 0);
    _Pragma("unroll 1") for (int i = square + SQUARES * (threadIdx.x / 32); h && dh && i < shape.sharers();
                             i += SQUARES * (THREADS / 32)) {
      const float sum = overlap(h + (first_head + i) * size, dh + (first_head + i) * size, size);
      if (lane_index() == 0) overlaps[row * heads + first_head + i] = sum;
    }
    const int live = chunk.count - BLOCK * r, first_later = chunk.first + BLOCK * r;
    if (live <= 0) return;

    HeadPart part{first_head};
    TileCopier of_dy(chunk.tile(OF(dy), r, 0, 0, shape.width())), of_x(chunk.tile(OF(x), c, 0, 0, shape.width()));
    of_dy.hold(), of_x.hold();
    Pipeline pipeline([&](int step, int stage) {
      const u32 later = shared_address(memory().tiles[stage]), earlier = later + SMEM_TILE_BYTES;
      if (step < slices) {
        request_tile(later, chunk.tile(OF(C), r, group, 64 * step, shape.depth()));
        request_tile(earlier, chunk.tile(OF(B), c, group, 64 * step, shape.depth()));
      } else if (step < slices + parts) {
        of_dy.request(later, u32(part.head) * dy_head, part.channel);
        of_x.request(earlier, u32(part.head) * x_head, part.channel);
        const float* const steps = decays + part.head * tokens + chunk.clamped(own);
        cp_async_4(&memory().decays[stage].sums[side][own % BLOCK], steps + heads * tokens);
        if (side) cp_async_4(&memory().decays[stage].steps[own % BLOCK], steps);
        part.advance(headdim);
      }
    });

    Accumulator scores = {}, total = {};
    _Pragma("unroll 1") for (int n = 0; n < slices; ++n) multiply(scores, pipeline.next());
    // Left in, a token's pair with itself would cancel between the two sums and leave its rounding.
    store_diagonal(self_scores + group * tokens + first_later, scores, ahead, live);
    mask(scores, ahead - 1);

    const auto sums_of = [&](int i, int plane) {
      return sums + ((i64(group) * parts + i) * (TILES + 2) + plane) * tokens;
    };
    _Pragma("unroll 1") for (int i = 0;; ++i) {
      const int stage = pipeline.next();
      if (i > 0 && own < chunk.count) {
        const auto& shares = memory().shares[(i - 1) & 1][side];
        sums_of(i - 1, side ? r + 1 : c)[chunk.first + own] = shares[0][own % BLOCK] + shares[1][own % BLOCK];
      }
      if (i == parts) break;
      Accumulator pairs = {};
      multiply(pairs, stage);
      store_diagonal(sums_of(i, TILES + 1) + first_later, pairs, ahead, live);
      add_pairs(total, pairs, scores, stage, i & 1, ahead);
    }

    UNROLL for (int i = 0; i < 4; ++i) {
      u32 words[4];
      UNROLL for (int j = 0; j < 4; ++j) words[j] = pack(total[element(i, 2 * j)], total[element(i, 2 * j + 1)]);
      const uint4 vector = transpose_quad(words);
      u16* const to = d_scores + (group * tokens + first_later + own_row(i)) * CHUNK + BLOCK * c;
      if (own_row(i) < live) reinterpret_cast<uint4*>(to)[threadIdx.x / 32 % 2 * 4 + lane_index() % 4] = vector;
    }
  });
}
