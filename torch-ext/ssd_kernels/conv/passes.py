"""The launches of each pass, for checked arguments and without autograd.

`forward` and `backward` take tokens and states as (batch, tokens, dim), with any strides. Nothing large is copied.
"""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.device import Device, device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import address, launch
from ..runtime.route import Route
from ..runtime.tensors import DTYPE_NAMES, ceil_div, dense, kind
from . import routes
from .routes import STEPS, VECTOR

select = Selector(routes.ROUTES)

# Segments are as long as leaves this many (segment, channel) pairs, which keeps a large GPU's memory busy.
# Backward, they follow the shape alone, since the weight's gradient is added segment by segment.
_FORWARD_WALKS, _VECTOR_SEGMENTS, _OTHER_SEGMENTS = 1 << 19, (8, 32), (8, 64)
_BACKWARD_WALKS, _BACKWARD_SEGMENTS = 5 << 15, (16, 256)

View = tuple[int, int, int, int]  # an address, and the strides of rows, tokens and channels


def view(tensor: torch.Tensor | None) -> View:
    if tensor is None:
        return 0, 0, 0, 0
    (rows, tokens, _), (row, token, channel) = tensor.shape, tensor.stride()
    return tensor.data_ptr(), row * (rows > 1), token * (tokens > 1), channel


def is_aligned(dim: int, *views: View) -> bool:
    """Whether half-precision tensors in these layouts can be read in vectors."""
    counts = dim
    for start, row, token, channel in views:
        counts |= start // 2 | row | token | (channel != 1)
    return counts % VECTOR == 0 or not dim


def flags_of(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, state: torch.Tensor | None, silu: bool
) -> int:
    return (
        kind(x) << routes.X_KIND
        | kind(weight) << routes.WEIGHT_KIND
        | kind(bias) << routes.BIAS_KIND
        | kind(state) << routes.STATE_KIND
        | routes.SILU * silu
    )


def _launch(route: Route, device: Device, dim: int, parts: int, *values: Any) -> None:
    if dim and parts:
        launch(route, device, (ceil_div(dim, route.tile["channels"]) * parts, 1, 1), *values)


def _segment(elements: int, walks: int, limits: tuple[int, int]) -> int:
    return min(max(elements // walks // STEPS * STEPS, limits[0]), limits[1])


def _ages(device: Device, seq_idx: torch.Tensor | None, halo: int) -> torch.Tensor | None:
    if seq_idx is None or not seq_idx.numel():
        return None
    labels, tokens, route = seq_idx.contiguous(), seq_idx.numel(), select(device, routes.AGES)
    ages = torch.empty((tokens,), dtype=torch.int32, device=seq_idx.device)
    values = labels.data_ptr(), ages.data_ptr(), tokens, labels.shape[1], halo, labels.element_size() // 4
    launch(route, device, (ceil_div(tokens, route.tile["tokens"]), 1, 1), *values)
    return ages


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    seq_idx: torch.Tensor | None,
    initial: torch.Tensor | None,
    silu: bool,
    dilation: int = 1,
    return_final: bool = False,
) -> list[torch.Tensor]:
    """`out`, and then the final state if it is asked for. Both are dense."""
    (batch, length, dim), width, device = x.shape, weight.shape[1], device_of(x.device)
    halo, inputs, weight, bias = (width - 1) * dilation, view(x), weight.contiguous(), dense(bias)
    route = select(device, routes.FORWARD, dtype=DTYPE_NAMES[x.dtype], width=width, aligned=is_aligned(dim, inputs))
    out = torch.empty((batch, length, dim), dtype=x.dtype, device=x.device)
    final = torch.empty((batch, halo, dim), dtype=x.dtype, device=x.device) if return_final else None
    ages = _ages(device, seq_idx, halo)
    segment = _segment(
        batch * length * dim, _FORWARD_WALKS, _VECTOR_SEGMENTS if "aligned" in route.admits else _OTHER_SEGMENTS
    )
    segments = max(ceil_div(length, segment * dilation), int(return_final))
    _launch(
        *(route, device, dim, batch * segments * dilation),
        *(*inputs, out.data_ptr(), address(final), *view(initial), address(ages), weight.data_ptr(), address(bias)),
        *(dim, length, width, flags_of(x, weight, bias, initial, silu), dilation, segment, segments),
    )
    return [out] if final is None else [out, final]


def backward(
    d_out: torch.Tensor,
    d_final: torch.Tensor | None,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    seq_idx: torch.Tensor | None,
    initial: torch.Tensor | None,
    silu: bool,
    dilation: int = 1,
    dx: torch.Tensor | None = None,
) -> list[torch.Tensor | None]:
    """The gradients of x, weight, bias and initial. A given `dx` is filled, and must not overlap x or d_out."""

    def empty(like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=like.device)

    (batch, length, dim), width, device = x.shape, weight.shape[1], device_of(x.device)
    halo, weight, bias = (width - 1) * dilation, weight.contiguous(), dense(bias)
    dx, d_weight = empty(x) if dx is None else dx, empty(weight)
    d_bias, d_initial = (None if tensor is None else empty(tensor) for tensor in (bias, initial))
    views = view(x), view(d_out), view(dx)
    route = select(device, routes.BACKWARD, dtype=DTYPE_NAMES[x.dtype], width=width, aligned=is_aligned(dim, *views))
    ages, flags = _ages(device, seq_idx, halo), flags_of(x, weight, bias, initial, silu)
    tokens = [value for strides in views for value in strides]
    common = address(ages), weight.data_ptr(), address(bias), dim, length, width, flags, dilation

    # A walk goes on for three tokens after its segment, and so ends with a whole turn.
    segment = _segment(batch * length * dim, _BACKWARD_WALKS, _BACKWARD_SEGMENTS) - 3
    segments = ceil_div(length, segment * dilation)
    parts = batch * segments * dilation
    shares = torch.empty((parts, width + 1, dim), dtype=torch.float32, device=x.device)
    _launch(route, device, dim, parts, *tokens, shares.data_ptr(), *view(initial), *common, segment, segments)
    if initial is not None or d_final is not None:
        states = *view(initial), *view(d_final), address(d_initial)
        _launch(select(device, routes.STATES), device, dim, batch * 2 * halo, *tokens, *states, *common)
    sums = shares.data_ptr(), d_weight.data_ptr(), address(d_bias), parts, dim, width, flags
    _launch(select(device, routes.FINISH), device, dim, width + (bias is not None), *sums)
    return [dx, d_weight, d_bias, d_initial]
