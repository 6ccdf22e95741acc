"""The checked arguments of a convolution, and the form of its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..runtime.tape import empty


class Call(NamedTuple):
    """`padding` is (top, left, bottom, right). `channels_last` is the layout of the result and of the gradients."""

    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    channels_last: bool

    def room(self, axis: int) -> int:
        """How far the kernel can move inside the padded input, along the height (0) or the width (1)."""
        padded = self.input.shape[2 + axis] + self.padding[axis] + self.padding[2 + axis]
        return padded - 1 - (self.weight.shape[2 + axis] - 1) * self.dilation[axis]

    def out_shape(self) -> tuple[int, int, int, int]:
        height, width = self.room(0) // self.stride[0] + 1, self.room(1) // self.stride[1] + 1
        return self.input.shape[0], self.weight.shape[0], height, width


def new_result(call: Call, shape: Sequence[int]) -> torch.Tensor:
    """Autograd forbids changing a view that an operation returns, as an in-place ReLU would. So this is none."""
    dtype, device = call.input.dtype, call.input.device
    if len(shape) != 4 or not call.channels_last:
        return empty(shape, dtype, device)
    return empty((shape[0], shape[2], shape[3], shape[1]), dtype, device).permute(0, 3, 1, 2).detach()
