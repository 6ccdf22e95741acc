"""The paged decode step: its checks, its launch and its CPU path."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch

from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.gradients import Refused
from ..runtime.launcher import launch
from ..runtime.operation import Operation
from ..runtime.signature import Signature
from ..runtime.tensors import (
    DTYPE_NAMES,
    ceil_div,
    check_floats,
    check_rank,
    check_shape,
    check_tensor,
    checked_device,
    dtype_code,
)
from ..state_update import cpu as one_token
from ..state_update.call import Call as UpdateCall
from ..state_update.routes import DTYPE_POSITIONS, SOFTPLUS
from ..state_update.validation import MAX_HEADS, MAX_OFFSET
from . import rounding, routes
from .arguments import NO_GRADIENT, check_list, check_out, check_pool, check_table, count_sequences
from .pieces import Pieces, listed

_select = Selector(routes.ROUTES)


class Call(NamedTuple):
    """As `paged_decode` takes them."""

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
    cu_seqlens: torch.Tensor | None
    accepted: torch.Tensor | None
    destinations: torch.Tensor | None
    seed: torch.Tensor | None
    softplus: bool
    padding: int

    def targets(self) -> torch.Tensor:
        return self.slots if self.destinations is None else self.destinations


def checked(call: Call) -> Call:
    out, state, x, dt, A, B, C, D, z, dt_bias, slots, cu_seqlens, accepted, destinations, seed, _, _ = call
    device = checked_device("x", x)
    check_floats(device, {"dt": dt, "A": A, "B": B, "C": C}, {"D": D, "z": z, "dt_bias": dt_bias})
    check_pool(state, x, B)
    (tokens, heads, dim), groups, dstate = x.shape, B.shape[1], B.shape[2]
    if heads > MAX_HEADS or groups == 0 or heads % groups:
        raise ValueError(f"x has {heads} heads, but needs a multiple of B's {groups} groups, up to {MAX_HEADS}")
    check_shape("B", B, "(tokens, groups, dstate)", (tokens, groups, dstate))
    check_shape("C", C, "that of B", (tokens, groups, dstate))
    check_shape("dt", dt, "(tokens, heads) or that of x", (tokens, heads), (tokens, heads, dim))
    check_shape("A", A, "(heads,) or (heads, headdim, dstate)", (heads,), (heads, dim, dstate))
    for name, tensor in (("D", D), ("dt_bias", dt_bias)):
        if tensor is not None:
            check_shape(name, tensor, "(heads,) or (heads, headdim)", (heads,), (heads, dim))
    if z is not None:
        check_shape("z", z, "that of x", (tokens, heads, dim))
    check_out(out, x)
    for name, tensor in zip(Call._fields, call[:10]):
        _check_reach(name, tensor, 0 if name in ("A", "D", "dt_bias") else 1)

    sequences = count_sequences(cu_seqlens, x)
    check_table("slots", slots, device, sequences)
    if destinations is not None:
        check_table("destinations", destinations, device, sequences)
    if accepted is not None:
        check_list("accepted", accepted, device, sequences)
        check_rank("slots", slots, 2, "(sequences, columns), so that `accepted` can choose a column")
    if seed is not None:
        check_tensor("seed", seed, device)
        check_shape("seed", seed, "one integer, or one for each sequence", (), (1,), (sequences,))
        if seed.dtype != torch.int64 or state.dtype == torch.float32:
            raise ValueError(f"seed is {seed.dtype} and state {state.dtype}, but rounding needs int64 and 16 bits")
    return call


def _strides(tensor: torch.Tensor | None) -> list[int]:
    """0 for an axis that is never stepped along, or that the tensor lacks."""
    steps = [] if tensor is None else [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride())]
    return [*steps, 0, 0, 0]


def _is_in_vectors(tensor: torch.Tensor, vector: int) -> bool:
    *outer, inner = _strides(tensor)[: tensor.dim()]
    is_aligned = not tensor.data_ptr() % 16 and not any(count % vector for count in (*outer, tensor.shape[-1]))
    return inner == 1 and is_aligned and vector * tensor.element_size() <= 16


def _check_reach(name: str, tensor: torch.Tensor | None, first_axis: int) -> None:
    """The kernel steps along the axes from this one on in 32 bits."""
    axes = [] if tensor is None else list(zip(tensor.shape, tensor.stride()))
    if sum((size - 1) * stride for size, stride in axes[first_axis:]) > MAX_OFFSET:
        raise ValueError(f"{name} spreads a token or a slot over more than {MAX_OFFSET} elements; make it contiguous")


def _lead(sm_count: int, programs: int) -> tuple[int, int]:
    """The kernel's `early` and `ahead`, where a piece takes this many programs, of at most 8 KB of state each.

    Each spans about four programs for each SM, which was best on an H200. Sixteen are slower than none.
    """
    return ceil_div(4 * sm_count, programs), 4 * sm_count // programs


def _on_gpu(call: Call) -> torch.Tensor:
    out, state, x, _, _, B, C = call[:7]
    (_, heads, dim, dstate), device = state.shape, device_of(x.device)
    tensors = dict(zip(("out", "state", "x", "dt", "A", "B", "C", "D", "z", "bias"), call[:10]), seed=call.seed)
    strides = {name: _strides(tensor) for name, tensor in tensors.items()}
    vectors = not strides["A"][2] and all(_is_in_vectors(each, 16 // state.element_size()) for each in (state, B, C))
    single = call.cu_seqlens is None and call.accepted is None and call.seed is None
    route = _select(device, routes.DECODE, dtype=DTYPE_NAMES[state.dtype], vectors=vectors, single=single)
    rows = route.tile["rows"]
    team_bits = (max(ceil_div(dstate, route.tile["vector"]), rows) - 1).bit_length()
    flags = SOFTPLUS * call.softplus
    for position, tensor in zip(DTYPE_POSITIONS, call[1:10]):
        flags |= dtype_code(tensor) << position
    pieces = Pieces(state, x, call.slots, call.cu_seqlens, call.padding, call.accepted, call.targets())
    if x.numel():
        grid = ceil_div(dim, rows * (route.tile["lanes"] >> team_bits)), heads, pieces.programs
        early, ahead = _lead(device.sm_count, grid[0] * heads) if strides["state"][2] == dstate else (0, 0)
        values = route.bind(
            **tensors, pieces=pieces, strides=strides, group_factor=2**32 // (heads // B.shape[1]) + 1, dstate=dstate,
            dim=dim, slot_columns=pieces.slot_columns, team_bits=team_bits, flags=flags, early=early, ahead=ahead,
        )  # fmt: skip
        launch(route, device, grid, values)
    return out


def _expanded(tensor: torch.Tensor | None, shape: tuple[int, ...]) -> Any:
    return None if tensor is None else tensor[(..., *[None] * (len(shape) - tensor.dim()))].expand(shape)


def _on_cpu(call: Call) -> torch.Tensor:
    _, state, x, dt, A, B, C, D, z, dt_bias = call[:10]
    dt, A, out = _expanded(dt, x.shape), _expanded(A, state.shape[1:]), x.new_zeros(x.shape)
    D, dt_bias = (_expanded(tensor, x.shape[1:]) for tensor in (D, dt_bias))
    accepted = itertools.repeat(1) if call.accepted is None else call.accepted.tolist()
    seeds = itertools.repeat(None) if call.seed is None else call.seed.expand(len(call.slots)).tolist()
    rows = zip(listed(x, call.cu_seqlens), call.slots.tolist(), call.targets().tolist(), accepted, seeds)
    for piece, sources, targets, column, seed in rows:
        count, sources = piece.stop - piece.start, sources if isinstance(sources, list) else [sources]
        targets = targets if isinstance(targets, list) else [-1] * (count - 1) + [targets]
        slot = sources[min(max(column, 1), len(sources)) - 1]
        if slot < 0 or slot == call.padding:
            continue
        if slot >= len(state) or column > len(sources) or count > len(targets):
            out[piece] = torch.nan
            continue
        own = state[slot]
        for index, target in enumerate(targets[:count]):
            at, wide = slice(piece.start + index, piece.start + index + 1), own[None].to(torch.float32, copy=True)
            gate = None if z is None else z[at]
            token = UpdateCall(wide, x[at], dt[at], A, B[at], C[at], D, gate, dt_bias, None, call.softplus)
            out[at] = one_token.update(token)
            own = wide[0].to(state.dtype) if seed is None else rounding.rounded(wide[0], state.dtype, seed, index)
            if target >= 0 and target != call.padding:
                if target < len(state):
                    state[target] = own
                else:
                    out[at] = torch.nan
    return call.out.copy_(out)


paged_decode = Operation(
    "paged_decode",
    Signature(Call, writes=("out", "state")),
    "()",
    fake=lambda call: call.out,
    gpu=_on_gpu,
    cpu=_on_cpu,
    gradient=Refused(NO_GRADIENT),
    replays=True,
)
