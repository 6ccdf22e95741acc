"""scale = max(a block's largest |x| / the format's largest, 2^-126), and value = x·(1 / scale), to nearest even.

Each step is correctly rounded, and a maximum has no order, so every GPU and the CPU give the same bits. A program takes
ROWS × COLUMNS of one matrix. A block is one of its rows, or all of them, unless `maxima` holds those of larger blocks.
With 32 COLUMNS, a scale is rounded up to a power of two and stored as its exponent.
"""

import triton
import triton.language as tl

from ..runtime.abi import DTYPE_CODES
from ..runtime.triton_math import await_inputs, code_at, given, program_id, widen
from . import routes

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_FP32, _BF16 = tl.constexpr(DTYPE_CODES["fp32"]), tl.constexpr(DTYPE_CODES["bf16"])
_X_DTYPE, _TO_E5M2 = tl.constexpr(routes.X_DTYPE), tl.constexpr(routes.TO_E5M2)
_BLOCK, _MX_BLOCK = tl.constexpr(routes.BLOCK), tl.constexpr(routes.MX_BLOCK)
_MAGNITUDE, _INFINITY, _NAN, _LEAST = (tl.constexpr(bits) for bits in (0x7FFFFFFF, 0x7F800000, 0x7FC00000, 0x00800000))


@triton.jit
def _read(x: tl.tensor, corner: tl.tensor, offsets: tl.tensor, inside: tl.tensor, code: tl.tensor) -> tl.tensor:
    if code == _FP32:
        value = tl.load(x.to(tl.pointer_type(tl.float32)) + corner + offsets, inside, 0.0)
    else:
        bits = tl.load(x + corner + offsets, inside, 0)
        as_bf16, as_fp16 = widen(bits.to(tl.bfloat16, bitcast=True)), widen(bits.to(tl.float16, bitcast=True))
        value = tl.where(code == _BF16, as_bf16, as_fp16)
    return value


@triton.jit
def _encoded(value: tl.tensor, is_e5m2: tl.tensor) -> tl.tensor:
    """The code of a value in the format's range. Adding a power of two whose last place is the code's rounds it."""
    dropped, least = tl.where(is_e5m2, 21, 20), tl.where(is_e5m2, (127 - 14) << 23, (127 - 6) << 23)
    bits = value.to(tl.int32, bitcast=True)
    exponent = tl.maximum(bits & _INFINITY, least)
    rounder = exponent + (dropped << 23)
    steps = (tl.abs(value) + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    return (steps + ((exponent - least) >> dropped)) | ((bits >> 24) & 0x80)


@triton.jit
def magnitudes(value: tl.tensor) -> tl.tensor:
    """As integers, they keep their order, and NaN is the largest."""
    return value.to(tl.int32, bitcast=True) & _MAGNITUDE


@triton.jit
def scale_of(largest: tl.tensor, is_e5m2: tl.tensor, IS_MX: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Of a block with this largest of `magnitudes`. NATIVE is for bf16 and e4m3."""
    size = largest.to(tl.float32, bitcast=True)
    if NATIVE and not _INTERPRETED:  # this has the division's bits for every bf16, and none of its branches
        guess = size * (1 / 448)
        scale = tl.fma(tl.fma(guess, -448.0, size), 1 / 448, guess)
    else:
        scale = tl.div_rn(size, tl.where(is_e5m2, 57344.0, 448.0))
    scale = tl.maximum(scale.to(tl.int32, bitcast=True), _LEAST)
    if IS_MX:
        scale = (scale + (_LEAST - 1)) & _INFINITY
    return tl.where(largest < _INFINITY, scale, _NAN).to(tl.float32, bitcast=True)


@triton.jit
def codes_of(value: tl.tensor, scale: tl.tensor, is_e5m2: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE and not _INTERPRETED:  # the interpreter's own cast does not round ties to even
        # One step of Newton's method rounds correctly, since a scale and its reciprocal are both normal.
        guess = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [scale], tl.float32, True, 1)
        value *= tl.fma(tl.fma(-scale, guess, 1.0), guess, guess)
        codes = value.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:
        value *= tl.div_rn(1.0, scale)
        codes = tl.where(scale == scale, _encoded(value, is_e5m2), 0x7F).to(tl.int8)
    return codes


@triton.jit
def quantize(
    x: tl.tensor, x_step: tl.tensor, x_stride: tl.tensor, values: tl.tensor, maxima: tl.tensor,
    scales: tl.tensor, scales_step: tl.tensor, scales_stride: tl.tensor, scales_unit: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, pitch: tl.tensor, row_shift: tl.tensor, flags: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr, NATIVE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(DEPENDENT)
    program, down, across = program_id(first_program), tl.cdiv(rows, ROWS), tl.cdiv(pitch, COLUMNS)
    matrix = (program // across // down).to(tl.int64)
    i, j = program // across % down * ROWS + tl.arange(0, ROWS), program % across * COLUMNS + tl.arange(0, COLUMNS)
    if TRANSPOSED:
        offsets = i[:, None] + j[None, :] * x_stride
    else:
        offsets = i[:, None] * x_stride + j[None, :]
    inside, is_e5m2 = (i[:, None] < rows) & (j[None, :] < columns), flags & _TO_E5M2 != 0
    if NATIVE:
        value = widen(tl.load(x.to(tl.pointer_type(tl.bfloat16)) + matrix * x_step + offsets, inside, 0.0))
    else:
        value = _read(x, matrix * x_step, offsets, inside, code_at(flags, _X_DTYPE))

    largest = tl.max(magnitudes(value), 1)
    at = matrix * scales_step + (i >> row_shift) * scales_stride + program % across * scales_unit
    if ROWS == _BLOCK:
        largest = tl.where(row_shift != 0, tl.max(largest, 0), largest)
    elif given(maxima):
        largest = magnitudes(tl.load(maxima + at, i < rows, 0.0))
    scale = scale_of(largest, is_e5m2, COLUMNS == _MX_BLOCK, NATIVE)
    is_first = (i < rows) & (i >> row_shift << row_shift == i) & ((scales_unit != 0) | (program % across == 0))
    if COLUMNS == _MX_BLOCK:
        tl.store(scales.to(tl.pointer_type(tl.int8)) + at, (magnitudes(scale) >> 23).to(tl.int8), is_first)
    else:
        tl.store(scales + at, scale, is_first)

    places = values + (matrix * rows + i[:, None]) * pitch + j[None, :]
    tl.store(places, codes_of(value, scale[:, None], is_e5m2, NATIVE), (i[:, None] < rows) & (j[None, :] < pitch))
