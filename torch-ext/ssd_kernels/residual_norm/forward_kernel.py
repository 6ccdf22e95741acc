"""total = x + residual, rounded to the residual's dtype, and out = norm(total), as norm/tile_kernel.py defines that.

`out` and `total` are dense. `total` may be absent.
"""

import triton
import triton.language as tl

from ..norm import tile_kernel as tile
from ..norm.tile_kernel import ACCESS, WEIGHT_DTYPE
from ..runtime.triton_math import code_at, given, program_id, widen
from .common_kernels import is_wider, no_moments, rounded, singles


@triton.jit
def residual_norm_forward(
    x: tl.tensor, x_row: tl.tensor, residual: tl.tensor, residual_row: tl.tensor, out: tl.tensor, total: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, width: tl.tensor, share: tl.tensor, rows: tl.tensor, spread: tl.tensor,
    eps: tl.tensor, flags: tl.tensor, first_program: tl.tensor,
    WARPS: tl.constexpr, COLUMNS: tl.constexpr, LEAN: tl.constexpr,
) -> None:  # fmt: skip
    row, at, within = tile.place(program_id(first_program), width, spread, WARPS, COLUMNS, 1, ACCESS)
    live = row < rows
    inside, dense = live & within, row * width.to(tl.int64) + at
    # In each branch the loads start before any is used, so a call of a few rows waits for memory once.
    value = tl.load(x + row * x_row + at, inside, other=0.0)
    if is_wider(x, flags):
        single = tl.load(singles(residual) + row * residual_row + at, inside, other=0.0)
        if not LEAN:
            w = tile.load_coded(weight, code_at(flags, WEIGHT_DTYPE), at, inside, 1.0)
        u = widen(value) + single
        tl.store(singles(total) + dense, u, inside & given(total))
    else:
        alike = tl.load(residual + row * residual_row + at, inside, other=0.0)
        if not LEAN:
            w = tile.load_coded(weight, code_at(flags, WEIGHT_DTYPE), at, inside, 1.0)
        u = rounded(widen(value) + widen(alike), total)
        tile.store(total + dense, u, inside & given(total))
    n, _ = tile.normalised(u, inside, (no_moments(), row, live, spread, share, COLUMNS), eps, flags)
    if LEAN:
        w = tile.load_coded(weight, code_at(flags, WEIGHT_DTYPE), at, within, 1.0)
    tile.store(out + dense, tile.affine(n, w, bias, at, inside, flags), inside)
