"""out = epilogue(op(a, b)), by block products: bf16, fp16 and TF32.

    OP    a       b       op(a, b)
    nn    (m, k)  (k, n)  a·b
    tn    (k, m)  (k, n)  aᵀ·b
    nt    (m, k)  (n, k)  a·bᵀ

One program owns a tile of `out` and adds blocks of TILE_K terms in ascending order, so m has no say in a row's bits.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import dot
from .tile_kernel import finish, locate, whole_vectors


@triton.jit
def gemm_dot(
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
    OP: tl.constexpr,
    PRECISION: tl.constexpr,
    VECTOR: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    batch, row, column, rows, columns = locate(ends, m, n, batches, flags, TILE_M, TILE_N)
    if rows == 0:
        return
    a, b = a + batch * a_step, b + batch * b_step
    i, j, terms = tl.arange(0, TILE_M)[:, None], tl.arange(0, TILE_N)[None, :], tl.arange(0, TILE_K)
    padded_k = whole_vectors(k, VECTOR)

    if OP == "tn":
        a_block = a + row + (i + terms[None, :] * a_stride)
        a_advance, a_inside, a_terms = TILE_K * a_stride, i < whole_vectors(rows, VECTOR), k
    else:
        a_block = a + row * a_stride + (i * a_stride + terms[None, :])
        a_advance, a_inside, a_terms = TILE_K, i < rows, padded_k
    if OP == "nt":
        b_block = b + column * b_stride + (terms[:, None] + j * b_stride)
        b_advance, b_inside, b_terms = TILE_K, j < columns, padded_k
    else:
        b_block = b + column + (terms[:, None] * b_stride + j)
        b_advance, b_inside, b_terms = TILE_K * b_stride, j < whole_vectors(columns, VECTOR), k

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for done in range(0, k, TILE_K):
        a_values = tl.load(a_block, a_inside & (terms[None, :] < a_terms - done), 0.0)
        b_values = tl.load(b_block, b_inside & (terms[:, None] < b_terms - done), 0.0)
        total = dot(a_values, b_values, total, PRECISION)
        a_block += a_advance
        b_block += b_advance
    operands = bias + batch * bias_step, (residual, residual_stride, residual_step), (out, out_stride, out_step)
    finish(total, (batch, row, column, rows, columns), operands, flags, (alpha, beta, low, high))
