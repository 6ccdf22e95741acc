"""out[n, y, x, g, (s, c)] = source[n, y, x·stride + s·hop + origin, g, c], from any strides, padded with zeros.

With one tap s, this is a copy to channels-last with each group in whole vectors. With more, it unfolds the width.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import program_id
from .common_kernels import divide, split, within


@triton.jit
def conv2d_pack(
    source: tl.tensor, source_n: tl.tensor, source_y: tl.tensor, source_x: tl.tensor, source_g: tl.tensor,
    source_c: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, taps: tl.tensor,
    stride: tl.tensor, hop: tl.tensor, origin: tl.tensor, pixels: tl.tensor, channels: tl.tensor, padded: tl.tensor,
    pitch: tl.tensor, tiles: tl.tensor, itemsize: tl.tensor, first_program: tl.tensor,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    strip, tile = divide(program_id(first_program), tiles)
    # Neighbouring threads load neighbouring pixels, which lie together in both of the layouts that are usually packed.
    pixel, place = strip * PIXELS + tl.arange(0, PIXELS)[None, :], tile * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    image, y, x = split(pixel, rows, columns)
    group, rest = divide(place, padded)
    s, c = divide(rest, channels)
    x, s, is_tap = x * stride + origin, s * hop, s < taps
    offsets = (image * source_n + y * source_y + x * source_x) + (group * source_g + s * source_x + c * source_c)
    exists = (pixel < pixels) & (place < pitch)
    inside, places = exists & is_tap & within(x + s, width), pixel.to(tl.int64) * pitch + place
    if itemsize == 2:
        tl.store(out + places, tl.load(source + offsets, inside, 0), exists)
    else:
        words = tl.load(source.to(tl.pointer_type(tl.int32)) + offsets, inside, 0)
        tl.store(out.to(tl.pointer_type(tl.int32)) + places, words, exists)
