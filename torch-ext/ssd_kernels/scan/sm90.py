"""The scan's kernels for Hopper. They read operands by TMA, and a sweep's grid is persistent."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ..common.operands import operand
from ..common.routes import GATED, IN_PLACE, INITIAL_DTYPE, LEAVES_SMS, MAX_SEGMENTS, VARLEN_DTYPE
from ..common.tensor_maps import tensor_map
from ..runtime.launcher import MAX_PROGRAMS
from ..runtime.route import Route
from ..runtime.tensors import ceil_div, dtype_code
from .problem import Problem, Sweep
from .routes import CHAINS, FORWARD, STATES


def _sms_of_states_sweep(problem: Problem, chains: int) -> int:
    """With few chains it runs beside the reverse sweep, on an SM for each chain or each pair. Else this is 0."""
    lists, sms = problem.max_spans * problem.groups, problem.device.sm_count
    pairs = lists and lists * ceil_div(chains // lists, CHAINS)
    return CHAINS * pairs if 6 * pairs <= sms else pairs if 3 * pairs <= sms else 0


def launch_sweep(route: Route, problem: Problem, sweep: Sweep, items: int, first_final: int, flags: int) -> None:
    if items > MAX_PROGRAMS:
        raise ValueError(f"the call may have {items} sequences·heads·⌈headdim/64⌉, above {MAX_PROGRAMS}; split it")
    index, initial, final = problem.device.index, sweep.readable_initial(), sweep.final
    reserved = 0 if FORWARD in route.slots else _sms_of_states_sweep(problem, items)
    sms = reserved if reserved and STATES in route.slots else problem.device.sm_count - reserved
    programs = min(items * MAX_SEGMENTS, sms)
    flags |= LEAVES_SMS * (reserved > 0)
    flags |= dtype_code(initial) << INITIAL_DTYPE | dtype_code(sweep.varlen) << VARLEN_DTYPE
    in_place = initial is not None and (final is initial or sweep.varlen is initial)
    flags |= GATED * (sweep.gate.tensor is not None) | IN_PLACE * in_place
    values = route.bind(
        problem=problem, sweep=sweep, values=tensor_map(index, sweep.values), keys=tensor_map(index, sweep.keys),
        queries=tensor_map(index, sweep.queries), gate=tensor_map(index, sweep.gate),
        out=tensor_map(index, operand(sweep.out)), initial=initial, varlen=sweep.varlen, final=final,
        first_final=first_final, programs=programs, flags=flags,
    )  # fmt: skip
    problem.launch(route, programs, values)


def _launch_chunks(route: Route, problem: Problem, work: SimpleNamespace, items: int, **more: Any) -> None:
    maps = {name: tensor_map(problem.device.index, getattr(work, name)) for name in ("x", "dy", "B", "C")}
    clusters = min(items, problem.device.sm_count // 2)
    problem.launch(route, 2 * clusters, route.bind(problem=problem, work=work, **maps, **more))


def launch_pairs(route: Route, problem: Problem, work: SimpleNamespace, chunks: int) -> None:
    _launch_chunks(route, problem, work, 3 * (chunks + problem.max_spans * problem.groups))


def launch_projections(route: Route, problem: Problem, work: SimpleNamespace, chunks: int) -> None:
    index = problem.device.index
    maps = {"d_scores": tensor_map(index, operand(work.d_scores.unsqueeze(2)))}
    for name in ("states", "initial", "d_states", "d_final"):  # to TMA, a state's channels are tokens
        states = getattr(work, name)
        maps[name] = tensor_map(index, operand(None if states is None else states.transpose(1, 2)))
    edges = (work.initial is not None) | (work.d_final is not None) << 1
    _launch_chunks(route, problem, work, 4 * (chunks + problem.max_spans * problem.groups), edges=edges, **maps)
