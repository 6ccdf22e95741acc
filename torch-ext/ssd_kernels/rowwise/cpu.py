"""The row-wise functions in plain PyTorch, for CPU tensors. The kernels' files have the equations.

A row's bits must not depend on its neighbours. So sums go by halves, and no operator is used whose vector and scalar
code round differently, as those of sigmoid, silu and gelu do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from .call import Activation, Combination, Reduction, as_matrix

_BLOCK = 1 << 18  # elements of a reduction that are held in float32 at a time
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def activate(call: Activation) -> torch.Tensor:
    f = _activated(_widened(call.gate), call.activation)
    return (f if call.value is None else f * _widened(call.value)).to(call.gate.dtype)


def activate_backward(call: Activation, dy: torch.Tensor) -> list[torch.Tensor]:
    u, upstream = _widened(call.gate), _widened(dy)
    slope = _slope(u, call.activation)
    if call.value is None:
        return [(upstream * slope).to(dy.dtype)]
    gradients = upstream * _widened(call.value) * slope, upstream * _activated(u, call.activation)
    return [gradient.to(dy.dtype) for gradient in gradients]


def _step(u: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "gelu":
        return (u * math.sqrt(0.5)).erf_().add_(1).mul_(0.5)
    rising = u * (_LINEAR + _CUBIC * u * u) if activation == "gelu_tanh" else u
    return (-rising).exp_().add_(1).reciprocal_()


def _activated(u: torch.Tensor, activation: str) -> torch.Tensor:
    if activation in ("relu", "relu2"):
        positive = torch.where(u < 0, 0.0, u)
        return positive if activation == "relu" else positive * positive
    return _step(u, activation) if activation == "sigmoid" else u * _step(u, activation)


def _slope(u: torch.Tensor, activation: str) -> torch.Tensor:
    if activation in ("relu", "relu2"):
        return torch.where(u <= 0, 0.0, 2 * u if activation == "relu2" else torch.ones_like(u))
    step = _step(u, activation)
    bell = (u * u * -0.5).exp_() / math.sqrt(2 * math.pi) if activation == "gelu" else step * (1 - step)
    if activation == "gelu_tanh":
        bell = bell * _LINEAR + bell * u * u * (3 * _CUBIC)
    return bell if activation == "sigmoid" else step + u * bell


def reduce(call: Reduction) -> torch.Tensor:
    out, width = call.x.new_empty(call.result_shape(), dtype=call.dtype), call.x.shape[-1]
    if not out.numel():
        return out
    for x, tokens, into in _blocks(call, out if call.keeps_width() else out[..., None]):
        if call.kind in ("sum", "mean"):
            into.copy_(_total(x) * call.scale())
            continue
        shifted, weights, total = _exponentials(x, call.scale())
        if tokens is not None:
            chosen = shifted.gather(1, tokens.clamp(0, width - 1))
            found = torch.where(tokens < width, chosen - total.log(), math.nan)
            into.copy_(found.masked_fill_(tokens < 0, 0.0))
        else:
            into.copy_(weights / total if call.kind == "softmax" else shifted - total.log())
    return out


def reduce_backward(call: Reduction, dy: torch.Tensor) -> list[torch.Tensor]:
    out, width = call.x.new_empty(call.x.shape), call.x.shape[-1]
    if not out.numel():
        return [out]
    for x, tokens, into, given in _blocks(call, out, dy if call.keeps_width() else dy[..., None]):
        dx = _widened(given)
        if call.kind not in ("sum", "mean"):
            _, weights, total = _exponentials(x, call.scale())
            p = weights / total
            if tokens is not None:
                dx = torch.where(tokens < width, dx, math.nan) * ((torch.arange(width) == tokens).float() - p)
                dx.masked_fill_(tokens < 0, 0.0)
            else:
                dx = p * (dx - _total(p * dx)) if call.kind == "softmax" else dx - p * _total(dx)
        into.copy_(dx * call.scale())
    return [out]


def _blocks(call: Reduction, *others: torch.Tensor) -> Iterator[tuple[Any, ...]]:
    """Some rows of x in float32, of the tokens as a column or None, and of the others."""
    x, matrices = as_matrix(call.x), [as_matrix(other) for other in others]
    tokens, height = (
        call.tokens if call.tokens is None else call.tokens.reshape(-1, 1).long(),
        _BLOCK // max(x.shape[1], 1) + 1,
    )
    for first in range(0, len(x), height):
        rows = slice(first, first + height)
        yield _widened(x[rows]), None if tokens is None else tokens[rows], *(matrix[rows] for matrix in matrices)


def _exponentials(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    shifted = (x - x.amax(1, keepdim=True)) * scale
    weights = shifted.exp()
    return shifted, weights, _total(weights)


def combine(call: Combination) -> torch.Tensor:
    rows, weights = _uses(call)
    total = torch.zeros((len(rows), call.outputs.shape[1]), dtype=torch.float32, device=rows.device)
    for row, weight in zip(rows.unbind(1), weights.unbind(1)):
        named = (row >= 0) & (row < len(call.outputs))
        total[named] += weight[named, None] * call.outputs[row[named]]
        total[row >= len(call.outputs)] = math.nan
    return total.to(call.outputs.dtype).view(call.result_shape())


def combine_backward(call: Combination, dy: torch.Tensor) -> list[torch.Tensor | None]:
    (rows, weights), outputs = _uses(call), call.outputs
    named = (rows >= 0) & (rows < len(outputs))
    upstream = _widened(as_matrix(dy))[named.nonzero()[:, 0]]
    d_outputs = upstream.new_zeros(outputs.shape).index_add_(0, rows[named], weights[named][:, None] * upstream)
    if call.weights is None:
        return [d_outputs.to(outputs.dtype)]
    d_weights = weights.new_zeros(weights.shape)
    d_weights[named] = _total(upstream * outputs[rows[named]])[:, 0]
    return [d_outputs.to(outputs.dtype), d_weights.to(call.weights.dtype).view(call.weights.shape)]


def _uses(call: Combination) -> tuple[torch.Tensor, torch.Tensor]:
    rows = as_matrix(call.rows).long()
    return rows, torch.ones_like(rows, dtype=torch.float32) if call.weights is None else _widened(
        as_matrix(call.weights)
    )


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().float()


def _total(matrix: torch.Tensor) -> torch.Tensor:
    """Of each row, as a column."""
    while matrix.shape[1] > 1:
        half = -(-matrix.shape[1] // 2)
        matrix, rest = matrix[:, :half].clone(), matrix[:, half:]
        matrix[:, : rest.shape[1]] += rest
    return matrix.sum(1, keepdim=True)
