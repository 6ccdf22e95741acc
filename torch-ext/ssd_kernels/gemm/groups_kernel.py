"""out[g] = alpha·a[rows of g]ᵀ·b[rows of g]: the gradient of `grouped_gemm`'s matrices.

One program owns a tile of one out[g], and adds the group's rows in ascending blocks from the group's first. So the
other groups have no say in its bits. Rows of a, b and out are whole vectors, and `ends` is as in tile_kernel.py.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import dot, narrow, program_id
from .tile_kernel import start_of


@triton.jit
def gemm_groups(
    a: tl.tensor, a_row: tl.tensor, b: tl.tensor, b_row: tl.tensor, out: tl.tensor, ends: tl.tensor, rows: tl.tensor,
    m: tl.tensor, n: tl.tensor, groups: tl.tensor, alpha: tl.tensor, first_program: tl.tensor,
    PRECISION: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    program, down, across = program_id(first_program), tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    group = program // across // down
    i = program // across % down * TILE_M + tl.arange(0, TILE_M)[:, None]
    j = program % across * TILE_N + tl.arange(0, TILE_N)[None, :]
    start, terms = start_of(group, ends, rows, groups), tl.arange(0, TILE_K)
    count = (start_of(group + 1, ends, rows, groups) - start).to(tl.int32)
    a_block = a + start * a_row + (i + terms[None, :] * a_row)
    b_block = b + start * b_row + (terms[:, None] * b_row + j)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for done in range(0, count, TILE_K):
        left = tl.load(a_block, (i < m) & (terms[None, :] < count - done), 0.0)
        right = tl.load(b_block, (j < n) & (terms[:, None] < count - done), 0.0)
        total = dot(left, right, total, PRECISION)
        a_block += TILE_K * a_row
        b_block += TILE_K * b_row
    places = out + (group.to(tl.int64) * m + i) * n + j
    tl.store(places, narrow(alpha * total, out.dtype.element_ty), (i < m) & (j < n))
