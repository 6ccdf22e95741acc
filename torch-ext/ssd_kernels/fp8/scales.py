"""Which values share a scale. That is read from the shape of the scales, whatever their strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..runtime.tensors import ceil_div
from .call import BLOCKS, scale_shape


class Sharing(NamedTuple):
    """The rows and the terms of a block. 0 is the whole axis."""

    rows: int
    terms: int


def sharing(values: Sequence[int], scales: Sequence[int]) -> Sharing | None:
    """Of tensors with these shapes, or None if they do not fit. Where two blocks would fit, they mean the same."""
    if len(scales) <= 1:
        return Sharing(0, 0) if not scales or scales[0] == 1 else None
    for block, (rows, terms) in BLOCKS.items():
        if tuple(scales) == scale_shape(values, block):
            return Sharing(0 if scales[-2] == 1 else rows, 0 if scales[-1] == 1 else terms)
    return None


def checked_sharing(values: torch.Tensor, scale: torch.Tensor) -> Sharing:
    """Of tensors that have passed the checks."""
    found = sharing(values.shape, scale.shape)
    assert found is not None
    return found


def spread(values: torch.Tensor, scale: torch.Tensor, terms: int) -> torch.Tensor:
    """The scales in float32, one for each row of `values` and each `terms` of its terms."""
    shared, (*stack, rows, width) = checked_sharing(values, scale), values.shape
    scale, blocks = scale.float(), ceil_div(width, terms)
    if shared.rows > 1:
        scale = scale.repeat_interleave(shared.rows, -2)[..., :rows, :]
    if shared.terms > terms:
        scale = scale.repeat_interleave(shared.terms // terms, -1)[..., :blocks]
    return scale.expand(*stack, rows, blocks)
