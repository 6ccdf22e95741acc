"""The backward pass. It needs only the forward's inputs, and no launch uses an atomic.

Two sweeps give dx, and the state and its gradient every CHUNK tokens. With those, chunks are independent,
and the kernels that follow add a group's heads in a fixed order.
"""

from __future__ import annotations

from types import SimpleNamespace

import torch

from ..common.operands import Operand, operand, unpadded
from ..common.routes import BLOCK_P, CHUNK, D_PER_CHANNEL
from ..runtime.tensors import ceil_div, dense, padded
from . import routes
from .call import Call
from .checkpoints import from_checkpoints, from_states, with_checkpoints
from .problem import Problem, Sweep
from .routes import TILES
from .sweep import FAMILIES, run_sweep


def backward(call: Call, d_out: torch.Tensor, d_last: torch.Tensor | None) -> list[torch.Tensor]:
    """The gradients of those of x, dt, A, B, C, D, z, dt_bias and initial_states that are given, in that order.

    `d_last` is the gradient of the last state of each row, or of each sequence of `cu_seqlens`.
    """
    x, dt, A, B, C, D, z, dt_bias, initial_states = call[:9]
    if not x.shape[2]:  # B and C still have elements, which no head would write
        return [tensor.new_zeros(tensor.shape) for tensor in call.floats() if tensor is not None]
    problem = Problem(call, per_sequence=d_last is not None and len(d_last) > 1)
    values, keys, queries = operand(x), operand(B), operand(C)
    dy, dz, dD = operand(d_out), None, None
    if z is not None or (D is not None and D.dim() == 2):
        if z is not None:
            dz = problem.empty_like_x()
            run_sweep(problem, Sweep(values, keys, queries, out=dz, initial=initial_states))
        dy, dD = _through_gate(problem, values, dy, z, dz)

    dx = problem.empty_like_x()
    d_initial = None if initial_states is None else problem.empty_states(initial_states.shape[0], torch.float32)
    onward = with_checkpoints(problem, Sweep(values, keys, queries, initial=dense(initial_states)))
    reverse = with_checkpoints(problem, Sweep(dy, queries, keys, out=dx, initial=d_last, final=d_initial))
    run_sweep(problem, reverse, routes.REVERSED)
    run_sweep(problem, onward, routes.STATES)  # may overlap the launch before it, so its tensors are ready before that

    work = SimpleNamespace(x=values, dy=dy, B=keys, C=queries, d_dt=problem.empty(*dt.shape, dtype=dt.dtype))
    work.states, work.states_scale = from_checkpoints(problem, onward)
    work.initial, work.initial_scale = from_states(problem, initial_states)
    work.d_states, work.d_states_scale = from_checkpoints(problem, reverse)
    work.d_final, work.d_final_scale = from_states(problem, d_last)
    _by_chunks(problem, work)
    dA, d_bias, d_skip = _totals(problem, work, A, dt_bias, D if dD is None else None)

    gradients = (
        (x, unpadded(dx, problem.headdim)),
        (dt, work.d_dt),
        (A, dA),
        (B, unpadded(work.dB, problem.dstate)),
        (C, unpadded(work.dC, problem.dstate)),
        (D, d_skip if dD is None else dD),
        (z, None if dz is None else unpadded(dz, problem.headdim)),
        (dt_bias, d_bias),
        (initial_states, d_initial),
    )
    return [gradient.to(of.dtype) for of, gradient in gradients if of is not None and gradient is not None]


def initial_gradient(call: Call, dy: torch.Tensor) -> torch.Tensor:
    """Of each row's initial state, from that of the output before its gate. It takes only the reversed sweep."""
    problem = Problem(call)
    gradient = problem.empty_states(problem.batch, torch.float32)
    reverse = Sweep(operand(dy), operand(call.C), operand(call.B), out=problem.empty_like_x(), final=gradient)
    run_sweep(problem, with_checkpoints(problem, reverse), routes.REVERSED)
    return gradient


def _through_gate(
    problem: Problem, x: Operand, d_out: Operand, z: torch.Tensor | None, y_then_dz: torch.Tensor | None
) -> tuple[Operand, torch.Tensor | None]:
    """The gradient of the output before its gate, and that of D, from the unrounded values."""
    route, chunks, heads = problem.route(routes.GATE), ceil_div(problem.tokens, CHUNK), problem.heads
    shares = None if problem.D is None else problem.empty(chunks, heads, problem.headdim, dtype=torch.float32)
    gate, dy = operand(z), None if z is None else problem.empty_like_x()
    values = route.bind(problem=problem, x=x, d_out=d_out, z=gate, y_then_dz=y_then_dz, dy=dy, d_skip=shares)
    problem.launch(route, chunks * heads * ceil_div(problem.headdim, BLOCK_P), values)
    dD = None if shares is None else shares.sum(0 if problem.flags & D_PER_CHANNEL else (0, 2))
    return d_out if dy is None else operand(dy), dD


def _by_chunks(problem: Problem, work: SimpleNamespace) -> None:
    """`work` holds the kernels' tensors by name. This fills its `d_dt`, and adds `dB`, `dC` and `totals`."""
    tokens, heads, groups = problem.tokens, problem.heads, problem.groups
    chunks, head_parts = ceil_div(tokens, CHUNK), heads * ceil_div(problem.headdim, BLOCK_P)
    pairs, projections = problem.route(routes.PAIRS), problem.route(routes.PROJECTIONS)
    slices = ceil_div(problem.dstate, projections.tile["states"])

    work.decays, work.d_scores = problem.decays(CHUNK), problem.empty(groups, tokens, CHUNK)
    work.self_scores = problem.empty(groups, tokens, dtype=torch.float32)
    work.sums = problem.empty(head_parts, TILES + 2, tokens, dtype=torch.float32)
    work.crossings = problem.empty(2, head_parts, slices, tokens, dtype=torch.float32)
    work.overlaps = problem.empty(
        chunks + (0 if work.initial is None else len(work.initial)), heads, dtype=torch.float32
    )
    work.totals = problem.empty(3, heads, chunks, dtype=torch.float32)
    work.dB, work.dC = (problem.empty(problem.batch, problem.length, groups, padded(problem.dstate)) for _ in "BC")
    work.slices, work.planes, work.ready = slices, len(work.decays), None

    FAMILIES[pairs.family].launch_pairs(pairs, problem, work, chunks * groups)
    FAMILIES[projections.family].launch_projections(projections, problem, work, chunks * groups * slices)
    finish = problem.route(routes.FINISH)
    problem.launch_by_heads(finish, finish.bind(problem=problem, work=work))


def _totals(problem: Problem, work: SimpleNamespace, *parameters: torch.Tensor | None) -> list[torch.Tensor | None]:
    """The gradients of A, dt_bias and a per-head D, which are the `parameters`."""
    route, (_, heads, chunks) = problem.route(routes.TOTALS), work.totals.shape
    dA, d_bias, dD = gradients = [None if of is None else problem.empty(heads, dtype=of.dtype) for of in parameters]
    values = route.bind(work=work, dA=dA, d_bias=d_bias, dD=dD, heads=heads, chunks=chunks, flags=problem.flags)
    problem.launch(route, 3 * heads, values)
    return gradients
