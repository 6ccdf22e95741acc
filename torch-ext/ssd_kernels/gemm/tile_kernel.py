"""What the Triton GEMM kernels share: which tile a program owns, and the epilogue.

Every matrix lies in rows of whole 16-byte vectors (see operands.py), so a mask never splits a vector.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import narrow, widen
from . import routes

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_HAS_BIAS, _CLAMP = tl.constexpr(routes.HAS_BIAS), tl.constexpr(routes.CLAMP)
_RELU, _GELU, _SILU = tl.constexpr(routes.RELU), tl.constexpr(routes.GELU), tl.constexpr(routes.SILU)
_ADD, _MULTIPLY = tl.constexpr(routes.ADD), tl.constexpr(routes.MULTIPLY)
_WIDE, _GROUPED = tl.constexpr(routes.WIDE), tl.constexpr(routes.GROUPED)

# Programs that run together walk down this many row tiles, so that they share operands in L2.
_BAND = tl.constexpr(8)


@triton.jit
def start_of(group: tl.tensor, ends: tl.tensor, m: tl.tensor, batches: tl.tensor) -> tl.tensor:
    start = tl.load(ends + (group - 1), (group > 0) & (group < batches), 0)
    return tl.where(group < batches, tl.minimum(start, m), m)


@triton.jit
def locate(
    ends: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batches: tl.tensor,
    flags: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> tuple:
    """This program's batch or group, first row and column, and how many of each it owns. Spare ones own no rows."""
    per_matrix = ((m + (TILE_M - 1)) // TILE_M).to(tl.int32)
    row_tiles = tl.where(flags & _GROUPED != 0, per_matrix + batches - 1, per_matrix * batches)
    column_tiles = ((n + (TILE_N - 1)) // TILE_N).to(tl.int32)
    index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    band_start = index // column_tiles // _BAND * _BAND
    height = tl.maximum(tl.minimum(row_tiles - band_start, _BAND), 1)
    within = index - band_start * column_tiles
    row_tile = band_start + within % height
    if flags & _GROUPED != 0:
        # Group g's row tiles are numbered from its start // TILE_M + g, which leaves room for all of them.
        batch, beyond = batches * 0, batches
        while beyond - batch > 1:
            middle = batch + (beyond - batch) // 2
            reached = start_of(middle, ends, m, batches) // TILE_M + middle <= row_tile
            batch, beyond = tl.where(reached, middle, batch), tl.where(reached, beyond, middle)
        row = (row_tile - batch).to(tl.int64) * TILE_M + start_of(batch, ends, m, batches) % TILE_M
        end = start_of(batch + 1, ends, m, batches)
    else:
        batch, row, end = row_tile // per_matrix, (row_tile % per_matrix).to(tl.int64) * TILE_M, m
    column = (within // height).to(tl.int64) * TILE_N
    rows = tl.where((index < row_tiles * column_tiles) & (row < end), tl.minimum(end - row, TILE_M), 0)
    return batch.to(tl.int64), row, column, rows.to(tl.int32), tl.minimum(n - column, TILE_N).to(tl.int32)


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
def _places(matrix: tl.tuple, dtype: tl.constexpr, tile: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tuple:
    """The tile's addresses in a matrix of `dtype`, and which of them exist."""
    VECTOR: tl.constexpr = 128 // dtype.primitive_bitwidth
    start, stride, step = matrix
    batch, row, column, rows, columns = tile
    # Rounding these changes nothing, and tells the compiler that they are whole vectors.
    corner = start.to(tl.pointer_type(dtype)) + whole_vectors(batch * step + row * stride + column, VECTOR)
    inside = (i[:, None] < rows) & (j[None, :] < whole_vectors(columns, VECTOR))
    return corner + (i[:, None] * whole_vectors(stride, VECTOR) + j[None, :]), inside


@triton.jit
def _read(matrix: tl.tuple, flags: tl.tensor, tile: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    if flags & _WIDE != 0:
        wide, inside = _places(matrix, tl.float32, tile, i, j)
        values = tl.load(wide, inside, 0.0)
    else:
        places, inside = _places(matrix, matrix[0].dtype.element_ty, tile, i, j)
        values = widen(tl.load(places, inside, 0.0))
    return values


@triton.jit
def finish(total: tl.tensor, tile: tl.tuple, operands: tl.tuple, flags: tl.tensor, scalars: tl.tuple) -> None:
    """Apply the epilogue and store the tile, which is as `locate` gives it. A matrix is (address, stride, step)."""
    column, columns = tile[2], tile[4]
    bias, residual, out = operands
    alpha, beta, low, high = scalars
    i, j = tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])
    value = alpha * total
    # An absent term is skipped, since adding zero would turn -0 into +0.
    if beta != 0:
        value = fma(beta, _read(out, flags, tile, i, j), value)
    if flags & _HAS_BIAS != 0:
        value += widen(tl.load(bias + column + j, j < columns, 0.0))[None, :]
    if flags & _RELU != 0:
        value = tl.where(value < 0, 0.0, value)
    if flags & _GELU != 0:
        value = 0.5 * value * (1.0 + tl.erf(value * 0.70710678))
    if flags & _SILU != 0:
        value = value / (1.0 + tl.exp2(value * -1.44269504))
    if flags & _CLAMP != 0:
        value = tl.where(value < low, low, tl.where(value > high, high, value))
    if flags & (_ADD | _MULTIPLY) != 0:
        other = _read(residual, flags, tile, i, j)
        value = tl.where(flags & _ADD != 0, value + other, value * other)
    dtype: tl.constexpr = out[0].dtype.element_ty
    if flags & _WIDE != 0:
        wide, inside = _places(out, tl.float32, tile, i, j)
        tl.store(wide, value, inside)
    else:
        places, inside = _places(out, dtype, tile, i, j)
        tl.store(places, narrow(value, dtype), inside)
