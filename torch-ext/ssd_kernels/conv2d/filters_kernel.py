"""sums[piece, g, o, r, s, c] = Σ dy[n, y, x, g, o]·source[n, y·stride + r·hop + origin, x·…, g, c], in float32.

The sum is over one piece of the pixels, in ascending blocks of TILE_K. totals_kernel.py then adds the pieces, and that
is the weight's gradient.

With PRECISION "depthwise" it is sums[piece, r, s, o], and channel o reads channel o. An absent source then counts as
ones, which gives the gradient of a bias.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import dot, given, program_id, widen
from .common_kernels import VECTOR, divide, gather, offset_of, split, value_of


@triton.jit
def conv2d_filters(
    source: tl.tensor, pitch: tl.tensor, dy: tl.tensor, dy_pitch: tl.tensor, sums: tl.tensor,
    height: tl.tensor, rows: tl.tensor, stride_y: tl.tensor, hop_y: tl.tensor, origin_y: tl.tensor,
    width: tl.tensor, columns: tl.tensor, stride_x: tl.tensor, hop_x: tl.tensor, origin_x: tl.tensor,
    taps_x: tl.tensor, taps: tl.tensor, pixels: tl.tensor, length: tl.tensor, vectors: tl.tensor, outputs: tl.tensor,
    groups: tl.tensor, tiles: tl.tensor, blocks: tl.tensor, first_program: tl.tensor,
    PRECISION: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    matrix, tile, block = split(program_id(first_program), tiles, blocks)
    piece, group = divide(matrix, groups)
    start, padded = piece * length, tl.cdiv(outputs, VECTOR) * VECTOR
    end, o = start + tl.minimum(length, pixels - start), tile * TILE_M + tl.arange(0, TILE_M)
    images, dy = (source + group * value_of(vectors) * VECTOR, pitch, height, width), dy + group * padded
    if PRECISION == "depthwise":
        r, s = divide(block, taps_x)
        lanes = tl.zeros((TILE_K, TILE_M), tl.float32)
        for done in range(start, end, TILE_K):
            pixel = done + tl.arange(0, TILE_K)[:, None]
            image, y, x = split(pixel, rows, columns)
            corner = image, y * stride_y + origin_y, x * stride_x + origin_x
            present = (pixel < end) & (o[None, :] < padded)
            values = gather(images, corner, (r * hop_y, s * hop_x), o[None, :], present & given(source))
            factors = tl.load(dy + o[None, :] + offset_of(pixel, dy_pitch), present, 0.0)
            lanes = tl.fma(widen(factors), tl.where(given(source), widen(values), 1.0), lanes)
        tl.store(sums + (piece.to(tl.int64) * taps + block) * padded + o, tl.sum(lanes, 0), o < padded)
    else:
        term, terms = block * TILE_N + tl.arange(0, TILE_N)[None, :], taps * value_of(vectors) * VECTOR
        r, s, vector = split(term // VECTOR, taps_x, vectors)
        c, total = vector * VECTOR + term % VECTOR, tl.zeros((TILE_M, TILE_N), tl.float32)
        for done in range(start, end, TILE_K):
            pixel = done + tl.arange(0, TILE_K)
            image, y, x = split(pixel[:, None], rows, columns)
            corner = image, y * stride_y + origin_y, x * stride_x + origin_x
            values = gather(images, corner, (r * hop_y, s * hop_x), c, (pixel[:, None] < end) & (term < terms))
            places = dy + o[:, None] + offset_of(pixel[None, :], dy_pitch)
            factors = tl.load(places, (o[:, None] < padded) & (pixel[None, :] < end), 0.0)
            total = dot(factors, values, total, PRECISION)
        places = sums + (matrix.to(tl.int64) * outputs + o[:, None]) * terms + term
        tl.store(places, total, (o[:, None] < outputs) & (term < terms))
