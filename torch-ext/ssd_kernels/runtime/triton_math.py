"""Device helpers that every operation's Triton kernels share."""

import triton
import triton.language as tl

from .abi import CODE_BITS, DTYPE_CODES

LOG2_E = tl.constexpr(1.4426950408889634)
_FP32 = tl.constexpr(DTYPE_CODES["fp32"])
_BF16 = tl.constexpr(DTYPE_CODES["bf16"])
_CODE_MASK = tl.constexpr(2**CODE_BITS - 1)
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

    PRECISION is "native" for half operands on tensor cores, "fma" to widen the operands and use exact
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


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """The first act of a dependent kernel. It waits for the kernel ahead, and then lets the next one be launched."""
    if DEPENDENT:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;",
            "=r,~{memory}",
            [],
            tl.int32,
            False,
            1,
        )


@triton.jit
def program_id(first_program: tl.tensor) -> tl.tensor:
    """Along the first axis of a grid that is launched in slices.

    The mask changes no id. It tells the compiler that there is no sign, for which divisions would need more registers.
    """
    return (first_program + tl.program_id(0)) & 0x7FFFFFFF


@triton.jit
def given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def code_at(flags: tl.tensor, POSITION: tl.constexpr) -> tl.tensor:
    return (flags >> POSITION) & _CODE_MASK


@triton.jit
def load_any(pointer: tl.tensor, code: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as float32 from a tensor of the given dtype code. Masked elements, and an absent tensor's, are 0."""
    single = tl.load(pointer.to(tl.pointer_type(tl.float32)) + offsets, mask & (code == _FP32), other=0.0)
    bits = tl.load(pointer + offsets, mask & (code > _FP32), other=0)
    half = tl.where(code == _BF16, widen(bits.to(tl.bfloat16, bitcast=True)), widen(bits.to(tl.float16, bitcast=True)))
    return tl.where(code == _FP32, single, half)


@triton.jit
def store_any(pointer: tl.tensor, code: tl.tensor, offsets: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer.to(tl.pointer_type(tl.float32)) + offsets, value, mask & (code == _FP32))
    as_bf16 = narrow(value, tl.bfloat16).to(tl.int16, bitcast=True)
    as_fp16 = narrow(value, tl.float16).to(tl.int16, bitcast=True)
    tl.store(pointer + offsets, tl.where(code == _BF16, as_bf16, as_fp16), mask & (code > _FP32))


@triton.jit
def load_integers(pointer: tl.tensor, index: tl.tensor, mask: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Load as int64 from a tensor of `words` int32 an element. Masked elements are 0, as are all if `words` is."""
    single = tl.load(pointer + index, mask & (words == 1), other=0)
    double = tl.load(pointer.to(tl.pointer_type(tl.int64)) + index, mask & (words == 2), other=0)
    return single.to(tl.int64) + double


@triton.jit
def sigmoid(value: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(value * -LOG2_E))


@triton.jit
def quick_sigmoid(value: tl.tensor) -> tl.tensor:
    """By a root. A division takes seven instructions, more than a kernel that keeps up with memory can spare."""
    root = tl.rsqrt(1.0 + tl.exp2(value * -LOG2_E))
    return root * root


@triton.jit
def softplus(value: tl.tensor) -> tl.tensor:
    """log(1 + e) would lose a small e, so this sums 2·atanh(e / (2 + e))."""
    e = tl.exp2(tl.abs(value) * -LOG2_E)
    s = e / (2.0 + e)
    series = tl.zeros_like(s)
    for odd in tl.static_range(15, 0, -2):
        series = tl.fma(series, s * s, 2.0 / odd)
    return tl.fma(series, s, tl.where(value > 0, value, 0.0))
