"""Attention's kernels for Hopper. They read operands by TMA, and their grids are persistent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..common.operands import Operand
from ..common.tensor_maps import tensor_map
from ..runtime.cuda import NO_MAP, encode_tensor_map
from ..runtime.device import Device
from ..runtime.launcher import launch
from ..runtime.route import Route
from ..runtime.tape import empty
from .native import backward_tiles, launch_combine, order
from .problem import Pages, Sequences, Tiling
from .routes import PAIRS

__all__ = ["launch_backward", "launch_combine", "launch_forward"]

SECTION_BYTES = 16 << 20  # of the operands that a section's tiles stream, which should stay in L2


def _box_map(device: Device, operand: Operand, heads: int, tokens: int) -> bytes:
    """A box is 64 channels of `heads` heads of `tokens` tokens."""
    if 0 in operand.shape:
        return NO_MAP
    strides = 2 * operand.head, 2 * operand.token, 2 * operand.row, 0
    return encode_tensor_map(
        device.index, operand.address, (*operand.shape[::-1], 1), strides, (64, heads, tokens, 1, 1)
    )


def _launch_tiles(route: Route, device: Device, place: torch.device, track_bytes: int, **values: Any) -> None:
    """Whole tiles differ in length, so from the third round on, a thread block takes the next from a counter."""
    values.update(order(values, SECTION_BYTES // max(track_bytes, 1), device.sm_count))
    is_counted = values.get("pieces", 1) == 1 and values["items"] > 2 * device.sm_count
    counter = empty((1,), torch.int32, place).zero_() if is_counted else None
    launch(route, device, (min(values["items"], device.sm_count), 1, 1), route.bind(counter=counter, **values))


def launch_forward(
    route: Route, device: Device, tiling: Tiling, inputs: Sequence[Operand], pages: Pages, **values: Any
) -> None:
    (q, k, v), sequences = inputs, values["sequences"]
    tokens = min(tiling.tokens, sequences.queries)  # TMA is slow to fill rows with zeros
    keys = math.gcd(pages.size, route.tile["keys"]) if pages.words else route.tile["keys"]
    _launch_tiles(
        route, device, values["out"].tensor.device,
        4 * sequences.width * sequences.capacity * tiling.pack // sequences.group,
        q=_box_map(device, q, tiling.pack, tokens), k=_box_map(device, k, 1, keys), v=_box_map(device, v, 1, keys),
        pages=pages, box_keys=keys, box_rows=tiling.pack * tokens, tracks=tiling.tracks, slots=tiling.slots,
        are_read_once=tiling.pack == sequences.group and sequences.mean_queries() <= tiling.tokens, **values,
    )  # fmt: skip


def launch_backward(
    route: Route, device: Device, sequences: Sequences, pairs: Sequence[Operand], is_zeroed: bool, **values: Any
) -> None:
    (batch, _, _, width), (_, others, other_heads, _) = pairs[0].shape, pairs[2].shape
    with backward_tiles(route, device, sequences, pairs[0], is_zeroed, values) as given:
        given.update(zip(PAIRS.split(), (tensor_map(device.index, each) for each in pairs)))
        track_bytes = 4 * width * others * other_heads * batch // given["tracks"]
        _launch_tiles(route, device, values["lse"].device, track_bytes, **given)
