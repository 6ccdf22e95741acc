// How the scan's kernels find their tokens. A span is a run of tokens that one state passes through.
#pragma once
#include "common/ssd.cuh"
#include "ptx/tma.cuh"

// A row of the table that spans_kernels.py describes. With no table, span i is row i of the batch.
struct Span { int start, end, initial_slot, final_slot; };

DEVICE int span_count(const int* spans, int batch) { return spans ? __ldg(spans) : batch; }

DEVICE Span read_span(const int* spans, int index, int length) {
  if (!spans) return {index * length, (index + 1) * length, index, index};
  const int4 row = __ldg(reinterpret_cast<const int4*>(spans) + index + 1);
  return {row.x, row.y, row.z, row.w};
}

DEVICE int checkpoint_slot(int token) { return token / CHUNK - 1; }

// Returns the TMA coordinates of 64 columns of the `live` tokens that start at `token`, for a ragged tensor map.
// The first column must exist. If a box has no element inside the tensor, TMA touches the map's base address, which
// lies before the tensor and may be unmapped. Kernels clear such a tile once instead, and never load it.
DEVICE Coordinates ragged(int column, int row, int token, int live, int head) {
  return {{column, BLOCK - live, token + live, head, row}};
}

// Fills a tile with zeros. One warpgroup calls this, before the thread block synchronises.
DEVICE void clear_smem_tile(u32 smem_tile) {
  UNROLL for (u32 at = 0; at < SMEM_TILE_BYTES; at += 16 * 128)
    st_shared_zero_v4(smem_tile + at + threadIdx.x % 128 * 16);
}
