"""Launches a sweep: the walk along each sequence that sweep_kernel.py describes."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.launcher import address
from ..runtime.tensors import ceil_div
from . import routes
from .problem import Operand, Problem, dense, kind, operand_args
from .tensor_maps import takes_maps, tensor_maps

# Triton programs stride over the work too, since only the GPU knows how many spans `seq_idx` marks.
_PROGRAMS_PER_PROCESSOR = 64


def sweep(
    problem: Problem,
    slot: str,
    values: Operand,
    keys: Operand,
    queries: Operand,
    *,
    gate: Operand | None = None,
    out: torch.Tensor | None = None,
    initial: torch.Tensor | None = None,
    final: torch.Tensor | None = None,
    varlen: torch.Tensor | None = None,
    checkpoints: torch.Tensor | None = None,
) -> None:
    """`varlen` receives every slot's last state, and `final`, in float32, those of the last slots."""
    route, initial = problem.route(slot), dense(initial)
    reverse = slot == routes.REVERSED
    items = problem.max_spans * problem.heads * ceil_div(problem.headdim, route.tile["channels"])
    operands: list[Any]
    if takes_maps(route):
        programs = min(items, problem.device.processors)
        operands = [*tensor_maps(problem.device.index, values, keys, queries, gate, out), *problem.step_args]
    else:
        programs = min(items, problem.device.processors * _PROGRAMS_PER_PROCESSOR)
        decays = problem.decays(routes.BLOCK)
        operands = [*operand_args(values, keys, queries, gate), address(out), decays.data_ptr()]
    flags = problem.flags | kind(initial) << routes.INITIAL_KIND | kind(varlen) << routes.VARLEN_KIND
    problem.launch(
        route,
        programs,
        *operands,
        address(problem.D),
        address(initial),
        address(varlen),
        address(final),
        address(checkpoints),
        *problem.shape_args,
        0 if reverse else problem.final_slots - problem.batch,
        programs,
        flags | routes.REVERSE * reverse | routes.GATED * (gate is not None),
    )
