// The sizes of a call.
#pragma once
#include "common/mma_tiles.cuh"
#include "scan/spans.cuh"

struct Shape {
  const int* spans;
  int batch, length, heads, groups, headdim, dstate;
  DEVICE int tokens() const { return batch * length; }
  DEVICE int width() const { return padded(headdim); }
  DEVICE int depth() const { return padded(dstate); }
  DEVICE int p_blocks() const { return u32(headdim + BLOCK_P - 1) / BLOCK_P; }  // of one head
  DEVICE int sharers() const { return u32(heads) / groups; }                    // the heads of one group
};
