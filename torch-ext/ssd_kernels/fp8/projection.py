"""`linear` in FP8, and its gradients. All three products are e4m3, with a scale for each 128 terms of their sums.

    product        a, in blocks of (1, 128)    b
    y = x·wᵀ       x                           w, in blocks of (128, 128)
    dx = dy·w      dy                          wᵀ, in the same blocks
    dw = dyᵀ·x     dyᵀ                         xᵀ, in blocks of (1, 128)

The gradients pass straight through the rounding. No scale spans two rows of x in y or dx, so those ignore the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..gemm import call as gemm
from ..gemm import groups
from ..gemm.op import multiply as multiply_halves
from ..runtime.gradients import Formula
from ..runtime.torch_compat import unsafe_view
from .call import E4M3, Product, Projection, Quantization
from .scales import spread

Quantize = Callable[[Quantization], Sequence[torch.Tensor]]
Multiply = Callable[[Product], torch.Tensor]


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _quantized(quantize: Quantize, x: torch.Tensor, block: str) -> tuple[torch.Tensor, torch.Tensor]:
    call = Quantization(x, block, E4M3)
    values, scales = quantize(call)
    return values, scales.mT if call.is_scale_transposed() else scales


def forward(quantize: Quantize, multiply: Multiply, call: Projection) -> torch.Tensor:
    x, weight, bias, weight_scale, row_counts, dtype = call
    b, b_scale = _quantized(quantize, weight, "squares") if weight_scale is None else (weight, weight_scale)
    a, a_scale = _quantized(quantize, _rows(x), "lines")
    y = multiply(Product(a, b, a_scale, b_scale, bias, None, row_counts, None, dtype))
    return y if x.dim() == 2 else unsafe_view(y, (*x.shape[:-1], y.shape[1]))


class Gradient(Formula):
    """It takes the operators, which a compiler can trace."""

    def __init__(self, quantize: Quantize, multiply: Multiply) -> None:
        self._quantize, self._multiply = quantize, multiply

    def check(self, call: Projection) -> None:
        if call.weight_scale is not None and (call.weight.requires_grad or call.weight_scale.requires_grad):
            raise ValueError(
                "weight or weight_scale requires a gradient, but a weight that is FP8 already cannot be trained; "
                "freeze them, or pass the weight in float32, bfloat16 or float16"
            )

    def save(self, ctx: Any, call: Projection, results: torch.Tensor) -> None:
        x, weight, _, weight_scale, row_counts, _ = call
        ctx.dtypes = x.dtype, weight.dtype
        ctx.save_for_backward(
            x if weight.requires_grad else None, weight if x.requires_grad else None, weight_scale, row_counts
        )

    def differentiate(self, ctx: Any, gradients: Sequence[Any]) -> Sequence[torch.Tensor | None]:
        x, weight, weight_scale, row_counts = ctx.saved_tensors
        dy, (x_dtype, weight_dtype) = _rows(gradients[0]), ctx.dtypes
        dx = dw = None
        if ctx.needs_input_grad[0]:
            if weight_scale is None:
                dx = self._product(dy, weight.mT, "squares", x_dtype, row_counts)
            else:
                dx = _through_stored(dy, weight, weight_scale, row_counts).to(x_dtype)
            dx = dx.view(*gradients[0].shape[:-1], dx.shape[1])
        if ctx.needs_input_grad[1] and row_counts is None:
            dw = self._product(dy.mT, _rows(x).mT, "lines", weight_dtype, None)
        elif ctx.needs_input_grad[1]:  # a block of 128 rows would span groups, so this product is not FP8
            dw = groups.over_groups(groups.Call(dy, x.to(dy.dtype), row_counts, 1.0)).to(weight_dtype)
        return dx, dw, dy.sum(0, dtype=dy.dtype) if ctx.needs_input_grad[2] else None

    def _product(self, left: Any, right: Any, block: str, dtype: torch.dtype, row_counts: Any) -> torch.Tensor:
        (a, a_scale), (b, b_scale) = _quantized(self._quantize, left, "lines"), _quantized(self._quantize, right, block)
        return self._multiply(Product(a, b, a_scale, b_scale, None, None, row_counts, None, dtype))


def _through_stored(dy: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, row_counts: Any) -> torch.Tensor:
    """A stored weight's blocks need not run along N, so it is widened."""
    widened = (weight.float() * spread(weight, scale, 1)).to(dy.dtype)
    options = gemm.Options("nn", "exact", 1.0, 0.0, None, None, "add", dy.dtype)
    return multiply_halves(gemm.Call(dy, widened, None, None, row_counts, None, options))
