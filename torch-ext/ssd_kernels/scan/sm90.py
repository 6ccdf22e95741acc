"""The scan's kernels for Hopper. They read operands by TMA, and a sweep's grid is persistent."""

from __future__ import annotations

import struct
from types import SimpleNamespace
from typing import Any

import torch

from ..common.operands import operand
from ..common.routes import GATED, IN_PLACE, INITIAL_DTYPE, LOOKS_AHEAD, VARLEN_DTYPE, WRAPS
from ..common.tensor_maps import tensor_map
from ..runtime.launcher import MAX_PROGRAMS, launch
from ..runtime.route import Route
from ..runtime.tensors import ceil_div, dtype_code
from .problem import Problem, Sweep
from .routes import CHAINS, LOOKAHEAD, MAX_STATE_TILES
from .sm90_schedule import MAX_CUTS, chains_per_group, chunk_programs, schedule


def launch_sweep(route: Route, problem: Problem, sweep: Sweep, items: int, first_final: int, flags: int) -> None:
    if items > MAX_PROGRAMS:
        raise ValueError(f"the call may have {items} sequences·heads·⌈headdim/64⌉, above {MAX_PROGRAMS}; split it")
    index, initial, final, (slot,) = problem.device.index, sweep.readable_initial(), sweep.final, route.slots
    flags |= dtype_code(initial) << INITIAL_DTYPE | dtype_code(sweep.varlen) << VARLEN_DTYPE
    in_place = initial is not None and (final is initial or sweep.varlen is initial)
    flags |= GATED * (sweep.gate.tensor is not None) | IN_PLACE * in_place
    programs, how, ends = schedule(problem, slot, flags)

    ready = None  # the flags of csrc/scan/sm90/handoff.cuh
    if how & (LOOKS_AHEAD | WRAPS):
        ready = problem.empty(programs, CHAINS, 4, MAX_STATE_TILES, dtype=torch.uint8)
    if ready is not None and how & WRAPS:
        ready.zero_()
    out = operand(sweep.out)
    shared = {
        "problem": problem, "sweep": sweep, "values": tensor_map(index, sweep.values), "out": out, "ready": ready,
        "keys": tensor_map(index, sweep.keys), "cuts": _packed(ends), "initial": initial, "flags": flags | how,
        "chains_per_group": chains_per_group(problem),
    }  # fmt: skip
    if how & LOOKS_AHEAD:
        lookahead, grid = (
            problem.route(LOOKAHEAD[slot]),
            (CHAINS * programs // len(ends), ceil_div(problem.dstate, 64), 1),
        )
        launch(lookahead, problem.device, grid, lookahead.bind(segments=len(ends), **shared))
    values = route.bind(
        queries=tensor_map(index, sweep.queries), gate=tensor_map(index, sweep.gate), out_map=tensor_map(index, out),
        varlen=sweep.varlen, final=final, first_final=first_final, programs=programs, **shared,
    )  # fmt: skip
    problem.launch(route, programs, values)


def _packed(ends: tuple[int, ...]) -> tuple[int, ...]:
    """As signed 64-bit words."""
    return struct.unpack(f"<{MAX_CUTS // 4}q", struct.pack(f"<{MAX_CUTS}H", *ends, *(0,) * (MAX_CUTS - len(ends))))


def _launch_chunks(route: Route, problem: Problem, work: SimpleNamespace, programs: int, **more: Any) -> None:
    maps = {name: tensor_map(problem.device.index, getattr(work, name)) for name in ("x", "dy", "B", "C")}
    problem.launch(route, programs, route.bind(problem=problem, work=work, ready=work.ready, **maps, **more))


def launch_pairs(route: Route, problem: Problem, work: SimpleNamespace, chunks: int) -> None:
    work.ready = problem.empty(chunks + problem.max_spans * problem.groups, 3, 8, dtype=torch.uint8)  # see chunks.cuh
    _launch_chunks(route, problem, work, chunk_programs(problem, work.slices)[0])


def launch_projections(route: Route, problem: Problem, work: SimpleNamespace, chunks: int) -> None:
    index = problem.device.index
    maps = {"d_scores": tensor_map(index, operand(work.d_scores.unsqueeze(2)))}
    for name in ("states", "initial", "d_states", "d_final"):  # to TMA, a state's channels are tokens
        states = getattr(work, name)
        maps[name] = tensor_map(index, operand(None if states is None else states.transpose(1, 2)))
    edges = (work.initial is not None) | (work.d_final is not None) << 1
    _launch_chunks(route, problem, work, chunk_programs(problem, work.slices)[1], edges=edges, **maps)
