"""A norm whose result leaves as e4m3, with the bits of norm/forward_kernel.py followed by quantize_kernel.py.

One access of a warp is one block of 128 terms, so a block's largest magnitude needs no other warp.
"""

import triton
import triton.language as tl

from ..norm import tile_kernel as tile
from ..norm.forward_kernel import result
from ..norm.tile_kernel import ACCESS
from ..runtime.triton_math import await_inputs, narrow, program_id, widen
from .quantize_kernel import codes_of, magnitudes, scale_of

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _rounded(y: tl.tensor) -> tl.tensor:
    """To bf16 and back, in pairs. Triton would convert one at a time, on the slow unit that SiLU also needs."""
    if _INTERPRETED:
        y = widen(narrow(y, tl.bfloat16))
    else:
        code: tl.constexpr = "{.reg .b32 p; cvt.rn.bf16x2.f32 p, $3, $2; shl.b32 $0, p, 16; and.b32 $1, p, 0xffff0000;}"
        y = tl.inline_asm_elementwise(code, "=r,=r,r,r", [y], tl.float32, True, 2)
    return y


@triton.jit
def _store_scales(places: tl.tensor, scales: tl.tensor, mask: tl.tensor) -> None:
    """These have the tile's shape, and a thread stores the first of each four.

    A store of one scale for each block would first gather them in shared memory, between two barriers.
    """
    if _INTERPRETED:
        tl.store(places, scales, mask)
    else:
        code: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $12, 0; @p st.global.f32 [$4], $8;}"
        operands: tl.constexpr = "=r,=r,=r,=r,l,l,l,l,f,f,f,f,r,r,r,r"
        tl.inline_asm_elementwise(code, operands, [places, scales, mask.to(tl.int32)], tl.int32, False, 4)


@triton.jit
def quantized_norm(
    x: tl.tensor, x_row: tl.tensor, z: tl.tensor, z_row: tl.tensor, values: tl.tensor, scales: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, moments: tl.tensor, pitch: tl.tensor, share: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, spread: tl.tensor, flags: tl.tensor, width: tl.tensor, first_program: tl.tensor,
    WARPS: tl.constexpr, COLUMNS: tl.constexpr, LEAN: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(DEPENDENT)
    row, at, within = tile.place(program_id(first_program), pitch, spread, WARPS, COLUMNS, 1, ACCESS)
    inputs = x, x_row, z, z_row, weight, bias
    y = result(inputs, at, within, (moments, row, row < rows, spread, share, COLUMNS), eps, flags, LEAN)
    y = _rounded(y)

    # The constant mask lets the accesses past COLUMNS compile to nothing.
    is_used = tl.arange(0, y.shape[0])[:, None, None] * ACCESS < COLUMNS
    scale = scale_of(tl.where(is_used, tl.max(magnitudes(y), 2, keep_dims=True), 0), False, False, True)
    inside = (row < rows) & within
    tl.store(values + row.to(tl.int64) * width + at, codes_of(y, scale, False, True), inside)
    _store_scales(scales + row + (at.to(tl.int32) >> 7).to(tl.int64) * rows, scale, inside)
