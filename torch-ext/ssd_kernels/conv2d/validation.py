"""Refuses a bad convolution before anything is launched."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.tensors import as_integer, check_floats, check_rank, check_shape, checked_device, padded
from .call import Call

# Kernels count pixels, terms and coordinates in 32 bits, and go a tile beyond the last.
MAX_COUNT, MAX_SIDE = 2**31 - 1024, 2**24


def checked_pair(name: str, value: Any, least: int) -> tuple[int, int]:
    """From one integer, or a sequence of one or two."""
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) in (1, 2):
        first, second = as_integer(values[0]), as_integer(values[-1])
        if first is not None and second is not None and least <= first <= MAX_SIDE and least <= second <= MAX_SIDE:
            return first, second
    raise ValueError(f"{name} is {value!r}, but must be an integer from {least} to {MAX_SIDE}, or a pair of them")


def check_tensors(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    check_floats(checked_device("input", input), {"weight": weight}, {"bias": bias})


def checked(call: Call, is_same: bool = False) -> Call:
    """The call with its layout and, if `is_same`, with the padding that keeps the input's size."""
    input, weight, bias, stride, padding, dilation, groups, _ = call
    check_tensors(input, weight, bias)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != input.dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but must have the dtype of input, {input.dtype}")
    _check_shapes(input, weight, bias, groups)
    if is_same:
        if stride[0] != 1 or stride[1] != 1:
            raise ValueError(f'stride is {stride}, but must be 1 with padding="same"')
        down, across = (weight.shape[2] - 1) * dilation[0], (weight.shape[3] - 1) * dilation[1]
        padding = down // 2, across // 2, down - down // 2, across - across // 2
    call = Call(input, weight, bias, stride, padding, dilation, groups, is_like_nhwc(input) or is_like_nhwc(weight))
    if call.room(0) < 0 or call.room(1) < 0:
        raise ValueError(
            f"weight has a {tuple(weight.shape[2:])} kernel, which with dilation {dilation} does not fit input's "
            f"{tuple(input.shape[2:])} pixels and padding {padding[:2]}"
        )
    _check_limits(call)
    return call


def is_like_nhwc(tensor: torch.Tensor) -> bool:
    """Whether its strides grow from channels to width, height and batch. One that fits both layouts is not."""
    (_, channels, height, width), (n, c, y, x) = tensor.shape, tensor.stride()
    return c > 0 and x >= c * channels and y >= x * width and n >= y * height and y * height != c


def _check_shapes(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, groups: int) -> None:
    check_rank("input", input, 4, "(N, C, H, W) or (C, H, W)")
    check_rank("weight", weight, 4, "(out_channels, C / groups, kernel height, kernel width)")
    for name, sizes in (("input", input.shape[1:]), ("weight", weight.shape)):
        if any(size == 0 for size in sizes):
            raise ValueError(f"{name} has an empty axis among {tuple(sizes)}, but only the batch may be empty")
    if weight.shape[0] % groups:
        raise ValueError(f"groups is {groups}, but must divide weight's {weight.shape[0]} output channels")
    if input.shape[1] != weight.shape[1] * groups:
        raise ValueError(
            f"input has {input.shape[1]} channels, but must have weight's {weight.shape[1]} for each of {groups} groups"
        )
    if bias is not None:
        check_shape("bias", bias, "(out_channels,)", weight.shape[:1])


def _check_limits(call: Call) -> None:
    (count, _, height, width), (outputs, channels, down, across) = call.input.shape, call.weight.shape
    for axis in (0, 1):
        side = call.input.shape[2 + axis] + call.padding[axis] + call.padding[2 + axis]
        if side > MAX_SIDE:
            raise ValueError(f"input has a side of {side} pixels with its padding, but may have at most {MAX_SIDE}")
        if call.stride[axis] * call.dilation[axis] > MAX_SIDE:
            raise ValueError(f"stride is {call.stride}, but times dilation, {call.dilation}, may not exceed {MAX_SIDE}")
    # The pixels of the input, of its unfolded copy and of the result.
    _, _, out_height, out_width = call.out_shape()
    for pixels in (height * width, height * out_width, out_height * out_width):
        if count * pixels > MAX_COUNT:
            raise ValueError(f"input or its result has {count * pixels} pixels, above {MAX_COUNT}; split the batch")
    elements = call.groups * padded(outputs // call.groups) * padded(channels) * down * across
    if elements > MAX_COUNT:
        raise ValueError(f"weight has {elements} elements with each group's channels padded to 8, above {MAX_COUNT}")
