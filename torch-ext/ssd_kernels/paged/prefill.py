"""The paged prefill: its checks, its sweeps and its CPU path. prefill_kernels.py describes the spans."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch

from ..common.operands import operand
from ..common.routes import BLOCK
from ..runtime.dispatch import Selector
from ..runtime.gradients import Refused
from ..runtime.launcher import launch
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from ..runtime.tensors import (
    VECTOR,
    ceil_div,
    check_floats,
    check_offsets,
    check_shape,
    checked_device,
    dense,
    dtype_code,
)
from ..scan import validation
from ..scan.api import mamba_chunk_scan_combined
from ..scan.call import Call as ScanCall
from ..scan.op import scan
from ..scan.problem import Problem, Sweep
from ..scan.routes import FORWARD
from ..scan.sweep import run_sweep
from . import routes
from .arguments import NO_GRADIENT, check_list, check_mask, check_out, check_pool, check_table, count_sequences
from .pieces import Pieces, listed
from .results import delivered, destination

_LONG = 1024  # tokens, from which cutting a few sequences into segments repays copying their states
_select = Selector(routes.ROUTES)


class Call(NamedTuple):
    """As `paged_prefill` takes them."""

    out: torch.Tensor
    state: torch.Tensor
    x: torch.Tensor
    dt: torch.Tensor
    A: torch.Tensor
    B: torch.Tensor
    C: torch.Tensor
    D: torch.Tensor | None
    z: torch.Tensor | None
    dt_bias: torch.Tensor | None
    slots: torch.Tensor
    cu_seqlens: torch.Tensor
    has_initial_state: torch.Tensor | None
    checkpoint_positions: torch.Tensor | None
    checkpoint_slots: torch.Tensor | None
    padding: int
    softplus: bool
    dt_min: float
    dt_max: float

    def scan(self, start: int = 0, end: int | None = None) -> ScanCall:
        """Of these tokens as one row, with no states and no boundaries."""
        x, dt, B, C, z = (None if t is None else t[None, start:end] for t in (self.x, self.dt, self.B, self.C, self.z))
        fields: tuple[Any, ...] = x, dt, self.A, B, C, self.D, z, self.dt_bias, None, None, None, *self[-3:]
        return ScanCall(*fields)

    def checkpoints(self) -> tuple[Any, Any]:
        """The positions and the slots, each with an axis of columns, or None."""
        tables = self.checkpoint_positions, self.checkpoint_slots
        positions, slots = (each if each is None or each.dim() == 2 else each[:, None] for each in tables)
        return positions, slots


def checked(call: Call) -> Call:
    device, state = checked_device("x", call.x), call.state
    check_floats(device, {"dt": call.dt, "B": call.B, "C": call.C}, {"z": call.z})
    check_pool(state, call.x, call.B)
    check_shape("dt", call.dt, "(tokens, heads)", tuple(call.x.shape[:2]))
    check_shape("C", call.C, "that of B", tuple(call.B.shape))
    for name, tensor in (("B", call.B), ("C", call.C), ("z", call.z)):
        if tensor is not None and tensor.dtype != call.x.dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but must have x's dtype, {call.x.dtype}")
    if call.z is not None:
        check_shape("z", call.z, "that of x", tuple(call.x.shape))
    check_offsets("cu_seqlens", call.cu_seqlens, device)
    validation.checked(call.scan()._replace(cu_seqlens=call.cu_seqlens))
    if not state[:1].is_contiguous():
        raise ValueError(f"state has strides {state.stride()}, but each of its slots must be contiguous")
    check_out(call.out, call.x)

    sequences = count_sequences(call.cu_seqlens, call.x)
    check_list("slots", call.slots, device, sequences)
    if call.has_initial_state is not None:
        check_mask("has_initial_state", call.has_initial_state, device, sequences)
    positions: Any = call.checkpoint_positions
    targets: Any = call.checkpoint_slots
    if positions is not None or targets is not None:
        check_table("checkpoint_positions", positions, device, sequences)
        check_table("checkpoint_slots", targets, device, sequences)
        check_shape("checkpoint_positions", positions, "that of checkpoint_slots", tuple(targets.shape))
    return call


def _is_direct(problem: Problem, state: torch.Tensor) -> bool:
    """Whether one sweep should take the pool itself. In place, it cannot cut sequences to occupy idle SMs."""
    family, chains = problem.route(FORWARD).family, problem.max_spans * problem.heads * ceil_div(problem.headdim, 64)
    is_aligned = not state.data_ptr() % 16 and not (state.stride(0) | math.prod(state.shape[1:])) % VECTOR
    wants_cuts = family != "portable" and chains < problem.device.sm_count and problem.tokens >= _LONG
    return is_aligned and (state.dtype == torch.float32 or family == "sm90") and not wants_cuts


def _on_gpu(call: Call) -> torch.Tensor:
    if not call.x.numel():
        return call.out
    row, state, sequences = call.scan(), call.state, call.slots.shape[0]
    problem, size = Problem(row), math.prod(state.shape[1:])
    problem.max_spans = sequences
    pieces = Pieces(state, call.x, call.slots, call.cu_seqlens, call.padding, *call.checkpoints())
    columns, given = pieces.target_columns, call.out[None]
    out, direct = destination(problem, given), not columns and _is_direct(problem, state)
    spans = problem.empty(1 + 2 * columns, sequences + 1, 4, dtype=torch.int32)
    moves = problem.empty(2 + columns, sequences, dtype=torch.int32)
    work = [] if direct else [problem.empty_states(sequences, torch.float32) for _ in range(2)]
    operands = operand(row.x), operand(row.B), operand(row.C), operand(row.z)

    route = _select(problem.device, routes.PLAN)
    values = route.bind(
        spans=spans, moves=moves, out=out, has_state=dense(call.has_initial_state), pieces=pieces,
        token_words=math.prod(out.shape[2:]) * out.element_size() // 4, staged=not direct,
    )  # fmt: skip
    problem.launch(route, pieces.programs, values)

    def sweep(table: int, **states: Any) -> None:
        problem.spans = spans[table]
        run_sweep(problem, Sweep(*operands, out=out, **states))

    def move(slots: int, own: torch.Tensor, stores: bool) -> None:
        route = _select(problem.device, routes.MOVE)
        values = route.bind(
            state=state, work=own, slots=moves[slots], state_slot=state.stride(0), size=size, code=dtype_code(state),
            stores=stores,
        )  # fmt: skip
        launch(route, problem.device, (ceil_div(size, route.tile["elements"]), sequences, 1), values)

    if direct:
        last = "final" if state.dtype == torch.float32 else "varlen"
        sweep(0, initial=state, gap=state.stride(0) - size, **{last: state})
    else:
        current, spare = work
        move(0, current, False)
        for column in range(columns):
            sweep(2 * column, initial=current, final=spare)
            current, spare = spare, current
            sweep(2 * column + 1, initial=current, final=spare)
            move(2 + column, spare, True)
        sweep(2 * columns, initial=current, final=spare)
        move(1, spare, True)
    delivered(out, given, problem.headdim)
    return call.out


def _on_cpu(call: Call) -> torch.Tensor:
    state, out = call.state, call.x.new_zeros(call.x.shape)

    def run(start: int, end: int, initial: torch.Tensor | None) -> torch.Tensor:
        x, dt, A, B, C, D, z, dt_bias, _, _, _, softplus, dt_min, dt_max, _, _ = call.scan(start, end)
        options: dict[str, Any] = {"dt_softplus": softplus, "dt_limit": (dt_min, dt_max), "return_final_states": True}
        out[start:end], final = mamba_chunk_scan_combined(x, dt, A, B, C, BLOCK, D, z, dt_bias, initial, **options)
        return final

    has_states = itertools.repeat(True) if call.has_initial_state is None else call.has_initial_state.tolist()
    tables = (itertools.repeat(()) if each is None else each.tolist() for each in call.checkpoints())
    for piece, slot, has_state, *table in zip(
        listed(call.x, call.cu_seqlens), call.slots.tolist(), has_states, *tables
    ):
        checkpoints = [(position, target) for position, target in zip(*table) if target >= 0 and target != call.padding]
        if slot < 0 or slot == call.padding or piece.start == piece.stop:
            continue
        if max([slot, *(target for _, target in checkpoints)]) >= len(state):
            out[piece] = torch.nan
            continue
        current = state[slot][None].to(torch.float32, copy=True) if has_state else None
        cut = reached = piece.start
        for position, target in checkpoints:
            reached = min(max(reached, piece.start + position), piece.stop)
            following = reached - (reached - piece.start) % BLOCK
            current, cut = run(cut, following, current), following
            state[target] = run(cut, reached, current)[0]
        state[slot] = run(cut, piece.stop, current)[0]
    return call.out.copy_(out)


paged_prefill = Operation(
    "paged_prefill",
    Signature(Call, writes=("out", "state")),
    "()",
    fake=lambda call: call.out,
    gpu=_on_gpu,
    cpu=_on_cpu,
    gradient=Refused(NO_GRADIENT),
    built_on=scan,
    replays=True,
)
