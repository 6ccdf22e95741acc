"""The public streaming cache."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..common.routes import BLOCK
from ..conv.api import causal_conv1d_update
from ..conv.routes import MAX_WIDTH
from ..conv.validation import MAX_DIM
from ..runtime.device import require_gpu
from ..runtime.gradients import refuse_backward
from ..runtime.tensors import check_rank, check_shape, check_tensor, checked_flag, checked_integer
from ..runtime.torch_compat import needs_gradient
from ..scan.validation import checked_limits
from . import cpu
from .advance import offers_step
from .call import Call
from .op import NO_GRADIENT, stream_scan
from .pool import Mark, allocate
from .validation import (
    MAX_SIZE,
    MAX_WINDOW,
    Integers,
    as_list,
    check_tokens,
    checked,
    checked_pieces,
    checked_sizes,
    checked_slots,
    to_device,
)

__all__ = ["MAX_WINDOW", "StreamCache"]


class StreamCache:
    """One Mamba-2 layer's memory of up to `slots` sequences, which take new tokens in any portions.

    Outputs have the bits of one `causal_conv1d_fn` and one `mamba_chunk_scan_combined` over the whole sequence,
    as long as the layer's parameters stay the same. Every slot starts empty.

    Args:
        dtype: of x, B, C and z.
        conv_width: of the convolution's kernel, up to 8, or 0 for a cache without `conv`.
        conv_channels: the default is heads·headdim + 2·groups·dstate.
        window: how far `rewind` can go back, from 0 to 64 tokens.
    """

    def __init__(
        self,
        slots: int,
        heads: int,
        headdim: int,
        groups: int,
        dstate: int,
        *,
        dtype: torch.dtype,
        device: torch.device | str | int,
        conv_width: int = 0,
        conv_channels: int | None = None,
        window: int = 0,
    ) -> None:
        self.slots = checked_integer("slots", slots, 1, MAX_SIZE)
        sizes = checked_sizes(heads, headdim, groups, dstate, window, dtype)
        self.heads, self.headdim, self.groups, self.dstate, self.window, _ = sizes
        self.conv_width = checked_integer("conv_width", conv_width, 0, MAX_WIDTH)
        mixed = self.heads * self.headdim + 2 * self.groups * self.dstate
        channels = mixed if conv_channels is None else conv_channels
        self.conv_channels = checked_integer("conv_channels", channels, 1, MAX_DIM if self.conv_width else MAX_SIZE)
        probe = torch.empty(0, device=device)
        require_gpu("the cache", probe)
        self.dtype, self.device = dtype, probe.device

        history = self.conv_width and self.conv_width - 1 + self.window
        with torch.inference_mode(False):  # or it could be changed only in that mode
            self._pool = allocate(self.slots, sizes, self.device, not probe.is_cuda or offers_step(self.device, sizes))
            inputs = torch.empty((self.slots, history, self.conv_channels), dtype=dtype, device=self.device)
            self._conv_state = inputs.zero_().transpose(1, 2)

    @property
    def _inputs(self) -> torch.Tensor:
        """The convolution's, as (slots, tokens, channels), newest last. Pickling would part a view that was kept."""
        return self._conv_state.transpose(1, 2)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._pool, self._inputs))

    def scan(
        self,
        x: torch.Tensor,
        dt: torch.Tensor,
        A: torch.Tensor,
        B: torch.Tensor,
        C: torch.Tensor,
        slots: Integers,
        cu_seqlens: Integers | None = None,
        *,
        D: torch.Tensor | None = None,
        z: torch.Tensor | None = None,
        dt_bias: torch.Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        max_seqlen: int | None = None,
    ) -> torch.Tensor:
        """Appends tokens, and returns their output. The other arguments are `mamba_chunk_scan_combined`'s.

        Row i of the batch continues `slots[i]`. With `cu_seqlens` there is one row, and piece i of it does.
        A negative slot is skipped, with zero output. `max_seqlen` bounds a piece, so that a packed decode step
        whose offsets are on the GPU can leave out the kernels for long ones.
        """
        options = checked_flag("dt_softplus", dt_softplus), *checked_limits(dt_limit)
        limit = None if max_seqlen is None else checked_integer("max_seqlen", max_seqlen, 1)
        fields: tuple[Any, ...] = *self._pool, x, dt, A, B, C, D, z, dt_bias, slots, cu_seqlens, None, None, None
        fields += limit, *options
        out: torch.Tensor = stream_scan.check_and_call(checked, Call(*fields), self.dstate)
        return out

    def conv(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        slots: Integers,
        cu_seqlens: Integers | None = None,
        *,
        activation: str | None = None,
    ) -> torch.Tensor:
        """The causal convolution of new tokens, (batch, length, channels), cut into pieces as for `scan`."""
        if not self.conv_width:
            raise ValueError("this cache has no convolution; make it with conv_width")
        check_tensor("x", x)
        check_tensor("weight", weight)
        check_tokens(x, self._pool.x)
        check_rank("x", x, 3, "(batch, length, channels)")
        check_shape("x", x, "(batch, length, the cache's conv_channels)", (*x.shape[:2], self.conv_channels))
        check_shape("weight", weight, "the cache's (conv_channels, conv_width)", (self.conv_channels, self.conv_width))
        if needs_gradient((x, weight, bias if isinstance(bias, torch.Tensor) else None)):
            raise ValueError(NO_GRADIENT)
        indices, offsets, _ = checked_pieces(slots, cu_seqlens, self.slots, x)
        out = causal_conv1d_update(
            x.transpose(1, 2), self._conv_state, weight, bias, activation, None, indices, cu_seqlens=offsets
        )
        return out.transpose(1, 2)

    def lengths(self) -> torch.Tensor:
        """How many tokens each slot has scanned, on the device."""
        fields = dict(zip(Mark._fields, self._pool.marks[:, 0, :4].long().unbind(1)))
        return fields["blocks"] * BLOCK + fields["held"]

    def reset(self, slots: Integers | None = None) -> None:
        """Empties these slots, or all."""
        index = None if slots is None else self._index("slots", slots)
        for tensor in (self._pool.headers, self._inputs):
            if index is None:
                tensor.zero_()
            else:
                tensor.index_fill_(0, index, 0)  # an assignment would wait while its 0 is copied to the GPU

    def copy(self, sources: Integers, destinations: Integers) -> None:
        """Each destination becomes what its source was before the call. One source may serve them all."""
        read, written = self._index("sources", sources), self._index("destinations", destinations, distinct=True)
        if len(read) not in (1, len(written)):
            raise ValueError(f"sources has {len(read)} entries, but needs 1, or {len(written)} as destinations has")
        # All are read first, so that running out of memory changes nothing.
        for tensor, values in [(tensor, tensor[read]) for tensor in (*self._pool, self._inputs)]:
            tensor[written] = values

    def rewind(self, slots: Integers, counts: Integers) -> None:
        """Drops each slot's last tokens, back to at most `window` behind the furthest that it has reached.

        One count may serve all the slots. This waits for the device, to check them.
        """
        listed, drops = checked_slots("slots", slots, self.slots, distinct=True), as_list("counts", counts)
        if len(drops) not in (1, len(listed)):
            raise ValueError(f"counts has {len(drops)} entries, but needs 1, or {len(listed)} as slots has")
        drops = drops * len(listed) if len(drops) == 1 else drops
        index = to_device(listed, self.device, "slots")
        for slot, count, fields in zip(listed, drops, self._pool.marks[index, 0, :4].tolist()):
            mark = Mark(*fields)
            most = mark.held - max(mark.reach - self.window, 0)
            if not 0 <= count <= most:
                raise ValueError(
                    f"counts asks slot {slot} for {count} tokens, but it can drop 0 to {most}: "
                    f"it has {mark.blocks * BLOCK + mark.held}, has reached {mark.blocks * BLOCK + mark.reach}, "
                    f"and the cache's window is {self.window}"
                )
        dropped = to_device(drops, self.device, "counts")[:, None]
        # The oldest inputs that this leaves are stale, but no later rewind can bring them within the kernel's width.
        sources = (torch.arange(self._inputs.shape[1], device=self.device) - dropped).clamp_(min=0)
        self._inputs[index] = self._inputs[index[:, None], sources]
        self._pool.marks[index, :, Mark._fields.index("held")] -= dropped.int()

    def state(
        self,
        slots: Integers,
        A: torch.Tensor,
        dt_bias: torch.Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
    ) -> torch.Tensor:
        """The float32 `final_states` of each slot's sequence. This waits for the device."""
        listed = checked_slots("slots", slots, self.slots)
        parameters = {"A": A, "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
        shape = (len(listed), self.heads, self.headdim, self.dstate)
        states = torch.empty(shape, dtype=torch.float32, device=self.device)
        with torch.no_grad():
            for state, slot in zip(states, listed):
                state.copy_(cpu.last_state(self._pool, slot, self.dstate, parameters))
        sources = tuple(tensor for tensor in (A, dt_bias) if isinstance(tensor, torch.Tensor))
        if needs_gradient(sources):
            refuse_backward(states, "StreamCache.state has no gradient; use mamba_chunk_scan_combined", sources)
        return states

    def _index(self, name: str, slots: Integers, distinct: bool = False) -> torch.Tensor:
        return to_device(checked_slots(name, slots, self.slots, distinct=distinct), self.device, name)
