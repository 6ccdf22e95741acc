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
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.route import Route
from ..runtime.tape import empty
from ..runtime.tensors import DTYPE_NAMES, ceil_div
from .problem import Pages, Sequences, Tiling
from .routes import ROUTES, SQUAD, TOTALS

SECTION_BYTES = 16 << 20  # of the operands that a section's tiles stream, which should stay in L2
LAST_WAVES = 2  # of the last section. The longest causal tile is twice the mean, so it then ends with the others.

_select = Selector(ROUTES)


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
    pieces = values.get("pieces", 1)
    items = pieces * values["tracks"] * values["slots"]
    counter = empty((1,), torch.int32, place).zero_() if pieces == 1 and items > 2 * device.sm_count else None
    section = min(max(SECTION_BYTES // max(track_bytes, 1), 1), values["tracks"])
    before_last = max(values["tracks"] - ceil_div(LAST_WAVES * device.sm_count, values["slots"]), 0)
    values.update(counter=counter, items=items, section=section, last_section=before_last // section * section)
    launch(route, device, (min(items, device.sm_count), 1, 1), route.bind(**values))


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


def launch_combine(route: Route, forward: Route, device: Device, sequences: Sequences, **values: Any) -> None:
    rows = sequences.batch * sequences.queries * sequences.heads
    grid = ceil_div(rows, route.tile["rows"]), 1, 1
    launch(route, device, grid, route.bind(sequences=sequences, rows=rows, **values))


def launch_backward(
    route: Route, device: Device, sequences: Sequences, pairs: Sequence[Operand], is_zeroed: bool, **values: Any
) -> None:
    (batch, tokens, heads, width), (_, others, other_heads, _) = pairs[0].shape, pairs[2].shape
    gradients, place = {name: values[name] for name in ("gradient", "dv")}, values["lse"].device
    squads, size = 1 if values["dv"] is None else ceil_div(sequences.group, SQUAD), values["gradient"].numel()
    for name in gradients if squads > 1 else ():
        shares = empty((squads, size), torch.float32, place)
        values[name] = shares.zero_() if is_zeroed else shares
    maps = (tensor_map(device.index, each) for each in pairs)
    values.update(zip(("own_scored", "own_paired", "other_scored", "other_paired"), maps), share_size=size)
    _launch_tiles(
        route, device, place, 4 * width * others * other_heads // (heads * squads), sequences=sequences,
        tracks=batch * heads * squads, slots=sequences.slots(tokens, route.tile["rows"]), **values,
    )  # fmt: skip
    for name, gradient in gradients.items() if squads > 1 else ():
        totals = _select(device, TOTALS, dtype=DTYPE_NAMES[gradient.dtype])
        given = totals.bind(shares=values[name], gradient=gradient, vectors=size // 4, squads=squads)
        launch(totals, device, (ceil_div(size // 4, totals.tile["vectors"]), 1, 1), given)
