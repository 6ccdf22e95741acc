"""The gradient of the sum: du of norm/backward_kernel.py, plus d_total if that is given.

Each of the two is rounded to the residual's dtype, as between separate steps. dx gets the result, and so does
d_residual if its dtype differs. Both are dense. d_weight and d_bias are the strips' shares, as in that kernel.
"""

import triton
import triton.language as tl

from ..norm import tile_kernel as tile
from ..norm.tile_kernel import ACCESS, CENTRED, DRIFT, PROJECTION, WEIGHT_DTYPE
from ..runtime.triton_math import code_at, given, widen
from .common_kernels import is_wider, no_moments, rounded, singles


@triton.jit
def residual_norm_backward(
    dy: tl.tensor, dy_row: tl.tensor, total: tl.tensor, total_row: tl.tensor,
    d_total: tl.tensor, d_total_row: tl.tensor, dx: tl.tensor, d_residual: tl.tensor,
    d_weight: tl.tensor, d_bias: tl.tensor, strips: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, width: tl.tensor, share: tl.tensor, rows: tl.tensor, spread: tl.tensor,
    eps: tl.tensor, flags: tl.tensor,
    WARPS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pitch, wider = width.to(tl.int64), is_wider(dy, flags)
    weight_total = tl.zeros((triton.next_power_of_2(COLUMNS // ACCESS), WARPS, ACCESS), tl.float32)
    for first in range(0, rows, strips):
        varying = spread | (first >> 31)  # `spread`, disguised so that the compiler keeps no addresses in registers
        strip, at, within = tile.place(tl.program_id(0), width, varying, WARPS, COLUMNS, 1, ACCESS)
        row = first + strip
        live = (strip < strips) & (row < rows)
        inside = live & within
        incoming = tl.load(dy + row * dy_row + at, inside, other=0.0)
        if wider:
            u = tl.load(singles(total) + row * total_row + at, inside, other=0.0)
            carried = tl.load(singles(d_total) + row * d_total_row + at, inside & given(d_total), other=0.0)
        else:
            u = widen(tl.load(total + row * total_row + at, inside, other=0.0))
            carried = widen(tl.load(d_total + row * d_total_row + at, inside & given(d_total), other=0.0))

        g = widen(incoming)
        if given(d_bias):  # a second total would not fit in registers
            bias_total = d_bias + strip * pitch + at
            tl.store(bias_total, tl.load(bias_total, inside & (first > 0), other=0.0) + g, inside)
        group = (no_moments(), row, live, spread, share, COLUMNS)
        n, r = tile.normalised(u, inside, group, eps, flags)
        if given(weight):
            weight_total = tl.fma(g, n, weight_total)
            g *= tile.load_coded(weight, code_at(flags, WEIGHT_DTYPE), at, inside, 1.0)
        projection = tile.average(g * n, group, PROJECTION)
        if (flags & CENTRED) != 0:
            g -= tile.average(g, group, DRIFT)
        du = tl.fma(n, -projection, g) * r

        if wider:
            du = tl.where(given(d_total), du + carried, du)
            tl.store(singles(d_residual) + row * pitch + at, du, inside)
        elif given(d_total):
            du = rounded(du, dx) + carried
        tile.store(dx + row * pitch + at, du, inside)
    strip, at, within = tile.place(tl.program_id(0), width, spread, WARPS, COLUMNS, 1, ACCESS)
    tl.store(d_weight + strip * pitch + at, weight_total, (strip < strips) & within & given(d_weight))
