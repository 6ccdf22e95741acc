"""The product in plain PyTorch, for CPU tensors. It stands below the operator, whose gradients it shares."""

from __future__ import annotations

import itertools

import torch
from torch.nn import functional

from .call import Call, Options
from .operands import check_distinct


def product(call: Call) -> torch.Tensor:
    check_distinct(call.out)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        value = _in_float32(call)
        return value.to(call.options.out_dtype) if call.out is None else call.out.copy_(value)


def _in_float32(call: Call) -> torch.Tensor:
    a, b, bias, residual, row_counts, out, options = call
    a, b = a.mT if options.op == "tn" else a, b.mT if options.op == "nt" else b
    if row_counts is None:
        value = _widened(a) @ _widened(b)
    else:
        sizes = group_sizes(row_counts, len(a))
        value = a.new_empty((len(a), b.shape[2]), dtype=torch.float32)
        for rows, matrix, sums in zip(a.split(sizes), b, value.split(sizes)):
            if len(rows):
                torch.mm(rows.float(), matrix.float(), out=sums)
        if bias is not None and bias.ndim == 2:
            bias = bias.repeat_interleave(row_counts.new_tensor(sizes), 0)
    if bias is not None and bias.ndim == 2 and a.ndim == 3:
        bias = bias[:, None]
    return epilogue(value, bias, residual, out, options)


def epilogue(
    value: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor | None,
    options: Options,
) -> torch.Tensor:
    """Of float32 sums, which it may overwrite."""
    if options.alpha != 1:
        value *= options.alpha
    if out is not None and options.beta:
        value.add_(out, alpha=options.beta)
    if bias is not None:
        value += bias
    if options.activation:
        value = getattr(functional, options.activation)(value)
    if options.clamp:
        value.clamp_(*options.clamp)
    if residual is None:
        return value
    return value.add_(residual) if options.residual_op == "add" else value.mul_(residual)


def _widened(factor: torch.Tensor) -> torch.Tensor:
    """In float32. A matrix that a whole batch shares is converted once."""
    return factor[:1].float().expand_as(factor) if factor.ndim == 3 and not factor.stride(0) else factor.float()


def group_sizes(row_counts: torch.Tensor, m: int) -> list[int]:
    ends = itertools.accumulate(max(count, 0) for count in row_counts[:-1].tolist())
    edges = [0, *(min(end, m) for end in ends), m]
    return [end - start for start, end in zip(edges, edges[1:])]
