"""What the Triton GEMM kernels share: which tile a program owns, and the epilogue.

Every matrix lies in rows of whole 16-byte vectors (see operands.py), so a mask never splits a vector.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import narrow, widen

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Programs that run together walk down this many row tiles, so that they share operands in L2.
_BAND = tl.constexpr(8)


@triton.jit
def locate(m: tl.tensor, n: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr) -> tuple:
    """This program's first row and column, and how many of each it owns. Spare programs own no rows."""
    row_tiles = ((m + (TILE_M - 1)) // TILE_M).to(tl.int32)
    column_tiles = ((n + (TILE_N - 1)) // TILE_N).to(tl.int32)
    index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    band_start = index // column_tiles // _BAND * _BAND
    height = tl.maximum(tl.minimum(row_tiles - band_start, _BAND), 1)
    within = index - band_start * column_tiles
    row = (band_start + within % height).to(tl.int64) * TILE_M
    column = (within // height).to(tl.int64) * TILE_N
    rows = tl.where(index < row_tiles * column_tiles, tl.minimum(m - row, TILE_M), 0)
    return row, column, rows.to(tl.int32), tl.minimum(n - column, TILE_N).to(tl.int32)


@triton.jit
def whole_vectors(count: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return (count + (VECTOR - 1)) // VECTOR * VECTOR


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a·b + c in float32, rounded once. The interpreter's own `fma` rounds the product too."""
    if _INTERPRETED:
        # The float64 product is exact, and a sum rounded to odd survives the second rounding.
        product, addend = a.to(tl.float64) * b.to(tl.float64), c.to(tl.float64)
        total = product + addend
        part = total - product
        lost = (product - (total - part)) + (addend - part)
        bits = total.to(tl.int64, bitcast=True)
        odd = tl.where(lost * total < 0, bits - 1, bits) | 1
        result = tl.where(tl.abs(lost) > 0, odd, bits).to(tl.float64, bitcast=True).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def finish(
    total: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    VECTOR: tl.constexpr,
) -> None:
    """Store alpha·total + beta·out + bias. `out` and `bias` point at the tile's first row and column."""
    i, j = tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])
    place = out + i[:, None] * out_stride + j[None, :]
    inside = (i[:, None] < rows) & (j[None, :] < whole_vectors(columns, VECTOR))
    value = alpha * total
    # An absent term is skipped, since adding zero would turn -0 into +0.
    if beta != 0:
        value = fma(beta, widen(tl.load(place, inside, 0.0)), value)
    if has_bias != 0:
        value += widen(tl.load(bias + j, j < columns, 0.0))[None, :]
    tl.store(place, narrow(value, out.dtype.element_ty), inside)
