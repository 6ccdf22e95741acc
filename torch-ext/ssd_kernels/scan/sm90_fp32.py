"""The scan's float32 sweep for Hopper. It reads operands by TMA, and its grid is persistent."""

from __future__ import annotations

from ..common.operands import Operand
from ..common.routes import GATED, MAX_SEGMENTS
from ..common.tensor_maps import tensor_map
from ..runtime.route import Route
from .portable import launch_sweep_on_planes
from .problem import Problem, Sweep


def _map(index: int, operand: Operand) -> bytes:
    """Describes each float as two halves."""
    address, row, token, head, shape, tensor = operand
    return tensor_map(index, Operand(address, 2 * row, 2 * token, 2 * head, (*shape[:3], 2 * shape[3]), tensor))


def launch_sweep(route: Route, problem: Problem, sweep: Sweep, items: int, first_final: int, flags: int) -> None:
    programs = min(items * MAX_SEGMENTS, problem.device.sm_count)
    maps = [_map(problem.device.index, operand) for operand in (sweep.values, sweep.keys, sweep.queries, sweep.gate)]
    flags |= GATED * (sweep.gate.tensor is not None)
    launch_sweep_on_planes(route, problem, sweep, programs, first_final, flags, maps)
