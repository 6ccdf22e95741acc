// The float32 gradients of B and C, on Hopper. The equations, buffers and grid are those of scan/projections_kernel.py:
// a thread block owns one tile of dB or dC, and adds up a group's heads in order.
#include "scan/sm90/fp32/chunks.cuh"
#include "scan/sm90/tile_sums.cuh"

// Adds one P block's term to `total`, and gives its rows' crossings. `planes` has the tile's tokens, then the chunk's
// last.
DEVICE void add_p_block(Accumulator& total, float (&crossings)[2], const Accumulator& term, const Accumulator& own,
                        const Planes& planes, bool of_B) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const float coarse = planes.coarse[row_of_pair(half)], fine = planes.fine[row_of_pair(half)];
    const float decay = exp2_fast(of_B ? (planes.coarse[BLOCK] - coarse) + (planes.fine[BLOCK] - fine) : coarse + fine);
    const float weight = of_B ? decay * planes.step[row_of_pair(half)] : decay;
    float dots[2] = {};
    UNROLL for (int j = 0; j < 16; ++j) {
      const int i = j / 2 * 4 + 2 * half + j % 2;
      dots[j % 2] = fmaf(term[i], own[i], dots[j % 2]);
      total[i] = fmaf(term[i], weight, total[i]);
    }
    crossings[half] = decay * sum_of_row(dots[0] + dots[1]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) ssd_projections_fp32_hopper(
    OPERAND(x), OPERAND(dy), OPERAND(B), OPERAND(C),
    const float* states, const float* initial, const float* d_states, const float* d_final,
    const float* d_scores, const float* decays, float* crossings, float* dB, float* dC,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate, int first_program) {
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  const u32 program = first_program + blockIdx.x, slices = (dstate + 63) / 64, rest = program / TILES / slices;
  const int tile = program % TILES, slice = program / TILES % slices, group = rest / 2 % groups;
  const int column = 64 * slice, depth = padded(dstate), sharers = heads / groups;
  const bool of_B = rest % 2;
  const i64 tokens = shape.tokens();
  Products products{heads * tokens};

  for_each_chunk(shape, rest / 2 / groups, [&](const Chunk& chunk) {
    if (tile >= chunk.tiles()) return;
    const float* const steps = decays + chunk.clamped(threadIdx.x < BLOCK ? BLOCK * tile + threadIdx.x : CHUNK);
    const int first = chunk.first + BLOCK * tile, live = chunk.live_in(tile);
    Accumulator total = {};

    if (const float* const state = of_B ? chunk.after(shape, d_states, d_final)
        : chunk.before(shape, states, initial)) {
      Accumulator own;
      load_tile(own, chunk.tile(of_B ? OF(B) : OF(C), tile, group, column, dstate));
      const int count = sharers * shape.p_blocks();
      float* to = crossings + ((i64(of_B) * groups + group) * count * slices + slice) * tokens + first;
      const auto next = [&, at = PBlock{group * sharers}]() mutable {
        const float* const corner = state + at.head * shape.state_size() + at.channel * depth + column;
        const Sources sources{chunk.tile(of_B ? OF(x) : OF(dy), tile, at.head, at.channel, headdim),
                              {corner, depth, padded(headdim) - at.channel, depth - column}, steps + at.head * tokens};
        at.advance(shape);
        return sources;
      };
      products.run<AS_IS, AS_IS>(count, next, [&](const Accumulator& term, const Planes& planes) {
        float rows[2];
        add_p_block(total, rows, term, own, planes, of_B);
        store_by_row(to, rows, live);
        to += slices * tokens;
      });
    }

    // Within the chunk, a token's dB takes terms from later tiles, and its dC from earlier ones.
    const auto next = [&, other = of_B ? tile - 1 : -1]() mutable {
      ++other;
      const int r = of_B ? other : tile, c = of_B ? tile : other;
      const float* const square = d_scores + (group * tokens + chunk.first + BLOCK * r) * CHUNK + BLOCK * c;
      return Sources{{square, CHUNK, chunk.live_in(r), BLOCK},
          chunk.tile(of_B ? OF(C) : OF(B), other, group, column, dstate), steps};
    };
    if (of_B) products.add_to<TRANSPOSED, AS_IS>(total, chunk.tiles() - tile, next);
    else products.add_to<AS_IS, AS_IS>(total, tile + 1, next);
    store_tile(total, (of_B ? dB : dC) + (i64(first) * groups + group) * depth + column, i64(groups) * depth, live,
        depth - column);
  });
}
