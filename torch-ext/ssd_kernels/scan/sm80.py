"""The scan's mma.sync kernels, for NVIDIA GPUs other than Hopper. They read operands through addresses and strides."""

from __future__ import annotations

from types import SimpleNamespace

from ..common.routes import CHUNK, MAX_SEGMENTS
from ..runtime.launcher import MAX_PROGRAMS
from ..runtime.route import Route
from ..runtime.tensors import ceil_div
from .portable import float32_states, launch_chunks, launch_pairs, room_for_segments
from .problem import Problem, Sweep

__all__ = ["launch_pairs", "launch_projections", "launch_sweep"]

# Programs stride over the work. An SM holds one at a time, so even those that find none take their turn.
PROGRAMS_PER_SM = 8


def launch_sweep(route: Route, problem: Problem, sweep: Sweep, items: int, first_final: int, flags: int) -> None:
    """SMs that would be idle take later segments of the sequences, whose first states they compute again."""
    if items > MAX_PROGRAMS:
        raise ValueError(f"the call may have {items} sequences·heads·⌈headdim/64⌉, above {MAX_PROGRAMS}; split it")
    sms, lists = problem.device.sm_count, problem.max_spans * problem.groups
    bunches = lists * ceil_div(items // max(lists, 1), route.tile["chains"])
    room = room_for_segments(problem, sweep)
    programs = min(bunches + min(bunches * (MAX_SEGMENTS - 1), room), sms * PROGRAMS_PER_SM)
    with float32_states(problem, sweep, first_final) as states:
        values = route.bind(
            problem=problem, sweep=sweep, values=sweep.values, keys=sweep.keys, queries=sweep.queries, gate=sweep.gate,
            out=sweep.out, programs=programs, flags=flags, room=room, **states,
        )  # fmt: skip
        problem.launch(route, programs, values)


def launch_projections(route: Route, problem: Problem, work: SimpleNamespace, chunks: int) -> None:
    launch_chunks(route, problem, work, chunks * 2 * (CHUNK // route.tile["rows"]))
