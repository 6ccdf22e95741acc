"""out = epilogue(aᵀ·b) in exact float32, for a (k, m) and b (k, n), on any GPU.

    total = +0;  total = fma(a[t, i], b[t, j], total)  for t = 0, 1, ..., k - 1

The sum is spelled out as outer products. `tl.dot` would leave its order to the compiler, which picks MFMA
instructions on CDNA, and would add padded terms, which turn -0 into +0.
"""

import triton
import triton.language as tl

from .tile_kernel import finish, fma, locate, whole_vectors


@triton.jit
def gemm_exact(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    residual_stride: tl.tensor,
    out_stride: tl.tensor,
    a_step: tl.tensor,
    b_step: tl.tensor,
    bias_step: tl.tensor,
    residual_step: tl.tensor,
    out_step: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    batches: tl.tensor,
    flags: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    VECTOR: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    batch, row, column, rows, columns = locate(ends, m, n, batches, flags, TILE_M, TILE_N)
    if rows == 0:
        return
    a, b = a + batch * a_step, b + batch * b_step
    # Rows and columns past the edge repeat valid ones, whose sums are never stored, so the loop needs no masks.
    i = tl.arange(0, TILE_M)[:, None] % rows
    j = tl.broadcast_to(tl.arange(0, TILE_N)[None, :] % whole_vectors(columns, VECTOR), (TILE_M, TILE_N))
    a_term, b_term = a + row, b + column

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in tl.range(k, loop_unroll_factor=TILE_K):
        total = fma(tl.load(a_term + i), tl.load(b_term + j), total)
        a_term += a_stride
        b_term += b_stride
    operands = bias + batch * bias_step, (residual, residual_stride, residual_step), (out, out_stride, out_step)
    finish(total, (batch, row, column, rows, columns), operands, flags, (alpha, beta, low, high))
