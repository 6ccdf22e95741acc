"""Index arithmetic that the convolution's kernels share.

A *divisor* is an int64 with a positive int32 d in its low word and (2³² - 1) // d in its high word, so that dividing
by d takes a multiplication and one correction. Kernels divide for every row of a tile, and every block of terms.
"""

import triton
import triton.language as tl

from . import routes

VECTOR = tl.constexpr(routes.VECTOR)


@triton.jit
def as_divisor(value: tl.tensor) -> tl.tensor:
    return (tl.full((), 0xFFFFFFFF, tl.uint32) // value.to(tl.uint32)).to(tl.int64) << 32 | value.to(tl.int64)


@triton.jit
def value_of(divisor: tl.tensor) -> tl.tensor:
    return divisor.to(tl.int32)


@triton.jit
def divide(count: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """Quotient and remainder of an int32 that is not negative. `tl.umulhi` would hide which lanes are equal."""
    reciprocal, value = (divisor >> 32).to(tl.uint32).to(tl.uint64), value_of(divisor)
    quotient = (count.to(tl.uint32).to(tl.uint64) * reciprocal >> 32).to(tl.int32)
    quotient += (count - quotient * value >= value).to(tl.int32)
    return quotient, count - quotient * value


@triton.jit
def split(count: tl.tensor, middle: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The three indices of a flat one, from the divisors of the last two axes."""
    rest, k = divide(count, last)
    i, j = divide(rest, middle)
    return i, j, k


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size, in one comparison."""
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def offset_of(pixel: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """Without signs, the 64-bit product is one instruction."""
    return pixel.to(tl.uint32).to(tl.int64) * pitch.to(tl.uint32).to(tl.int64)


@triton.jit
def gather(source: tl.tuple, corner: tl.tuple, tap: tl.tuple, channel: tl.tensor, present: tl.tensor) -> tl.tensor:
    """The channels of the pixels that lie `tap` (down, across) from `corner` (image, y, x). Padding reads as zero."""
    start, pitch, height, width = source
    image, y, x = corner
    # Each half may wrap, since their sum is used only inside the image.
    pixel = ((image * height + y) * width + x) + (tap[0] * width + tap[1])
    inside = present & within(y + tap[0], height) & within(x + tap[1], width)
    return tl.load(start + channel + offset_of(pixel, pitch), inside, 0.0)
