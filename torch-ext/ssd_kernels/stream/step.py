"""Launches the exact decode step, of either family: a thread block for each piece and each 64 channels of a head."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..runtime.launcher import launch
from ..runtime.route import Route
from ..runtime.tensors import words

if TYPE_CHECKING:
    from .advance import Advance


def launch_step(route: Route, call: Advance) -> None:
    problem, (x, B, C, z), (slot_count, owners, _) = call.problem, call.operands, call.pool.marks.shape
    values = route.bind(
        problem=problem, pool=call.pool, x=x, B=B, C=C, z=z, out=call.out, slots=call.slots, pieces=call.pieces,
        slot_words=words(call.slots), slot_count=slot_count, sharers=problem.heads // problem.groups,
        seq_lens=call.seq_lens, seq_len_words=words(call.seq_lens), padding=call.padding,
    )  # fmt: skip
    grid = problem.heads, owners // problem.heads, call.sequences + 2 * (call.pieces is not None)
    launch(route, problem.device, grid, values)
