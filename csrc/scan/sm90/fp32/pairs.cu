// The float32 gradient of C·Bᵀ for each pair of tokens within a chunk, on Hopper. The equations, buffers and grid are
// those of scan/pairs_kernel.py: a thread block owns one square of a chunk, and adds up a group's heads in order.
#include "scan/sm90/fp32/chunks.cuh"
#include "scan/sm90/tile_sums.cuh"

constexpr int SQUARES = TILES * (TILES + 1) / 2;

// Returns the dot product of `count` vectors to the whole warp.
DEVICE float dot_of_warp(const float* left, const float* right, int count) {
  constexpr int IN_FLIGHT = 16;
  float4 sums = {};
  _Pragma("unroll 1") for (int first = lane_index(); first < count; first += 32 * IN_FLIGHT) {
    float4 a[IN_FLIGHT] = {}, b[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int at = first + 32 * i; at < count)
        a[i] = __ldcs(reinterpret_cast<const float4*>(left) + at),
            b[i] = __ldcs(reinterpret_cast<const float4*>(right) + at);
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      sums = {fmaf(a[i].x, b[i].x, sums.x), fmaf(a[i].y, b[i].y, sums.y), fmaf(a[i].z, b[i].z, sums.z),
          fmaf(a[i].w, b[i].w, sums.w)};
  }
  float sum = (sums.x + sums.y) + (sums.z + sums.w);
  UNROLL for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// Adds one P block to `total`, and gives this thread's parts of its sums. `planes` has the columns' tokens, then the
// rows'. An element is kept if its row is at least `least_lag` beyond its column. What is dropped may be Inf.
DEVICE void add_p_block(Accumulator& total, float (&rows)[2], float (&columns)[16], const Accumulator& pair,
                        const Accumulator& scores, const Planes& planes, int least_lag) {
  const int reach = opaque(lag(0, 0) - least_lag);
  UNROLL for (int half = 0; half < 2; ++half) rows[half] = 0.f;
  UNROLL for (int i = 0; i < 32; ++i) {
    const auto at_column = [&](const float* vector) {
      return i % 2 ? pair_at(vector, i / 2).y : pair_at(vector, i / 2).x;
    };
    const int half = i / 2 % 2, row = BLOCK + row_of_pair(half);
    const float gap = (planes.coarse[row] - at_column(planes.coarse)) + (planes.fine[row] - at_column(planes.fine));
    const float decayed = 8 * (i / 4) + i % 2 - 8 * half <= reach ? pair[i] * exp2_fast(gap) : 0.f;
    const float weighted = decayed * scores[i], step = at_column(planes.step);
    total[i] = fmaf(decayed, step, total[i]);
    rows[half] = fmaf(weighted, step, rows[half]);
    float& column = columns[i / 4 * 2 + i % 2];
    column = half ? column + weighted : weighted;
  }
}

// The next product's barrier comes between these reads of `column_sums` and the next writes.
DEVICE void store_column_sums(float* to, float (&columns)[16], int live) {
  float (&parts)[4][BLOCK] = smem().column_sums;
  reinterpret_cast<float2*>(parts[warp_in_warpgroup()])[lane_index()] = sum_of_columns(columns);
  sync_warpgroup_unfenced(1);  // wgmma does not touch the sums
  if (const int token = threadIdx.x; token < live)
    to[token] = (parts[0][token] + parts[1][token]) + (parts[2][token] + parts[3][token]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) ssd_pairs_fp32_hopper(
    OPERAND(x), OPERAND(dy), OPERAND(B), OPERAND(C),
    const float* states, const float* initial, const float* d_states, const float* d_final,
    const float* decays, float* d_scores, float* self_scores, float* sums, float* overlaps,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate, int first_program) {
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  const u32 program = first_program + blockIdx.x;
  const int square = program % SQUARES, group = program / SQUARES % groups, sharers = heads / groups;
  const i64 tokens = shape.tokens();
  int r = 0, c = square;
  while (c > r) c -= ++r;
  Products products{heads * tokens};

  for_each_chunk(shape, program / SQUARES / groups, [&](const Chunk& chunk) {
    const float *const h = chunk.before(shape, states, initial), *const dh = chunk.after(shape, d_states, d_final);
    if (h && dh) {
      const i64 size = shape.state_size(), row = chunk.first == chunk.span.start
          ? (tokens + CHUNK - 1) / CHUNK + chunk.span.initial_slot : checkpoint_slot(chunk.first);
      for (int own = square + SQUARES * warp_in_warpgroup(); own < sharers; own += 4 * SQUARES) {
        const int head = group * sharers + own;
        const float overlap = dot_of_warp(h + head * size, dh + head * size, size / 4);
        if (lane_index() == 0) overlaps[row * heads + head] = overlap;
      }
    }
    if (r >= chunk.tiles()) return;

    const float* const steps = decays + chunk.clamped(BLOCK * (threadIdx.x < BLOCK ? c : r - 1) + threadIdx.x);
    const int first_row = chunk.first + BLOCK * r, rows_live = chunk.live_in(r), least_lag = BLOCK * (c - r);
    Accumulator scores = {}, total = {};
    products.add_to<AS_IS, TRANSPOSED>(scores, (dstate + 63) / 64, [&, n = -64]() mutable {
      n += 64;
      return Sources{chunk.tile(OF(C), r, group, n, dstate), chunk.tile(OF(B), c, group, n, dstate), steps};
    });
    if (r == c) {
      store_diagonal(self_scores + group * tokens + first_row, scores, rows_live);
      UNROLL for (int i = 0; i < 32; ++i) scores[i] = lag(i / 2, i % 2) > 0 ? scores[i] : 0.f;
    }

    const int count = sharers * shape.p_blocks();
    float* to = sums + i64(group) * count * (TILES + 2) * tokens + first_row;
    const auto next = [&, at = PBlock{group * sharers}]() mutable {
      const Sources sources{chunk.tile(OF(dy), r, at.head, at.channel, headdim),
                            chunk.tile(OF(x), c, at.head, at.channel, headdim), steps + at.head * tokens};
      at.advance(shape);
      return sources;
    };
    products.run<AS_IS, TRANSPOSED>(count, next, [&](const Accumulator& pair, const Planes& planes) {
      float rows[2], columns[16];
      if (r == c) store_diagonal(to + (TILES + 1) * tokens, pair, rows_live);
      add_p_block(total, rows, columns, pair, scores, planes, least_lag);
      store_by_row(to + c * tokens, {sum_of_row(rows[0]), sum_of_row(rows[1])}, rows_live);
      store_column_sums(to + (r + 1) * tokens + least_lag, columns, chunk.live_in(c));
      to += (TILES + 2) * tokens;
    });
    store_tile(total, d_scores + (group * tokens + first_row) * CHUNK + BLOCK * c, CHUNK, rows_live, BLOCK);
  });
}
