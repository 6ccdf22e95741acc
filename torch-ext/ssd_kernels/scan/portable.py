"""The scan's Triton kernels, for any GPU. They read operands through addresses and strides."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ..common.routes import BLOCK, CHUNK, MAX_SEGMENTS
from ..runtime.route import Route
from .problem import Problem, Sweep
from .routes import TILES

# Programs stride over the work, since only the GPU knows how many spans `seq_idx` marks.
PROGRAMS_PER_SM = 64


def room_for_segments(problem: Problem, sweep: Sweep) -> int:
    """How many programs segments may add up to, or 0 if the sweep is not to be cut.

    A segment reads the first state, which another must not have replaced by then.
    """
    in_place = sweep.initial is not None and sweep.initial is sweep.final
    return 0 if in_place or sweep.out is None or problem.length <= CHUNK else problem.device.sm_count


def launch_sweep(route: Route, problem: Problem, sweep: Sweep, items: int, first_final: int, flags: int) -> None:
    segments = min(max(room_for_segments(problem, sweep) // max(items, 1), 1), MAX_SEGMENTS)
    programs = min(items * segments, problem.device.sm_count * PROGRAMS_PER_SM)
    launch_sweep_on_planes(route, problem, sweep, programs, first_final, flags, sweep[:4], segments=segments)


@contextlib.contextmanager
def float32_states(problem: Problem, sweep: Sweep, first_final: int) -> Iterator[dict[str, Any]]:
    """The arguments for a kernel that has no registers for states in half precision. Launch it inside the block."""
    initial, final, varlen = sweep.readable_initial(), sweep.final, sweep.varlen
    initial = None if initial is None else initial.float()
    last = final if varlen is None else problem.empty_states(problem.final_slots, torch.float32)
    yield {"initial": initial, "final": last, "first_final": first_final * (last is final)}
    if varlen is not None and last is not None:
        varlen.copy_(last)
        if final is not None:
            final.copy_(last[first_final:])


def launch_sweep_on_planes(
    route: Route, problem: Problem, sweep: Sweep, programs: int, first_final: int, flags: int, operands: Sequence[Any],
    **more: int,
) -> None:  # fmt: skip
    """For a kernel that reads the planes of decay_kernel.py.

    `operands` are the values, keys, queries and gate, in the form that the kernel takes.
    """
    with float32_states(problem, sweep, first_final) as states:
        decays = problem.decays(BLOCK)
        values = route.bind(
            problem=problem, sweep=sweep, values=operands[0], keys=operands[1], queries=operands[2], gate=operands[3],
            out=sweep.out, decays=decays, programs=programs, flags=flags, **states, **more,
        )  # fmt: skip
        problem.launch(route, programs, values)


def launch_chunks(route: Route, problem: Problem, work: SimpleNamespace, programs: int) -> None:
    problem.launch(route, programs, route.bind(problem=problem, work=work, x=work.x, dy=work.dy, B=work.B, C=work.C))


def launch_pairs(route: Route, problem: Problem, work: SimpleNamespace, chunks: int) -> None:
    launch_chunks(route, problem, work, chunks * (TILES * (TILES + 1) // 2))


def launch_projections(route: Route, problem: Problem, work: SimpleNamespace, chunks: int) -> None:
    launch_chunks(route, problem, work, chunks * 2 * TILES)
