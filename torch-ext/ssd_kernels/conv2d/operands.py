"""Puts images and filters in the one layout that the sums read: (n, y, x, group, channel), in whole vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.tape import empty
from ..runtime.tensors import ceil_div, padded
from .geometry import Axis, Geometry, divisor
from .routes import PACK, ROUTES, VECTOR
from .validation import MAX_COUNT


class Operand(NamedTuple):
    """All pixels lie `pitch` elements apart. `tensor` keeps the memory alive."""

    address: int
    pitch: int
    tensor: torch.Tensor | None


ABSENT = Operand(0, 0, None)
_select = Selector(ROUTES)


def images(tensor: torch.Tensor, groups: int, unfold: Axis | None = None) -> Operand:
    """Of an (N, C, H, W) tensor."""
    (count, channels, height, width), (n, c, y, x) = tensor.shape, tensor.stride()
    channels //= groups
    return _operand(tensor, (count, height, width, groups, channels), (n, y, x, c * channels, c), unfold)


def filters(weight: torch.Tensor, geometry: Geometry) -> Operand:
    """Dense, as (group, output, r, s, channel). A depthwise convolution's are (r, s, output) in both directions."""
    if geometry.depthwise:
        return transposed_filters(weight, geometry)
    (outputs, channels, down, across), (o, c, r, s) = weight.shape, weight.stride()
    unfold = Axis(across, 1, across, across) if geometry.unfolds else None
    return _operand(weight, (outputs, down, across, 1, channels), (o, r, s, 0, c), unfold, is_dense=True)


def transposed_filters(weight: torch.Tensor, geometry: Geometry) -> Operand:
    """Dense, as (group, channel, r, s, output)."""
    (_, channels, down, across), (o, c, r, s), outputs = weight.shape, weight.stride(), geometry.outputs
    shape = geometry.groups, channels, down, across, outputs
    return _operand(weight, shape, (o * outputs, c, r, s, o), None, is_dense=True)


def _operand(
    tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], unfold: Axis | None, is_dense: bool = False
) -> Operand:
    """The tensor itself if it lies so already, or else a copy."""
    (count, height, width, groups, channels), (n, y, x, g, c) = shape, strides
    axis = unfold or Axis(width, width)
    terms, address = axis.taps * channels, tensor.data_ptr()
    pixels = (axis.extent, x * axis.stride), (height, y), (count, n)
    pitch = next((stride for size, stride in pixels if size > 1), groups * terms)
    if (
        _are_nested(((channels, c), (axis.taps, x * axis.hop), (groups, g)), 1)
        and _are_nested(pixels, pitch)
        and groups * terms <= pitch <= (groups * terms if is_dense else MAX_COUNT)
        and not (axis.origin or terms % VECTOR or pitch % VECTOR or address % 16)
        and (axis.extent - 1) * axis.stride + (axis.taps - 1) * axis.hop < width
    ):
        return Operand(address, pitch, tensor)

    device, pitch, rows = device_of(tensor.device), groups * padded(terms), count * height * axis.extent
    route, copy = _select(device, PACK), empty((rows, pitch), tensor.dtype, tensor.device)
    tiles = ceil_div(pitch, route.tile["n"])
    values = route.bind(
        source=(address, *strides), out=copy, rows=divisor(height), columns=divisor(axis.extent), width=width,
        taps=axis.taps, stride=axis.stride, hop=axis.hop, origin=axis.origin, pixels=rows, channels=divisor(channels),
        padded=divisor(padded(terms)), pitch=pitch, tiles=divisor(tiles), itemsize=tensor.element_size(),
    )  # fmt: skip
    launch(route, device, (ceil_div(rows, route.tile["m"]) * tiles, 1, 1), values)
    return Operand(copy.data_ptr(), pitch, copy)


def _are_nested(axes: Sequence[tuple[int, int]], step: int) -> bool:
    """Whether these (size, stride), the fastest first, make one run of elements that lie `step` apart."""
    for size, stride in axes:
        if size > 1 and stride != step:
            return False
        step *= size
    return True
