"""out = epilogue(Σ over blocks of a_scale·b_scale·(a·bᵀ)), for a GPU whose FP8 instructions are not used.

Both formats widen to fp16 without loss. That is done on their bits, so gfx942, whose own FP8 has other encodings, reads
them as every GPU does. A block is 128 terms, or 32 if either operand has a scale for each 32. One program owns a tile
of `out` and adds its blocks in ascending order, so m has no say in a row's bits.
"""

import triton
import triton.language as tl

from ..gemm.tile_kernel import finish, fma, locate, whole_vectors
from ..runtime.triton_math import dot
from . import routes

_A_E5M2, _B_E5M2 = tl.constexpr(routes.A_E5M2), tl.constexpr(routes.B_E5M2)
_WIDE_BIAS = tl.constexpr(routes.WIDE_BIAS)
_VECTOR = tl.constexpr(routes.VECTOR)


@triton.jit
def _widened(codes: tl.tensor, is_e5m2: tl.tensor) -> tl.tensor:
    """e5m2 is the upper byte of fp16. e4m3 lies one bit lower, where it reads as 2^-8 of its value. 0x7f is NaN."""
    shift, mask = tl.where(is_e5m2, 8, 7).to(tl.int16), tl.where(is_e5m2, -1, ~0x4000).to(tl.int16)
    bits = tl.where(codes & 0x7F == 0x7F, 0x7E00, (codes.to(tl.int16) << shift) & mask).to(tl.int16)
    return bits.to(tl.float16, bitcast=True) * tl.where(is_e5m2, 1.0, 256.0).to(tl.float16)


@triton.jit
def scaled_gemm(
    a_scale: tl.tensor, a_scale_step: tl.tensor, a_scale_stride: tl.tensor, a_scale_unit: tl.tensor,
    a_row_shift: tl.tensor, a_term_shift: tl.tensor,
    b_scale: tl.tensor, b_scale_step: tl.tensor, b_scale_stride: tl.tensor, b_scale_unit: tl.tensor,
    b_row_shift: tl.tensor, b_term_shift: tl.tensor,
    a: tl.tensor, b: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, ends: tl.tensor,
    a_stride: tl.tensor, b_stride: tl.tensor, residual_stride: tl.tensor, out_stride: tl.tensor,
    a_step: tl.tensor, b_step: tl.tensor, bias_step: tl.tensor, residual_step: tl.tensor, out_step: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, batches: tl.tensor, flags: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, low: tl.tensor, high: tl.tensor, mode: tl.tensor,
    PRECISION: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(ends, m, n, batches, flags, TILE_M, TILE_N)
    group, row, column, rows, columns = tile
    if rows == 0:
        return
    i, j, terms = tl.arange(0, TILE_M), tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    a_block = a + row * a_stride + (i[:, None] * a_stride + terms[None, :])
    b_block = b + group * b_step + column * b_stride + (terms[:, None] + j[None, :] * b_stride)
    a_scales = a_scale + ((row + i) >> a_row_shift) * a_scale_stride
    b_scales = b_scale + group * b_scale_step + ((column + j) >> b_row_shift) * b_scale_stride
    block = 1 << tl.minimum(a_term_shift, b_term_shift)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for first in range(0, k, block):
        sums = tl.zeros((TILE_M, TILE_N), tl.float32)
        for done in range(first, tl.minimum(first + block, k), TILE_K):
            at = tl.multiple_of(done, TILE_K)
            inside = terms < whole_vectors(k - at, _VECTOR)
            left = tl.load(a_block + at, (i[:, None] < rows) & inside[None, :], 0)
            right = tl.load(b_block + at, (j[None, :] < columns) & inside[:, None], 0)
            sums = dot(_widened(left, mode & _A_E5M2 != 0), _widened(right, mode & _B_E5M2 != 0), sums, PRECISION)
        of_rows = tl.load(a_scales + (first >> a_term_shift) * a_scale_unit, i < rows, 0.0)
        of_columns = tl.load(b_scales + (first >> b_term_shift) * b_scale_unit, j < columns, 0.0)
        total = fma(sums, of_rows[:, None] * of_columns[None, :], total)

    if mode & _WIDE_BIAS != 0:
        offsets = bias.to(tl.pointer_type(tl.float32)) + group * bias_step + column
        total = alpha * total + tl.load(offsets + j, j < columns, 0.0)[None, :]
    scalars = tl.where(mode & _WIDE_BIAS != 0, 1.0, alpha), beta, low, high
    operands = bias + group * bias_step, (residual, residual_stride, residual_step), (out, out_stride, out_step)
    finish(total, tile, operands, flags, scalars)
