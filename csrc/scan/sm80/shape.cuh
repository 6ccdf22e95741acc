// The sizes of a call, and its tensors of tokens.
#pragma once
#include "common/mma_tiles.cuh"
#include "scan/sm90/spans.cuh"

// A tensor's address, and its strides between batch rows, tokens and heads.
struct Operand {
  const u16* data;
  i64 row, token, head;
  DEVICE const u16* at(int in_batch, int in_row, int of_head) const {
    return data + (in_batch * row + in_row * token + of_head * head);
  }
};

// A kernel's parameters for one operand, and the Operand that they make.
#define OPERAND(name) const u16* name##_data, i64 name##_row, i64 name##_token, i64 name##_head
#define OF(name) Operand{name##_data, name##_row, name##_token, name##_head}

struct Shape {
  const int* spans;
  int batch, length, heads, groups, headdim, dstate;
  DEVICE int tokens() const { return batch * length; }
  DEVICE int width() const { return padded(headdim); }
  DEVICE int depth() const { return padded(dstate); }
  DEVICE int p_blocks() const { return u32(headdim + BLOCK_P - 1) / BLOCK_P; }  // of one head
  DEVICE int sharers() const { return u32(heads) / groups; }                    // the heads of one group
};
