"""What a GEMM should give: in float64 with a bound, and in exact float32 bit for bit."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .formats import ROUNDOFF, smallest_subnormal
from .trial import Tolerance

# ‖error‖/‖reference‖. docs/checks.md derives these.
WHOLE = {"bf16": 2.2e-3, "fp16": 2.75e-4, "fp32": 4e-6, "tf32": 1e-3}
_SAMPLE = 32  # rows and columns below which a norm is noise
_TF32_SAMPLE = 7  # and terms, where the error comes from the few operands and not from the many results

# Matrix units drop the low 13 bits of each operand.
_TF32_OPERANDS = 2 * 2.0**-10


@dataclass(frozen=True)
class Product:
    """alpha·a·b + beta·out + bias, with a (M, K) and b (K, N) however the call will store them."""

    a: torch.Tensor
    b: torch.Tensor
    alpha: float = 1.0
    beta: float = 0.0
    out: torch.Tensor | None = None
    bias: torch.Tensor | None = None


def reference(product: Product, precision: str) -> tuple[torch.Tensor, Tolerance]:
    a, b, dtype = product.a.double(), product.b.double(), product.a.dtype
    value = (a @ b).add_(0.0).mul_(product.alpha)  # the sum starts from +0
    size = (a.abs() @ b.abs()).mul_(abs(product.alpha))
    operands = size * _TF32_OPERANDS if precision == "tf32" else 0.0
    for factor, term in ((product.beta, product.out), (1.0, product.bias)):
        if factor and term is not None:
            value.add_(term, alpha=factor)
            size.add_(term.double().abs(), alpha=abs(factor))
    before_rounding = size.mul_(2 * (a.shape[1] + 2) * 2.0**-24).add_(operands)
    rounding = (value.abs() + before_rounding).mul_(ROUNDOFF[dtype]).add_(smallest_subnormal(dtype) / 2)
    sampled = min(value.shape) >= _SAMPLE and (precision != "tf32" or a.shape[1] >= _TF32_SAMPLE)
    return value, Tolerance(rounding.add_(before_rounding), WHOLE[precision] if sampled else None)


def fma(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    """a·b + c for finite float32 values, rounded once.

    The product is exact in float64 but the sum is not, and rounding twice can err. So the sum is rounded to odd:
    when it is inexact, the neighbour with an odd last bit stands for it.
    """
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    part = total - product
    lost = (product - (total - part)) + (addend - part)
    toward_zero = total.view(torch.int64) - (lost * total < 0).long()
    return (toward_zero | (lost != 0).long()).view(torch.float64).float()


def exact_twin(product: Product) -> torch.Tensor:
    """The bits of an exact GEMM, computed on the CPU: one FMA for each k, ascending from +0, then the epilogue."""
    a, b = product.a.cpu(), product.b.cpu()
    value = torch.zeros(a.shape[0], b.shape[1], dtype=torch.float32)
    for k in range(a.shape[1]):
        value = fma(a[:, k, None], b[k], value)
    value = value * torch.tensor(product.alpha, dtype=torch.float32)
    if product.beta and product.out is not None:
        value = fma(torch.tensor(product.beta, dtype=torch.float32), product.out.cpu(), value)
    if product.bias is not None:
        value = value + product.bias.cpu().float()
    return value.to(a.dtype)


def classify(values: torch.Tensor) -> torch.Tensor:
    """0 for NaN. Otherwise 1 for zero, 2 for subnormal, 3 for normal and 4 for infinite, with the value's sign."""
    size = values.double().abs()
    rank = 1 + (size > 0).int() + (size >= torch.finfo(values.dtype).tiny).int() + size.isinf().int()
    return torch.where(values.isnan(), 0, torch.where(values.signbit(), -rank, rank))
