"""out[o, c, r, s] = the pieces of filters_kernel.py, added in ascending order and rounded once."""

import triton
import triton.language as tl

from ..runtime.triton_math import program_id, store_any
from .common_kernels import divide, split


@triton.jit
def conv2d_totals(
    sums: tl.tensor, sums_piece: tl.tensor, sums_o: tl.tensor, sums_c: tl.tensor, sums_r: tl.tensor, sums_s: tl.tensor,
    out: tl.tensor, out_o: tl.tensor, out_c: tl.tensor, out_r: tl.tensor, out_s: tl.tensor,
    channels: tl.tensor, taps_y: tl.tensor, taps_x: tl.tensor, count: tl.tensor, pieces: tl.tensor, code: tl.tensor,
    first_program: tl.tensor, TILE: tl.constexpr, LOADS: tl.constexpr,
) -> None:  # fmt: skip
    element = program_id(first_program) * TILE + tl.arange(0, TILE)
    rest, c = divide(element, channels)
    o, r, s = split(rest, taps_y, taps_x)
    places, total = sums + (o * sums_o + c * sums_c + r * sums_r + s * sums_s), tl.zeros((TILE,), tl.float32)
    # A small weight has many pieces, whose loads must wait for memory together. A large one has few, and cannot spare
    # the instructions of loads that are masked.
    for _ in range(pieces // LOADS):
        for _piece in tl.static_range(LOADS):
            total += tl.load(places, element < count, 0.0)
            places += sums_piece
    for done in range(0, pieces % LOADS, 4):
        for piece in tl.static_range(4):
            total += tl.load(places, (element < count) & (done + piece < pieces % LOADS), 0.0)
            places += sums_piece
    store_any(out, code, o * out_o + c * out_c + r * out_r + s * out_s, total, element < count)
