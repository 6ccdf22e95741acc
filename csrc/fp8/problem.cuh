// What the FP8 products share: their arguments beyond those of gemm/problem.cuh, whose epilogue they use.
#pragma once
#include "ptx/math.cuh"

// To the epilogue, the "input" dtype is that of the bias and the result.
using Input = u16;
DEVICE float widen(Input half) { return unpack(half).x; }

#include "gemm/problem.cuh"

DEVICE void narrow(Run<Input, 2>& pair, const float* values) { (u32&)pair = pack(values[0], values[1]); }

// These values must match those of fp8/routes.py.
enum Mode { A_E5M2 = 1, B_E5M2 = 2, WIDE_BIAS = 4, B_SCALE_LAST = 8 };

// The scale of a matrix's row r and block j is start[matrix·step + (r >> shift)·stride + j·unit].
struct Scales {
  const float* start;
  i64 step, stride, unit;
  int shift;

  DEVICE const float* of(int matrix, int row) const { return start + matrix * step + (row >> shift) * stride; }
};

#define SCALE_PARAMETERS(x) const float *x##_scale, i64 x##_scale_step, i64 x##_scale_stride, i64 x##_scale_unit, \
                            int x##_row_shift, int x##_term_shift
#define SCALES_OF(x) Scales{x##_scale, x##_scale_step, x##_scale_stride, x##_scale_unit, x##_row_shift}
