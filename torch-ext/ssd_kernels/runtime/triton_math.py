"""Device helpers that every operation's Triton kernels share."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to `dtype`, to nearest even. The interpreter's own cast to bf16 truncates."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        rounded = tl.where(value != value, 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """To float32. The interpreter's own cast from bf16 is slow."""
    if _INTERPRETED and value.dtype == tl.bfloat16:
        result = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = value.to(tl.float32)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """accumulator + a·b in float32.

    PRECISION is "native" for half operands on matrix units, "fma" to widen the operands and use exact
    float32 arithmetic, or one of Triton's float32 modes, "tf32" and "tf32x3". The interpreter always
    widens, because its bf16 product is wrong.
    """
    if _INTERPRETED or PRECISION == "fma":
        result = tl.dot(widen(a), widen(b), accumulator, input_precision="ieee")
    elif PRECISION == "native":
        result = tl.dot(a, b, accumulator)
    else:
        result = tl.dot(a, b, accumulator, input_precision=PRECISION)
    return result
