"""The convolution's states at the ends of packed sequences: the public function, its launches and its CPU path."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..runtime.device import device_of
from ..runtime.gradients import Formula, NoBackward
from ..runtime.launcher import launch
from ..runtime.operation import Operation
from ..runtime.signature import Signature, SymInt
from ..runtime.tensors import DTYPE_NAMES, ceil_div, check_integers, check_rank, checked_device, checked_integer, words
from ..runtime.torch_compat import Tensors
from . import routes
from .passes import select
from .validation import MAX_DIM, MAX_ELEMENTS, MAX_TOKENS


class Call(NamedTuple):
    x: torch.Tensor
    offsets: torch.Tensor
    state_len: SymInt


class BackwardCall(NamedTuple):
    d_states: torch.Tensor
    offsets: torch.Tensor
    length: SymInt


def causal_conv1d_varlen_states(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    """The last tokens of each sequence of a packed row, from which `causal_conv1d_update` continues it.

    Args:
        x: (tokens, dim), the convolution's input, in float32, bfloat16 or float16.
        cu_seqlens: (sequences + 1,) offsets. Each counts as the largest so far, and is clamped to the row.
        state_len: how many tokens to take.

    Returns:
        (sequences, dim, state_len), with x's dtype and the channels side by side. The newest token is last, and zeros
        come before a sequence that is shorter.
    """
    device = checked_device("x", x)
    check_rank("x", x, 2, "(tokens, dim)")
    check_integers("cu_seqlens", cu_seqlens, device)
    if cu_seqlens.dim() != 1 or not cu_seqlens.shape[0]:
        raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}, but must be (sequences + 1,)")
    state_len = checked_integer("state_len", state_len, 0, MAX_TOKENS)
    for name, tokens in (("x", x.shape[0]), ("cu_seqlens, with state_len,", (cu_seqlens.shape[0] - 1) * state_len)):
        if tokens > MAX_TOKENS or x.shape[1] > MAX_DIM or tokens * x.shape[1] > MAX_ELEMENTS:
            raise ValueError(
                f"{name} makes {tokens} tokens of {x.shape[1]} channels, but the limits are 2**30 tokens, "
                "2**20 channels and 2**36 elements; split the call"
            )
    states: torch.Tensor = _varlen_states(Call(x, cu_seqlens, state_len))
    return states.mT


def _shape(call: Call) -> tuple[int, int, int]:
    return call.offsets.shape[0] - 1, call.state_len, call.x.shape[1]


def _forward(call: Call) -> torch.Tensor:
    states = torch.empty(size=_shape(call), dtype=call.x.dtype, device=call.x.device)
    _copy(routes.GATHER, call.x, states, call.offsets)
    return states


def _backward(call: BackwardCall) -> torch.Tensor:
    d_states = call.d_states
    dx = torch.empty(size=(call.length, d_states.shape[2]), dtype=d_states.dtype, device=d_states.device).zero_()
    _copy(routes.SCATTER, dx, d_states, call.offsets)
    return dx


def _copy(slot: str, tokens: torch.Tensor, states: torch.Tensor, offsets: torch.Tensor) -> None:
    (sequences, state_len, dim), device = states.shape, device_of(tokens.device)
    route = select(device, slot, dtype=DTYPE_NAMES[tokens.dtype])
    offsets = offsets.contiguous() if sequences < routes.OFFSETS else offsets.cummax(0).values
    values = route.bind(
        tokens=(tokens.data_ptr(), *tokens.stride()), states=(states.data_ptr(), *states.stride()), offsets=offsets,
        words=words(offsets), length=len(tokens), dim=dim, state_len=state_len,
        is_backward=int(slot == routes.SCATTER),
    )  # fmt: skip
    launch(route, device, (sequences * state_len * ceil_div(dim, route.tile["channels"]), 1, 1), values)


def _on_cpu(call: Call) -> torch.Tensor:
    x, offsets, state_len = call
    if not x.shape[0]:
        return x.sum(0).expand(_shape(call)).contiguous()  # zeros that autograd can follow
    bounds = offsets.long().clamp(0, x.shape[0]).cummax(0).values[:, None]
    tokens = bounds[1:] + torch.arange(-state_len, 0, device=x.device)
    return torch.where((tokens >= bounds[:-1])[..., None], x[tokens.clamp(min=0)], 0.0).contiguous()


class _Scatter(Formula):
    """Saves only the offsets, so that a prefill's states do not keep its inputs alive."""

    def save(self, ctx: Any, call: Call, results: Any) -> None:
        ctx.save_for_backward(call.offsets)
        ctx.length = call.x.shape[0]

    def differentiate(self, ctx: Any, gradients: Any) -> Tensors:
        return [_varlen_states_backward(BackwardCall(gradients[0], ctx.saved_tensors[0], ctx.length))]


_SLOTS = "varlen_states", "varlen_states_backward"
_varlen_states = Operation(
    "varlen_states",
    Signature(Call),
    "Tensor",
    fake=lambda call: call.x.new_empty(_shape(call)),
    gpu=_forward,
    cpu=_on_cpu,
    cpu_is_traced=True,
    gradient=_Scatter(),
    slots=_SLOTS,
)
_varlen_states_backward = Operation(
    "varlen_states_backward",
    Signature(BackwardCall),
    "Tensor",
    fake=lambda call: call.d_states.new_empty((call.length, call.d_states.shape[2])),
    gpu=_backward,
    cpu=None,
    gradient=NoBackward("causal_conv1d_varlen_states has no second derivative"),
    slots=_SLOTS,
)
