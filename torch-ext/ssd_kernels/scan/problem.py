"""One scan call in the form that the kernels take."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..common import routes as shared
from ..common.operands import ABSENT, Operand
from ..common.spans import list_spans
from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.route import Route
from ..runtime.tape import empty
from ..runtime.tensors import DTYPE_NAMES, ceil_div, dense, dtype_code, padded
from . import routes
from .call import Call

_select = Selector(routes.ROUTES)


class Sweep(NamedTuple):
    """The tensors of a walk along each sequence, which sweep_kernel.py describes.

    `varlen` receives every slot's last state, and `final`, in float32, those of the last slots.
    Either may be `initial`, if no two spans share a slot. With a `gap`, all that are given are one pool, whose slots
    are dense, 16-byte aligned, and that many elements apart. Only the `sm90` family takes one in half precision.
    """

    values: Operand
    keys: Operand
    queries: Operand
    gate: Operand = ABSENT
    out: torch.Tensor | None = None
    initial: torch.Tensor | None = None
    final: torch.Tensor | None = None
    varlen: torch.Tensor | None = None
    checkpoints: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None
    gap: int = 0

    def readable_initial(self) -> torch.Tensor | None:
        return self.initial if self.gap else dense(self.initial)


class Problem:
    """The sizes, step-size parameters and span table that every launch of one call shares."""

    def __init__(self, call: Call, per_sequence: bool = False) -> None:
        """`per_sequence`: each sequence of `cu_seqlens` has a slot for its last state, not only the last one."""
        x, dt, A, B, _, D, _, dt_bias, initial_states, seq_idx, cu_seqlens, softplus, dt_min, dt_max, _, _ = call
        self.batch, self.length, self.heads, self.headdim = x.shape
        _, _, self.groups, self.dstate = B.shape
        self.tokens = self.batch * self.length
        self.dtype, self.torch_device = x.dtype, x.device
        self.device = device_of(self.torch_device)
        self.dt, self.A, self.bias, self.D = dt, A.contiguous(), dense(dt_bias), dense(D)
        (self.dt_row, self.dt_token, self.dt_head), self.dt_min, self.dt_max = dt.stride(), dt_min, dt_max
        self.flags = (
            dtype_code(dt) << shared.DT_DTYPE
            | dtype_code(A) << shared.A_DTYPE
            | dtype_code(D) << shared.D_DTYPE
            | dtype_code(dt_bias) << shared.BIAS_DTYPE
            | shared.SOFTPLUS * softplus
            | shared.D_PER_CHANNEL * (D is not None and D.dim() == 2)
        )
        self.max_spans = self.final_slots = self.batch
        self.spans: torch.Tensor | None = None  # for a forward sweep, they may leave tokens out
        if cu_seqlens is not None:
            sequences = cu_seqlens.shape[0] - 1
            self.max_spans, self.final_slots = sequences + 2, sequences if per_sequence else 1
            initials = 0 if initial_states is None else initial_states.shape[0]
            self.spans = list_spans(
                self.device, shared.SPANS_FROM_OFFSETS, cu_seqlens, self.max_spans,
                sequences=sequences, length=self.length, initials=initials, finals=self.final_slots,
            )  # fmt: skip
        elif seq_idx is not None and self.tokens:
            self.max_spans = self.tokens
            self.spans = list_spans(
                self.device, shared.SPANS_FROM_LABELS, seq_idx, self.tokens, batch=self.batch, length=self.length
            )

    def decays(self, period: int) -> torch.Tensor:
        """Step sizes, and running sums of log decays that restart every `period` tokens. See decay_kernel.py."""
        route, planes = self.route(routes.DECAY), 3 if self.dtype == torch.float32 else 2
        decays = self.empty(planes, self.heads, self.tokens, dtype=torch.float32)
        values = route.bind(problem=self, decays=decays, planes=planes, period=period, flags=self.flags)
        self.launch_by_heads(route, values)
        return decays

    def route(self, slot: str) -> Route:
        return _select(self.device, slot, dtype=DTYPE_NAMES[self.dtype], dstate=self.dstate)

    def launch(self, route: Route, programs: int, values: tuple[Any, ...]) -> None:
        launch(route, self.device, (programs, 1, 1), values)

    def launch_by_heads(self, route: Route, values: tuple[Any, ...]) -> None:
        """A program takes one chunk of the route's number of heads."""
        tiles = ceil_div(self.heads, route.tile.get("heads", 1))
        self.launch(route, ceil_div(self.tokens, shared.CHUNK) * tiles, values)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return empty(shape, dtype or self.dtype, self.torch_device)

    def empty_like_x(self) -> torch.Tensor:
        return self.empty(self.batch, self.length, self.heads, padded(self.headdim))

    def empty_states(self, slots: int, dtype: torch.dtype) -> torch.Tensor:
        return self.empty(slots, self.heads, self.headdim, self.dstate, dtype=dtype)
