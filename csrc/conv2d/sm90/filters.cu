// The sums of conv2d/filters_kernel.py on Hopper, for half precision. It adds in the same order.
//
// A tile is TILE_M terms of the filters by TILE_N outputs, over one piece of the pixels. A stage holds 64 pixels, as a
// shared-memory tile for each 64 terms or outputs. One that lies beyond the last of those is not loaded, since it
// reaches only sums that are not stored.
#define MN_MAJOR 1
#include "conv2d/sm90/pipeline.cuh"

struct Filters {
  struct Tile { int matrix, group, pixel, term, output, blocks; };

  const TensorMap &source_map, &dy_map;
  Images images;
  float* out;
  int length, outputs;
  Divisor groups, tiles, strips;
  bool is_pointwise;
  Tap taps[TILE_M / 64];

  DEVICE Tile tile_at(u32 index) const {
    const Indices at = split(index, tiles, strips);
    const int piece = groups.quotient(at.first), pixel = piece * length;
    const int blocks = (min(length, images.pixels - pixel) + 63) / 64;
    return {at.first, at.first - piece * groups.value(), pixel, at.last * TILE_M, at.middle * TILE_N, blocks};
  }

  DEVICE void aim(const Tile& tile) {
    UNROLL for (int i = 0; i < TILE_M / 64; ++i) taps[i] = images.tap_at(tile.group, tile.term + 64 * i);
  }

  DEVICE void gather(const Tile& tile, int block, u32 stage) const {
    Gather<64> pixels;
    pixels.locate(images, tile.pixel + 64 * block);
    UNROLL for (int i = 0; i < TILE_M / 64; ++i)
      if (tile.term + 64 * i < images.terms()) pixels.load(images, taps[i], stage + i * SMEM_TILE_BYTES);
  }

  DEVICE void fetch(const Tile& tile, int block, u32 stage, u32 barrier) const {
    const int of_source = is_pointwise ? (min(images.terms() - tile.term, TILE_M) + 63) / 64 : 0;
    const int of_dy = (min(outputs - tile.output, TILE_N) + 63) / 64, pixel = tile.pixel + 64 * block;
    mbarrier_arrive_expect_tx(barrier, (of_source + of_dy) * SMEM_TILE_BYTES);
    const auto load = [&](u32 to, const TensorMap& map, int first, int i) {
      tma_load_3d<1>(to + i * SMEM_TILE_BYTES, map, first + 64 * i, pixel, tile.group, barrier, false);
    };
    UNROLL for (int i = 0; i < TILE_M / 64; ++i) if (i < of_source) load(stage, source_map, tile.term, i);
    UNROLL for (int i = 0; i < TILE_N / 64; ++i) if (i < of_dy) load(stage + IMAGES_BYTES, dy_map, tile.output, i);
  }

  // Eight lanes hold neighbouring terms of one output, and so fill a sector together.
  DEVICE void finish(const Tile& tile, const Sums& sums, int row) const {
    const int terms = images.terms(), term = tile.term + row + lane_index() / 4;
    const int first = tile.output + column_of_pair(0);
    float* own = out + (i64(tile.matrix) * outputs + first) * terms + term;
    UNROLL for (int i = 0; i < TILE_N / 2; ++i)
      UNROLL for (int block = 0; block < ROW_BLOCKS; ++block) {
        const int down = 64 * block + i / 2 % 2 * 8, across = i / 4 * 8 + i % 2;
        if (term + down < terms && first + across < outputs) own[i64(across) * terms + down] = sums.d[block][i];
      }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    conv2d_filters_hopper(const __grid_constant__ TensorMap source_map, const __grid_constant__ TensorMap dy_map,
                          float* sums, u64 blocks, int length, COMMON_PARAMETERS) {
  extern __shared__ __align__(1024) char memory[];
  Filters job{source_map, dy_map, IMAGES, sums, length, outputs, {groups}, {tiles}, {blocks}, bool(is_pointwise)};
  run_tiles(job, shared_address(memory), count, is_pointwise);
}
