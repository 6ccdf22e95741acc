"""One scan call in the form that the kernels take."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import address, launch
from ..runtime.route import Route
from ..runtime.tensors import DTYPE_NAMES, VECTOR, ceil_div, dense, kind, padded
from . import routes

_select = Selector(routes.ROUTES)


class Operand:
    """A (batch, length, heads or groups, width) tensor whose rows are aligned, whole vectors.

    One that is laid out otherwise is copied, and padded with zeros.
    """

    __slots__ = ("address", "shape", "strides", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        batch, length, heads, width = tensor.shape
        row, token, head, channel = tensor.stride()
        row, token, head = row * (batch > 1), token * (length > 1), head * (heads > 1)
        self.address = tensor.data_ptr()
        if channel != 1 or (row | token | head | width) % VECTOR or self.address % 16:
            copy = torch.empty((batch, length, heads, padded(width)), dtype=tensor.dtype, device=tensor.device)
            copy[..., :width] = tensor
            if width % VECTOR:
                copy[..., width:] = 0
            tensor, self.address = copy, copy.data_ptr()
            row, token, head, _ = copy.stride()
        self.tensor, self.strides = tensor, (row, token, head)
        self.shape = (batch, length, heads, padded(width))


def operand_args(*operands: Operand | None) -> list[int]:
    values: list[int] = []
    for operand in operands:
        values += (0, 0, 0, 0) if operand is None else (operand.address, *operand.strides)
    return values


class Problem:
    """The sizes, step-size parameters and span table that every launch of one call shares."""

    def __init__(
        self,
        x: torch.Tensor,
        dt: torch.Tensor,
        A: torch.Tensor,
        B: torch.Tensor,
        D: torch.Tensor | None,
        dt_bias: torch.Tensor | None,
        initial_states: torch.Tensor | None,
        seq_idx: torch.Tensor | None,
        cu_seqlens: torch.Tensor | None,
        softplus: bool,
        dt_min: float,
        dt_max: float,
        per_sequence: bool,
    ) -> None:
        """`per_sequence`: each sequence of `cu_seqlens` has a slot for its last state, not only the last one."""
        self.batch, self.length, self.heads, self.headdim = x.shape
        _, _, self.groups, self.dstate = B.shape
        self.tokens = self.batch * self.length
        self.dtype, self.torch_device = x.dtype, x.device
        self.device = device_of(self.torch_device)
        self._A, self._bias, self.D = A.contiguous(), dense(dt_bias), dense(D)
        self.step_args = (dt.data_ptr(), self._A.data_ptr(), address(self._bias), *dt.stride(), dt_min, dt_max)
        self.flags = (
            kind(dt) << routes.DT_KIND
            | kind(A) << routes.A_KIND
            | kind(D) << routes.D_KIND
            | kind(dt_bias) << routes.BIAS_KIND
            | routes.SOFTPLUS * softplus
            | routes.D_PER_CHANNEL * (D is not None and D.dim() == 2)
        )
        self.max_spans = self.final_slots = self.batch
        self._spans: torch.Tensor | None = None
        if cu_seqlens is not None:
            sequences = cu_seqlens.shape[0] - 1
            self.max_spans, self.final_slots = sequences + 2, sequences if per_sequence else 1
            initials = 0 if initial_states is None else initial_states.shape[0]
            self._list_spans(routes.SPANS_FROM_OFFSETS, cu_seqlens, sequences, self.length, initials, self.final_slots)
        elif seq_idx is not None and self.tokens:
            self.max_spans = self.tokens
            self._list_spans(routes.SPANS_FROM_LABELS, seq_idx, self.batch, self.length)
        self.follow(self._spans, self.max_spans)

    def follow(self, spans: torch.Tensor | None, max_spans: int) -> None:
        """Work on these spans. For a forward sweep they may leave tokens out."""
        self._spans, self.max_spans = spans, max_spans
        self.shape_args = (address(spans), self.batch, self.length, self.heads, self.groups, self.headdim, self.dstate)

    def _list_spans(self, slot: str, marks: torch.Tensor, *counts: int) -> None:
        marks = marks.contiguous()
        self._spans = self.empty(self.max_spans + 1, 4, dtype=torch.int32)
        self.launch(self.route(slot), 1, marks.data_ptr(), self._spans.data_ptr(), *counts, marks.element_size() // 4)

    def decays(self, period: int) -> torch.Tensor:
        """Step sizes, and running sums of log decays that restart every `period` tokens. See decay_kernel.py."""
        planes = 3 if self.dtype == torch.float32 else 2
        decays = self.empty(planes, self.heads, self.tokens, dtype=torch.float32)
        values = (*self.step_args, decays.data_ptr(), *self.shape_args, planes, period, self.flags)
        self.launch(self.route(routes.DECAY), ceil_div(self.tokens, routes.CHUNK) * self.heads, *values)
        return decays

    def route(self, slot: str) -> Route:
        return _select(self.device, slot, dtype=DTYPE_NAMES[self.dtype], dstate=self.dstate)

    def launch(self, route: Route, programs: int, *values: Any) -> None:
        if programs:
            launch(route, self.device, (programs, 1, 1), *values)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.torch_device)

    def empty_like_x(self) -> torch.Tensor:
        return self.empty(self.batch, self.length, self.heads, padded(self.headdim))

    def empty_states(self, slots: int, dtype: torch.dtype) -> torch.Tensor:
        return self.empty(slots, self.heads, self.headdim, self.dstate, dtype=dtype)


def unpadded(tensor: torch.Tensor, width: int) -> torch.Tensor:
    return tensor if tensor.shape[-1] == width else tensor[..., :width].clone(memory_format=torch.contiguous_format)
