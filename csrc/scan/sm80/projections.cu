// The gradients of C and B, with mma.sync. The equations and buffers are those of scan/projections_kernel.py.
// A thread block takes ROWS tokens and 64 states of one side, and each of its warps 32 of the tokens.
#include "scan/sm80/chunks.cuh"

constexpr int ROWS = 2 * BLOCK;
static_assert(ROWS == THREADS, "a thread copies the decays of one token");

struct Memory {
  u8 tiles[STAGES][3][SMEM_TILE_BYTES];  // two left operands, and the right one
  struct { float sums[ROWS], steps[ROWS], last_sum, scale; } decays[STAGES];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "the route declares too little shared memory");

DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared); }
DEVICE u32 tile_of(int stage, int i) { return shared_address(memory().tiles[stage][i]); }

// A warp has two strips of 16 tokens, each an Accumulator. A thread has two rows of each.
using Strips = Accumulator[2];
DEVICE int own_row(int i) { return threadIdx.x / 32 * 32 + 8 * i + lane_index() / 4; }

DEVICE void multiply(Strips& product, int stage, bool is_left_transposed) {
  const u32 warp = threadIdx.x / 32, tile = tile_of(stage, warp / 2);
  UNROLL for (int k = 0; k < 4; ++k) {
    u32 left[2][4], right[4];
    UNROLL for (int i = 0; i < 2; ++i) {
      if (is_left_transposed) load_left_transposed(left[i], tile, k, warp % 2 * 2 + i);
      else load_left(left[i], tile, warp % 2 * 2 + i, k);
    }
    UNROLL for (int n = 0; n < 4; ++n) {
      load_right(right, tile_of(stage, 2), k, n);
      UNROLL for (int i = 0; i < 2; ++i) multiply_square(product[i] + 8 * n, left[i], right);
    }
  }
}

// Adds one head part's term to `total`. Returns the crossing of the token own_row(lane % 4).
DEVICE float add_term(Strips& total, const Fragment (&own)[2], int stage, bool of_B) {
  const auto& decays = memory().decays[stage];
  Strips term = {};
  multiply(term, stage, false);
  float crossings[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const float sum = decays.sums[own_row(i)];
    const float decay = exp2_fast(of_B ? decays.last_sum - sum : sum) * (BF16 ? 1.f : decays.scale);
    const float weight = of_B ? decay * decays.steps[own_row(i)] : decay;
    float dot = 0.f;
    UNROLL for (int pair = i % 2; pair < 16; pair += 2) {
      const float2 factors = unpack(own[i / 2][pair]);
      const float* const from = term[i / 2] + 2 * pair;
      dot = fmaf(from[1], factors.y, fmaf(from[0], factors.x, dot));
      UNROLL for (int e = 0; e < 2; ++e) total[i / 2][2 * pair + e] = fmaf(from[e], weight, total[i / 2][2 * pair + e]);
    }
    crossings[i] = decay * dot;
  }
  return sum_and_deal<1>(crossings);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) ssd_projections_mma(
    OPERAND(x), OPERAND(dy), OPERAND(B), OPERAND(C),
    const u16* states, const u16* initial, const u16* d_states, const u16* d_final,
    const float* states_scale, const float* initial_scale, const float* d_states_scale, const float* d_final_scale,
    const u16* d_scores, const float* decays, float* crossings, u16* dB, u16* dC,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate) {
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  const u32 slices = (dstate + 63) / 64, slice = blockIdx.x / (CHUNK / ROWS) % slices;
  const u32 list = blockIdx.x / (CHUNK / ROWS) / slices;
  const bool of_B = list % 2;
  const int first_tile = blockIdx.x % (CHUNK / ROWS) * 2, group = list / 2 % groups, column = 64 * slice;
  const int width = shape.width(), depth = shape.depth(), offset = BLOCK * first_tile;
  const i64 tokens = shape.tokens(), size = i64(width) * depth;
  const Operand wide = of_B ? OF(x) : OF(dy), same = of_B ? OF(B) : OF(C), other = of_B ? OF(C) : OF(B);

  for_each_chunk(shape, list / 2 / groups, [&](const Chunk& chunk) {
    const int live = chunk.count - offset, tiles = (chunk.count + BLOCK - 1) / BLOCK;
    if (live <= 0) return;
    const u16* const state =
        of_B ? chunk.after.in(d_states, d_final, heads * size) : chunk.before.in(states, initial, heads * size);
    const float* const scales = of_B ? chunk.after.in(d_states_scale, d_final_scale, heads)
                                     : chunk.before.in(states_scale, initial_scale, heads);
    const int parts = state ? shape.sharers() * shape.p_blocks() : 0;
    // The other side's tiles that pair with these tokens. Only the squares on and below the diagonal hold anything.
    const int low = of_B ? first_tile : 0, high = of_B ? tiles : min(first_tile + 2, tiles);
    const auto meet = [&](int mine, int theirs) { return of_B ? theirs >= mine : theirs <= mine; };

    HeadPart part{group * shape.sharers()};
    Pipeline pipeline([&](int step, int stage) {
      if (step < parts) {
        UNROLL for (int i = 0; i < 2; ++i)
          request_tile(tile_of(stage, i), chunk.tile(wide, first_tile + i, part.head, part.channel, width));
        const u16* const first = state + (part.head * size + part.channel * depth + column);
        request_tile(tile_of(stage, 2), {first, depth, width - part.channel, depth - column});
        auto& to = memory().decays[stage];
        const float *const steps = decays + part.head * tokens, *const sums = steps + heads * tokens;
        cp_async_4(to.sums + threadIdx.x, sums + chunk.clamped(offset + threadIdx.x));
        if (of_B) cp_async_4(to.steps + threadIdx.x, steps + chunk.clamped(offset + threadIdx.x));
        if (threadIdx.x == 0) cp_async_4(&to.last_sum, sums + chunk.clamped(CHUNK));
        if (threadIdx.x == 0 && !BF16) cp_async_4(&to.scale, scales + part.head);
        part.advance(headdim);
      } else if (const int theirs = low + step - parts; theirs < high) {
        _Pragma("unroll 1") for (int i = 0; i < 2; ++i) {
          const int mine = first_tile + i, later = BLOCK * (of_B ? theirs : mine);
          const u16* const first = d_scores + (group * tokens + chunk.first + later) * CHUNK;
          if (meet(mine, theirs))
            request_tile(tile_of(stage, i),
                         {first + BLOCK * (of_B ? mine : theirs), CHUNK, chunk.count - later, BLOCK});
        }
        request_tile(tile_of(stage, 2), chunk.tile(other, theirs, group, column, depth));
      }
    });

    const TileSource source = chunk.tile(same, first_tile, group, column, depth);
    Fragment own[2];
    UNROLL for (int i = 0; i < 32; ++i) {
      const int row = own_row(i / 16 * 2 + i % 2), at = column_of_pair(i % 16);
      const bool exists = row < source.rows && at < source.columns;
      own[i / 16][i % 16] = exists ? __ldg(reinterpret_cast<const u32*>(source.first + row * source.stride + at)) : 0;
    }

    Strips total = {};
    const int dealt = own_row(lane_index() % 4);
    float* to = crossings + ((i64(of_B) * groups + group) * parts * slices + slice) * tokens + (chunk.first + offset);
    _Pragma("unroll 1") for (int i = 0; i < parts; ++i, to += slices * tokens) {
      const float crossing = add_term(total, own, pipeline.next(), of_B);
      if (dealt < live) to[dealt] = crossing;
    }
    _Pragma("unroll 1") for (int theirs = low; theirs < high; ++theirs) {
      const int stage = pipeline.next();
      if (meet(first_tile + threadIdx.x / 64, theirs)) multiply(total, stage, of_B);
    }

    UNROLL for (int i = 0; i < 8; ++i) {
      const int row = i / 2, at = column + 32 * (i % 2) + lane_index() % 4 * 8;
      u32 words[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        const float* const pair = total[row / 2] + 16 * (i % 2) + 4 * j + 2 * (row % 2);
        words[j] = pack(pair[0], pair[1]);
      }
      const uint4 vector = transpose_quad(words);
      u16* const first = (of_B ? dB : dC) + (i64(chunk.first + offset + own_row(row)) * groups + group) * depth;
      if (own_row(row) < live && at < depth) *reinterpret_cast<uint4*>(first + at) = vector;
    }
    sync_block_unfenced();  // the next chunk may now be copied in
  });
}
