"""Quantisation and the scaled product in plain PyTorch, for CPU tensors."""

from __future__ import annotations

import torch
from torch.nn import functional

from ..gemm import call as gemm
from ..gemm.cpu import epilogue, group_sizes
from ..gemm.operands import check_distinct
from .call import BLOCKS, E8M0, Product, Quantization, scale_shape
from .routes import BLOCK, MX_BLOCK
from .scales import checked_sharing, spread

_LEAST, _EXPONENT = 1 << 23, 0xFF << 23  # of float32's bits


def quantize(call: Quantization) -> list[torch.Tensor]:
    """It has the bits of quantize_kernel.py."""
    x, (*stack, rows, columns) = call.x.detach().float(), call.x.shape
    height, width = (side or max(size, 1) for side, size in zip(BLOCKS[call.block], (rows, columns)))
    down, across = scale_shape((rows, columns), call.block)
    padded = x.new_zeros((*stack, down * height, across * width))
    padded[..., :rows, :columns] = x
    blocks = padded.view(*stack, down, height, across, width)
    largest = blocks.abs().amax((-3, -1), keepdim=True)
    bits = (largest / torch.full_like(largest, torch.finfo(call.dtype).max)).view(torch.int32).clamp(min=_LEAST)
    if call.block == "mx":
        bits = (bits + (_LEAST - 1)) & _EXPONENT
    scales = torch.where(largest.isfinite(), bits.view(torch.float32), torch.nan)
    codes = (blocks * scales.reciprocal()).to(call.dtype).view(torch.uint8).masked_fill_(scales.isnan(), 0x7F)
    values = codes.view(padded.shape)[..., :rows, :columns].clone(memory_format=torch.contiguous_format)
    scales = scales[..., 0, :, 0].mT if call.is_scale_transposed() else scales[..., 0, :, 0]
    scales = scales.clone(memory_format=torch.contiguous_format)
    if call.block == "mx":
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(E8M0)
    return [values.view(call.dtype), scales]


def multiply(call: Product) -> torch.Tensor:
    check_distinct(call.out)
    a, b, bias, row_counts = call.a, call.b, call.bias, call.row_counts
    is_mx = MX_BLOCK in (checked_sharing(a, call.a_scale).terms, checked_sharing(b, call.b_scale).terms)
    terms = MX_BLOCK if is_mx else BLOCK
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        a_scale, b_scale = spread(a, call.a_scale, terms), spread(b, call.b_scale, terms)
        if row_counts is None:
            total = _total(a, b, a_scale, b_scale, terms)
        else:
            sizes = group_sizes(row_counts, len(a))
            total = torch.cat([_total(*each, terms) for each in zip(a.split(sizes), b, a_scale.split(sizes), b_scale)])
            if bias is not None and bias.dim() == 2:
                bias = bias.repeat_interleave(row_counts.new_tensor(sizes), 0)
        options = gemm.Options("nt", "exact", *call[9:], call.out_dtype)
        others = None if bias is None else bias.expand_as(total), call.residual, call.out
        # torch's vector code rounds these steps unlike the code for a tensor's tail, so rows then go one by one.
        is_touchy = call.activation in ("gelu", "silu") or call.beta
        for rows in range(len(total)) if is_touchy else [...]:
            offsets, residual, out = (None if each is None else each[rows].contiguous() for each in others)
            total[rows] = epilogue(total[rows], offsets, residual, out, options)
        return total.to(call.out_dtype) if call.out is None else call.out.copy_(total)


def _total(a: torch.Tensor, b: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor, terms: int) -> torch.Tensor:
    """A block's sum of e4m3 products is exact in float64, so the order that BLAS chooses has no say in its bits."""
    total = a.new_zeros((len(a), len(b)), dtype=torch.float32)
    for block, first in enumerate(range(0, a.shape[1] if len(a) else 0, terms)):
        sums = functional.linear(a[:, first : first + terms].double(), b[:, first : first + terms].double()).float()
        total += sums.mul_(a_scale[:, block, None] * b_scale[:, block])
    return total
