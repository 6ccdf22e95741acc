"""What `override_torch(conv2d=True)` puts in the place of torch's convolution and its backward pass."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.tensors import check_floats, check_shape, checked_integer
from .call import Call
from .op import backward, conv2d
from .validation import checked, checked_pair


def _call(input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Call:
    options = checked_pair("stride", stride, 1), checked_pair("padding", padding, 0) * 2
    dilation, groups = checked_pair("dilation", dilation, 1), checked_integer("groups", groups, 1)
    return checked(Call(input, weight, bias, *options, dilation, groups, False))


def convolution(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> Any:
    """Below `conv2d`, since torch's operator has seen to autocast, gradients and tracing already."""
    stride, padding, dilation, _, _, groups = options
    return conv2d.run(_call(input, weight, bias, stride, padding, dilation, groups))


def convolution_backward(dy: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, *options: Any) -> Any:
    _, stride, padding, dilation, _, _, groups, needed = options
    call = _call(input, weight, None, stride, padding, dilation, groups)
    check_floats(input.device, {"grad_output": dy}, {})
    check_shape("grad_output", dy, "that of the result", call.out_shape())
    if dy.dtype != input.dtype:
        raise ValueError(f"grad_output is {dy.dtype}, but must have the dtype of input, {input.dtype}")
    found = iter(backward.run(call, dy, needed))
    return tuple(next(found) if is_needed else None for is_needed in needed)
