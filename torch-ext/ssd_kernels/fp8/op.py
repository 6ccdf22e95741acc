"""Declares the FP8 operators."""

from __future__ import annotations

import functools

import torch

from ..gemm.operands import check_distinct
from ..norm.call import Call as Norm
from ..runtime.gradients import NoBackward, Refused
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from . import cpu, norm, product, projection, quantization
from .call import Product, Projection, Quantization

_ADVICE = "has no gradient; to train in FP8, use linear(..., precision='fp8'), which has first derivatives only"


def _quantized(call: Quantization) -> list[torch.Tensor]:
    shape, dtype = call.scale_form()
    return [call.x.new_empty(call.x.shape, dtype=call.dtype), call.x.new_empty(shape, dtype=dtype)]


def _product(call: Product) -> torch.Tensor:
    if type(call.out) is torch.Tensor:  # in a dry run, which may have ended before this check
        check_distinct(call.out)
    return call.a.new_empty((call.a.shape[0], call.b.shape[-2]), dtype=call.out_dtype)


quantize = Operation(
    "quantize", Signature(Quantization), "Tensor[]", fake=_quantized, gpu=quantization.quantize, cpu=cpu.quantize,
    gradient=NoBackward(f"quantize {_ADVICE}"), replays=True,
)  # fmt: skip

quantized_rmsnorm = Operation(
    "quantized_rmsnorm", Signature(Norm), "Tensor[]", fake=lambda call: _quantized(norm.as_lines(call.x)),
    gpu=norm.on_gpu, cpu=norm.on_cpu, gradient=NoBackward(f"quantized_rmsnorm {_ADVICE}"),
    slots=("quantized_rmsnorm", "norm", "quantize"),
)  # fmt: skip

_declare = functools.partial(Operation, fake=_product, gpu=product.multiply, cpu=cpu.multiply, slots=("scaled_gemm",))
multiply = _declare(
    "scaled_gemm", Signature(Product, omits=("out",)), "Tensor", gradient=NoBackward(f"scaled_gemm {_ADVICE}"),
    replays=True,
)  # fmt: skip
# This is not replayed, since its steps depend on whether `out` overlaps an input.
multiply_into = _declare(
    "scaled_gemm_into", Signature(Product, writes=("out",)), "()", gradient=Refused(f"scaled_gemm {_ADVICE}")
)

project = Operation(
    "fp8_linear",
    Signature(Projection),
    "Tensor",
    fake=lambda call: call.x.new_empty((*call.x.shape[:-1], call.weight.shape[-2]), dtype=call.dtype),
    gpu=functools.partial(projection.forward, quantization.quantize, product.multiply),
    cpu=functools.partial(projection.forward, cpu.quantize, cpu.multiply),
    gradient=projection.Gradient(quantize, multiply),
    slots=("quantize", "scaled_gemm"),
    replays=True,
)
