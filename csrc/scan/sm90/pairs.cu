// The gradient of C·Bᵀ for each pair of tokens within a chunk, on Hopper. The equations and buffers are those of
// scan/pairs_kernel.py.
//
// A work item is one group and one of the three quadrants of a chunk's pairs that are not above the diagonal. A
// quadrant is 2×2 tiles. Each consumer takes one column of them. Where a group has many P blocks, the sum over them
// has two pieces. That choice follows the model's sizes and never the batch, because it decides the order of a sum.
#include "ptx/griddepcontrol.cuh"
#include "scan/sm90/overlaps.cuh"
#include "scan/sm90/pairs_column.cuh"

template <class Body>
DEVICE void for_each_quadrant(const Shape& shape, const Piece& piece, Body body) {
  piece.for_each_item<QUADRANTS>(shape.groups * shape.chunk_numbers(), [&](int kind, u32 list) {
    const Chunk chunk = shape.chunk(list / shape.groups);
    const Quadrant quadrant{chunk, list, int(list % shape.groups), kind, kind > 0 ? 2 : 0, kind > 1 ? 2 : 0};
    if (quadrant.r < chunk.tiles()) body(quadrant);
  });
}

// The heads whose overlaps this thread block computes. The spare warps take them in turn, each when the producer has
// come to that head, which is about when projections.cu reads the same states.
struct Turns {
  int warp = 0, head, end, stride;

  DEVICE void begin(const Shape& shape, const Piece& piece, const Quadrant& q, bool exists) {
    const int heads = shape.heads / shape.groups;
    head = q.group * heads + (q.kind << piece.split) + piece.first, end = exists ? (q.group + 1) * heads : 0;
    stride = (q.chunk.tiles() > 2 ? QUADRANTS : 1) << piece.split;
  }

  // Calls take(head, warp) for those that are left, up to `last`.
  template <class Take>
  DEVICE void advance(int last, Take take) {
    for (; head < end && head <= last; head += stride, warp = warp + 1 == SPARE_WARPS ? 0 : warp + 1) take(head, warp);
  }
};

DEVICE void load_operands(const Stage& stage, const Quadrant& q, const TensorMap& by_row, const TensorMap& by_column,
                          int head, int column) {
  UNROLL for (int i = 0; i < 2; ++i) {
    if (q.r + i < q.chunk.tiles()) stage.load(ROW_TILES + i, by_row, q.chunk.at(q.r + i, head, column));
    if (q.c + i < q.chunk.tiles()) stage.load(COLUMN_TILES + i, by_column, q.chunk.at(q.c + i, head, column));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(2, 1, 1) ssd_pairs_hopper(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
    const __grid_constant__ TensorMap B, const __grid_constant__ TensorMap C,
    const uint4* states, const uint4* initial, const uint4* d_states, const uint4* d_final,
    const float* decays, u16* d_scores, float* self_scores, float* sums, float* overlaps,
    const int* spans, int batch, int length, int heads, int groups, int headdim, int dstate, u8* ready) {
  const Shape shape{spans, batch, length, heads, groups, headdim, dstate};
  const Piece piece(shape, SPLIT_FROM);
  const Boundaries boundaries{states, initial, d_states, d_final};
  const auto meet = [](int spare) { sync_two_warps(1 + CONSUMERS + spare); };
  const auto producer = [&](Stage& stage) {
    Turns turns;
    for_each_quadrant(shape, piece, [&](const Quadrant& q) {
      _Pragma("unroll 1") for (int n = 0; n < dstate; n += 64)
        stage.produce([&] { load_operands(stage, q, C, B, q.group, n); });
      turns.begin(shape, piece, q, Overlap(boundaries, q.chunk).exists());
      piece.for_each_p_block(shape, q.group, [&](int head, int channel) {
        stage.produce([&] { load_operands(stage, q, dy, x, head, channel); }, [&] {
          const float *steps = decays + head * shape.tokens(), *running = steps + heads * shape.tokens();
          stage.load_floats(SUM_AT_ROW, running, q.chunk.first_of(q.r), q.chunk.end);
          stage.load_floats(SUM_AT_COLUMN, running, q.chunk.first_of(q.c), q.chunk.end);
          stage.load_floats(STEP_AT_COLUMN, steps, q.chunk.first_of(q.c), q.chunk.end);
        });
        turns.advance(head, [&](int, int spare) { meet(spare); });
      });
      turns.advance(heads, [&](int, int spare) { meet(spare); });
    });
  };
  const auto spare = [&](int own) {
    Turns turns;
    for_each_quadrant(shape, piece, [&](const Quadrant& q) {
      const Overlap overlap(boundaries, q.chunk);
      turns.begin(shape, piece, q, overlap.exists());
      turns.advance(heads, [&](int head, int warp) {
        if (warp == own) meet(own), overlap.compute(overlaps, shape, head);
      });
    });
  };
  const auto consumer = [&](Stage& stage, int warp) {
    const Results results{d_scores, self_scores, sums};
    const int own = warp / 4;
    Exchange exchange{warp};
    for_each_quadrant(shape, piece, [&](const Quadrant& q) {
      const bool diagonal = q.r == q.c;
      const int first = diagonal ? own : 0, count = min(q.chunk.tiles() - q.r, 2) - first;
      if (count == 0) stage.skip((dstate + 63) / 64 + piece.count);
      else if (diagonal && count == 1) Column<1, true>{own, first}.run(stage, exchange, shape, piece, q, results);
      else if (diagonal) Column<2, true>{own, 0}.run(stage, exchange, shape, piece, q, results);
      else if (count == 1) Column<1, false>{own, 0}.run(stage, exchange, shape, piece, q, results);
      else Column<2, false>{own, 0}.run(stage, exchange, shape, piece, q, results);
      u8* const flag = flags_of(ready, q.list) + QUADRANT_FLAGS * q.kind + warp;
      raise_flags(flag, lane_index() == 0 && !exchange.sends(piece));
    });
    if (exchange.sends(piece)) exchange.wait_until_empty();  // its barrier must outlive the partner's last arrival
  };

  init_stages();
  if (threadIdx.x < 4 * CONSUMERS) {
    const Exchange exchange{int(threadIdx.x)};
    mbarrier_init(exchange.barrier(), 1);
    if (!exchange.sends(piece)) piece.for_each_item<QUADRANTS>(groups * shape.chunk_numbers(), [&](int kind, u32 list) {
      flags_of(ready, list)[QUADRANT_FLAGS * kind + exchange.warp] = 0;
    });
  }
  fence_mbarrier_init();
  sync_block();
  cluster_sync_relaxed();
  if (threadIdx.x == 32) {  // projections.cu must find the flags cleared
    __threadfence();
    griddepcontrol_launch_dependents();
  }
  run_roles(producer, consumer, spare);
}
