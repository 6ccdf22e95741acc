"""The convolution in plain PyTorch, for CPU tensors. It works in float32, on one dense image at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn import functional, grad

from .call import Call, new_result
from .passes import new_gradients


@torch.no_grad()
def forward(call: Call) -> torch.Tensor:
    out, weight = new_result(call, call.out_shape()), _widened(call.weight)
    bias = None if call.bias is None else _widened(call.bias)
    with torch.autocast("cpu", enabled=False):
        for n in range(len(out)):
            out[n] = functional.conv2d(_padded(call, n), weight, bias, call.stride, 0, call.dilation, call.groups)[0]
    return out


@torch.no_grad()
def backward(call: Call, dy: torch.Tensor, needed: Sequence[bool]) -> list[torch.Tensor]:
    dx, d_weight, d_bias = gradients = new_gradients(call, needed)
    weight, options = _widened(call.weight), (call.stride, 0, call.dilation, call.groups)
    (top, left, _, _), (height, width), total = call.padding, call.input.shape[2:], torch.zeros_like(weight)
    with torch.autocast("cpu", enabled=False):
        for n in range(len(dy)):
            image, upstream = _padded(call, n), _widened(dy[n : n + 1])
            if dx is not None:
                whole = grad.conv2d_input(image.shape, weight, upstream, *options)  # type: ignore[no-untyped-call]
                dx[n] = whole[0, :, top : top + height, left : left + width]
            if d_weight is not None:
                total += grad.conv2d_weight(image, weight.shape, upstream, *options)  # type: ignore[no-untyped-call]
        if d_weight is not None:
            d_weight.copy_(total)
        if d_bias is not None:
            d_bias.copy_(_widened(dy).sum((0, 2, 3)))
    return [gradient for gradient in gradients if gradient is not None]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, since torch chooses its algorithm by the strides even of axes that have one element."""
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _padded(call: Call, n: int) -> torch.Tensor:
    top, left, bottom, right = call.padding
    return functional.pad(_widened(call.input[n : n + 1]), (left, right, top, bottom))
