"""out[n, y, x, g, o] = bias[g, o] + Σ source[n, y·stride + r·hop + origin, x·…, g, c]·weight[g, o, r, s, c].

This is a GEMM whose rows are the pixels of all images, and whose terms are (r, s, c). One program owns a tile of `out`
and adds blocks of TILE_K terms in ascending order, so neither the batch nor a pixel's place in it has a say in its
bits. With PRECISION "depthwise" there is no c, and channel o reads channel o, by one FMA for each tap.

The input's gradient is the same sum over the result's gradient, with a negative hop. A strided convolution's is spread
out: each of the spread_y × spread_x *phases* of the pixels meets its own share of the taps, and has its own programs.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import dot, given, narrow, program_id, widen
from .common_kernels import VECTOR, as_divisor, divide, gather, offset_of, split, value_of


@triton.jit
def _phase(
    index: tl.tensor, spread: tl.tensor, skip: tl.tensor, taps: tl.tensor, hop: tl.tensor, origin: tl.tensor
) -> tl.tuple:
    """Along one axis: a phase's first pixel, its first tap, its count of taps, which lie `skip` apart, and its origin.

    If the stride and the dilation have a common factor, only one phase in that many meets any tap.
    """
    common = spread // skip
    tap, rest = index // common, index % common
    reached = rest - tap * hop * common - origin
    first = (reached % spread + spread) % spread
    return first, tap, tl.where(rest == 0, (taps - tap + skip - 1) // skip, 0), (first - reached) // spread


@triton.jit
def conv2d_product(
    source: tl.tensor, pitch: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    height: tl.tensor, out_height: tl.tensor, rows: tl.tensor, taps_y: tl.tensor, stride_y: tl.tensor,
    hop_y: tl.tensor, origin_y: tl.tensor, spread_y: tl.tensor, skip_y: tl.tensor,
    width: tl.tensor, out_width: tl.tensor, columns: tl.tensor, taps_x: tl.tensor, stride_x: tl.tensor,
    hop_x: tl.tensor, origin_x: tl.tensor, spread_x: tl.tensor, skip_x: tl.tensor,
    pixels: tl.tensor, vectors: tl.tensor, outputs: tl.tensor, groups: tl.tensor, tiles: tl.tensor,
    first_program: tl.tensor,
    PRECISION: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    strip, group, tile = split(program_id(first_program), groups, tiles)
    is_spread, down, across = spread_y * spread_x > 1, value_of(taps_y), taps_x
    first_y, first_x, first_tap = strip * 0, strip * 0, strip * 0
    if is_spread:
        phase, strip = strip % (spread_y * spread_x), strip // (spread_y * spread_x)
        first_y, r0, down, origin_y = _phase(phase // spread_x, spread_y, skip_y, down, hop_y, origin_y)
        first_x, s0, count, origin_x = _phase(phase % spread_x, spread_x, skip_x, value_of(taps_x), hop_x, origin_x)
        first_tap, down = r0 * value_of(taps_x) + s0, tl.where(count > 0, down, 0)
        across = as_divisor(tl.maximum(count, 1))
    taps, skip_y = down * value_of(across), skip_y * value_of(taps_x)

    pixel, o = strip * TILE_M + tl.arange(0, TILE_M)[:, None], tile * TILE_N + tl.arange(0, TILE_N)[None, :]
    image, y, x = split(pixel, rows, columns)
    corner = image, tl.where(pixel < pixels, y * stride_y + origin_y, -(2**31)), x * stride_x + origin_x
    images = source + group * value_of(vectors) * VECTOR, pitch, height, width
    padded = tl.cdiv(outputs, VECTOR) * VECTOR
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    if PRECISION == "depthwise":
        for tap in range(taps):
            r, s = divide(tl.cast(tap, tl.int32), across)
            values = gather(images, corner, (r * hop_y, s * hop_x), o, o < padded)
            factors = tl.load(weight + (first_tap + r * skip_y + s * skip_x) * padded + o, o < padded, 0.0)
            total = tl.fma(widen(values), widen(factors), total)
    else:
        channels, terms = value_of(vectors) * VECTOR, tl.arange(0, TILE_K)
        filters = weight + (group * outputs + o) * (value_of(taps_y) * value_of(taps_x) * channels)
        for done in range(0, taps * value_of(vectors), TILE_K // VECTOR):
            r, s, vector = split(done + terms // VECTOR, across, vectors)
            c, present = vector * VECTOR + terms % VECTOR, r < down
            values = gather(images, corner, (r[None, :] * hop_y, s[None, :] * hop_x), c[None, :], present[None, :])
            term = (first_tap + r * skip_y + s * skip_x) * channels + c
            factors = tl.load(filters + term[:, None], present[:, None] & (o < outputs), 0.0)
            total = dot(values, factors, total, PRECISION)

    if given(bias):
        total += widen(tl.load(bias + group * outputs + o, o < outputs, 0.0))
    place = tl.where(pixel < pixels, pixel, -1)
    if is_spread:
        image, y, x = split(pixel, rows, columns)
        y, x = y * spread_y + first_y, x * spread_x + first_x
        exists = (pixel < pixels) & (y < out_height) & (x < out_width)
        place = tl.where(exists, (image * out_height + y) * out_width + x, -1)
    places = out + group * padded + o + offset_of(place, value_of(groups) * padded)
    tl.store(places, narrow(total, out.dtype.element_ty), (place >= 0) & (o < padded))
