"""What quantisation should give, bit for bit, and a scaled product, in float64 with a bound.

Values are held as their codes, and read through a table that is built from each format's definition.

Let S be the product of the operands' magnitudes, with their scales. A sum's error is at most this share of S:

    a block    Widened values add as in any GEMM, which costs 2·128·2^-24. One of Hopper's FP8 instructions aligns 32
               products and the running sum to the largest, and keeps 13 bits after its first. So each of those, and the
               result, may lose 2^-13 of the largest, which S bounds if subnormal values count as the least normal one.
               A block is four instructions, and so may lose 4·34·2^-13. This does not grow with K.
    the rest   Each block has three roundings to float32, and the epilogue three more.

On Hopper, the 128 truncations of a block go both ways, each by up to 2^-13 of about the block's sum. So
‖error‖/‖reference‖ stays below √(128/3)·2^-13, which is 8e-4, before the result is rounded.
"""

import functools
import math

import torch

from ..gemm import oracle as gemm
from ..trial import Tolerance

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FRACTION_BITS, _BIAS, _FINITE = {"e4m3": 3, "e5m2": 2}, {"e4m3": 7, "e5m2": 15}, {"e4m3": 0x7F, "e5m2": 0x7C}
# The rows and columns that share a scale. 0 is the whole axis.
BLOCKS = {"lines": (1, 128), "squares": (128, 128), "mx": (1, 32), "row": (1, 0), "tensor": (0, 0)}

_BLOCK_ERROR = {"widened": 2 * 128 * 2.0**-24, "fp8": 4 * 34 * 2.0**-13}
_WHOLE = {"widened": 2e-5, "fp8": math.sqrt(128 / 3) * 2.0**-13}
_ROUNDING = {torch.bfloat16: gemm.WHOLE["bf16"], torch.float16: gemm.WHOLE["fp16"], torch.float32: 0.0}
_SAMPLE = 32  # rows and columns below which a norm is noise


@functools.cache
def table(form: str, device: torch.device) -> torch.Tensor:
    """The value of each code."""
    steps, sizes = 1 << _FRACTION_BITS[form], []
    for code in range(_FINITE[form]):
        exponent, fraction = divmod(code, steps)
        sizes.append(math.ldexp(fraction / steps + (exponent > 0), max(exponent, 1) - _BIAS[form]))
    sizes += [math.nan] if form == "e4m3" else [math.inf, math.nan, math.nan, math.nan]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64).to(device)


def encoded(values: torch.Tensor, form: str) -> torch.Tensor:
    """The nearest finite code, and the even one of two. NaN gives 0x7f."""
    sizes, size = table(form, values.device)[: _FINITE[form]], values.double().abs().contiguous()
    middles = (sizes[1:] + sizes[:-1]) / 2
    low, high = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    codes = torch.where(low % 2 == 0, low, high) + 0x80 * values.signbit()
    return torch.where(values.isnan(), 0x7F, codes).to(torch.uint8)


def scale_shape(shape: tuple[int, ...], block: str) -> tuple[int, ...]:
    return *shape[:-2], *(-(-size // side) if side else 1 for size, side in zip(shape[-2:], BLOCKS[block], strict=True))


def spread(scales: torch.Tensor, shape: torch.Size, block: str) -> torch.Tensor:
    """A scale for each value, in float64. MX scales may be given as their exponents."""
    scales = torch.exp2(scales.double() - 127) if scales.dtype == torch.uint8 else scales.double()
    for axis, side in zip((-2, -1), BLOCKS[block], strict=True):
        scales = scales.repeat_interleave(side or shape[axis], axis).narrow(axis, 0, shape[axis])
    return scales


def quantized(x: torch.Tensor, block: str, form: str = "e4m3") -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the float32 scales. A quotient or a product that is rounded from float64 is correctly rounded."""
    (down, across), largest = scale_shape(x.shape, block)[-2:], x.double().abs()
    height, width = (side or size for side, size in zip(BLOCKS[block], x.shape[-2:], strict=True))
    largest = torch.nn.functional.pad(largest, (0, across * width - x.shape[-1], 0, down * height - x.shape[-2]))
    largest = largest.unflatten(-1, (across, width)).amax(-1).unflatten(-2, (down, height)).amax(-2)
    scales = (largest / table(form, x.device)[_FINITE[form] - 1]).float().clamp(min=2.0**-126)
    if block == "mx":
        power = (scales.view(torch.int32) & 0x7F800000).view(torch.float32)
        scales = torch.where(power < scales, 2 * power, power)
    scales = torch.where(largest.isfinite(), scales, torch.nan)
    inverse = (1 / spread(scales, x.shape, block)).float()
    return encoded((x.double() * inverse).float(), form), scales


def dequantized(codes: torch.Tensor, scales: torch.Tensor, block: str, form: str = "e4m3") -> torch.Tensor:
    """[0] holds the values, and [1] their magnitudes as the bound counts them."""
    values, scales = table(form, codes.device)[codes.long()], spread(scales, codes.shape, block)
    sizes = values.abs().clamp(min=2.0 ** (1 - _BIAS[form]))
    return torch.stack((values * scales, sizes * scales.abs()))


def reference(product: gemm.Product, sums: str) -> tuple[torch.Tensor, Tolerance]:
    """Its `a` and `b` come from `dequantized`. `sums` is "fp8" if Hopper's FP8 instructions add them, or "widened"."""
    value, size = (product.a @ product.b.mT).mul_(product.alpha)
    error, size = size.abs() * _BLOCK_ERROR[sums], size.abs()
    for factor, term in ((product.beta, product.out), (1.0, product.bias)):
        if factor and term is not None:
            value, size = value + factor * term.double(), size + (factor * term.double()).abs()
    roundings = 3 * -(-product.a.shape[-1] // 32) + 3
    value, bound = gemm.finished(product, value, error + (size + error) * roundings * 2.0**-24)
    is_linear = product.activation is None and product.clamp is None and product.residual is None
    whole = math.hypot(_WHOLE[sums], _ROUNDING[product.result_dtype])
    return value, Tolerance(bound, whole if is_linear and min(value.shape) >= _SAMPLE else None)
