// The sum of conv2d/product_kernel.py on Hopper, for half precision and one phase. It adds in the same order.
//
// A tile is TILE_M pixels by TILE_N outputs. Each consumer warp stores its pixels by TMA, which clips them at the edges
// of the result. It has two buffers for that, and fills one while TMA reads the other.
#define MN_MAJOR 0
#include "conv2d/sm90/pipeline.cuh"

constexpr u32 BUFFER_BYTES = 16 * 128;  // a warp's rows of 64 outputs
static_assert(RING_BYTES + CONSUMERS / 32 * 2 * BUFFER_BYTES <= BARRIERS_START, "there is no room for the buffers");

struct Product {
  struct Tile { int pixel, group, output, blocks; };

  const TensorMap &source_map, &weight_map, &out_map;
  Images images;
  const u16* bias;
  int outputs;
  Divisor groups, tiles;
  bool is_pointwise;
  u32 buffers, turn = 0;
  Gather<TILE_M> pixels;

  // Tiles that run together cover the same pixels, so that they find them in L2.
  DEVICE Tile tile_at(u32 index) const {
    const Indices at = split(index, groups, tiles);
    return {at.first * TILE_M, at.middle, at.last * TILE_N, (images.terms() + 63) / 64};
  }

  DEVICE void aim(const Tile& tile) { pixels.locate(images, tile.pixel); }

  DEVICE void gather(const Tile& tile, int block, u32 stage) const {
    pixels.load(images, images.tap_at(tile.group, 64 * block), stage);
  }

  // TMA is slow to fill rows with zeros, so the box of a few filters has only those. The other columns of the sums
  // reach at most the padding of a group's last vector, which nothing reads.
  DEVICE void fetch(const Tile& tile, int block, u32 stage, u32 barrier) const {
    mbarrier_arrive_expect_tx(barrier, (is_pointwise ? IMAGES_BYTES : 0) + min(outputs, TILE_N) * 128);
    if (is_pointwise) tma_load_3d<1>(stage, source_map, 64 * block, tile.pixel, tile.group, barrier, false);
    tma_load_3d<1>(stage + IMAGES_BYTES, weight_map, 64 * block, tile.output, tile.group, barrier, false);
  }

  DEVICE void add_bias(const Tile& tile, Sums& sums) const {
    const int first = tile.output + column_of_pair(0);
    const u16* own = bias + (tile.group * outputs + first);
    UNROLL for (int i = 0; i < TILE_N / 4; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const float term = unpack(first + column < outputs ? __ldg(own + column) : 0).x;
      UNROLL for (auto& block : sums.d) block[i / 2 * 4 + i % 2] += term, block[i / 2 * 4 + i % 2 + 2] += term;
    }
  }

  DEVICE void finish(const Tile& tile, Sums& sums, int row) {
    if (bias) add_bias(tile, sums);
    const int lane = lane_index();
    UNROLL for (int block = 0; block < ROW_BLOCKS; ++block)
      UNROLL for (int piece = 0; piece < TILE_N / 64; ++piece) {
        const int pixel = tile.pixel + row + 64 * block, output = tile.output + 64 * piece;
        if (pixel >= images.pixels || output >= outputs) continue;
        const u32 buffer = buffers + (turn ^= BUFFER_BYTES);
        if (lane == 0) tma_store_wait<1>();
        __syncwarp();
        UNROLL for (int k = 0; k < 4; ++k) {
          const float* sum = sums.d[block] + 32 * piece + 8 * k;
          const u32 pairs[4] = {pack(sum[0], sum[1]), pack(sum[2], sum[3]), pack(sum[4], sum[5]), pack(sum[6], sum[7])};
          stmatrix_x4(pairs, buffer + swizzle_128b(lane % 16, 2 * k + lane / 16));
        }
        sync_warp();
        if (lane == 0) tma_store_3d(buffer, out_map, output, pixel, tile.group);
      }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    conv2d_product_hopper(const __grid_constant__ TensorMap source_map, const __grid_constant__ TensorMap weight_map,
                          const __grid_constant__ TensorMap out_map, const u16* bias, COMMON_PARAMETERS) {
  extern __shared__ __align__(1024) char memory[];
  if (threadIdx.x == CONSUMERS) {
    prefetch_tensormap(weight_map), prefetch_tensormap(out_map);
    if (is_pointwise) prefetch_tensormap(source_map);
  }
  const u32 shared = shared_address(memory), buffers = shared + RING_BYTES + threadIdx.x / 32 * 2 * BUFFER_BYTES;
  Product job{source_map, weight_map, out_map, IMAGES, bias, outputs, {groups}, {tiles}, bool(is_pointwise), buffers};
  run_tiles(job, shared, count, is_pointwise);
}
