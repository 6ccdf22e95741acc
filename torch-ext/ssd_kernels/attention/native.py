"""What the two families of CUDA C++ kernels share: the order of their tiles, and the kernels that add their sums."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..common.operands import Operand
from ..runtime.device import Device
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.route import Route
from ..runtime.tape import empty
from ..runtime.tensors import DTYPE_NAMES, ceil_div
from .problem import Sequences
from .routes import ROUTES, SQUAD, TOTALS

LAST_WAVES = 2  # of the last section. The longest causal tile is twice the mean, so it then ends with the others.

_select = Selector(ROUTES)


def order(values: Mapping[str, Any], section: int, resident: int) -> dict[str, int]:
    """The rest of an `Order` of csrc/attention/tile.cuh, for a GPU that runs `resident` tiles at once."""
    tracks, slots = values["tracks"], values["slots"]
    section, before_last = min(max(section, 1), tracks), max(tracks - ceil_div(LAST_WAVES * resident, slots), 0)
    items = values.get("pieces", 1) * tracks * slots
    return {"items": items, "section": section, "last_section": before_last // section * section}


def launch_combine(route: Route, forward: Route, device: Device, sequences: Sequences, **values: Any) -> None:
    rows = sequences.batch * sequences.queries * sequences.heads
    grid = ceil_div(rows, route.tile["rows"]), 1, 1
    launch(route, device, grid, route.bind(sequences=sequences, rows=rows, **values))


@contextlib.contextmanager
def backward_tiles(
    route: Route, device: Device, sequences: Sequences, own: Operand, is_zeroed: bool, values: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The arguments that do not depend on the family. Launch inside the block, after which squads' shares are added."""
    (batch, tokens, heads, _), place = own.shape, values["lse"].device
    squads, size = 1 if values["dv"] is None else ceil_div(sequences.group, SQUAD), values["gradient"].numel()
    shares = {name: empty((squads, size), torch.float32, place) for name in ("gradient", "dv") if squads > 1}
    for share in shares.values() if is_zeroed else ():
        share.zero_()
    tiles = {"tracks": batch * heads * squads, "slots": sequences.slots(tokens, route.tile["rows"])}
    yield {**values, **shares, **tiles, "sequences": sequences, "share_size": size}
    for name, share in shares.items():
        totals = _select(device, TOTALS, dtype=DTYPE_NAMES[values[name].dtype])
        given = totals.bind(shares=share, gradient=values[name], vectors=size // 4, squads=squads)
        launch(totals, device, (ceil_div(size // 4, totals.tile["vectors"]), 1, 1), given)
