"""The row-wise functions' launches, without autograd."""

from __future__ import annotations

from typing import Any

import torch

from ..common.operands import operand, unpadded
from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.tensors import DTYPE_NAMES, ceil_div, dense, dtype_code, padded, words
from . import routes
from .call import Activation, Combination, Reduction, as_matrix

Matrix = tuple[int, int, Any]  # its address, the stride of its rows, and what keeps it alive

_select = Selector(routes.ROUTES)


def activate(call: Activation) -> torch.Tensor:
    out = _padded_like(call.gate, call.gate.shape)
    _launch_activation("rowwise.activation", call, out=out)
    return unpadded(out, call.gate.shape[-1])


def activate_backward(call: Activation, dy: torch.Tensor) -> list[torch.Tensor]:
    d_gate, d_value = (None if each is None else _padded_like(each, each.shape) for each in call[:2])
    _launch_activation("rowwise_backward.activation", call, dy=dy, d_gate=d_gate, d_value=d_value)
    return [unpadded(each, dy.shape[-1]) for each in (d_gate, d_value) if each is not None]


def _launch_activation(slot: str, call: Activation, **others: torch.Tensor | None) -> None:
    gate, value, activation = call
    if not gate.numel():
        return
    device, rows, pitch = device_of(gate.device), gate.numel() // gate.shape[-1], padded(gate.shape[-1])
    route = _select(device, slot, dtype=DTYPE_NAMES[gate.dtype])
    matrices = {name: _aligned(tensor) for name, tensor in {"gate": gate, "value": value, **others}.items()}
    values = route.bind(**matrices, rows=rows, pitch=pitch, activation=routes.ACTIVATIONS.index(activation))
    launch(route, device, (ceil_div(rows, route.tile["rows"]) * ceil_div(pitch, route.tile["columns"]), 1, 1), values)


def reduce(call: Reduction) -> torch.Tensor:
    out = torch.empty(size=call.result_shape(), dtype=call.dtype, device=call.x.device)
    return _launch_reduction("rowwise.reduction", call, out)


def reduce_backward(call: Reduction, dy: torch.Tensor) -> list[torch.Tensor]:
    dx = torch.empty(size=call.x.shape, dtype=call.x.dtype, device=call.x.device)
    return [_launch_reduction("rowwise_backward.reduction", call, dx, dy=dy if call.keeps_width() else dy[..., None])]


def _launch_reduction(slot: str, call: Reduction, out: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
    if not out.numel():
        return out
    x, tokens = as_matrix(call.x), dense(call.tokens)
    device, (rows, width) = device_of(x.device), x.shape
    route = _select(device, slot, span="narrow" if width <= routes.MAX_NARROW else "wide")
    matrices = {name: _unaligned(tensor) for name, tensor in {"x": x, **others}.items()}
    values = route.bind(
        **matrices, tokens=tokens, out=out, rows=rows, scale=call.scale(), width=width, words=words(tokens),
        kind=routes.KINDS.index("sum" if call.kind == "mean" else call.kind),
        flags=dtype_code(x) << routes.X_DTYPE | dtype_code(others.get("dy", out)) << routes.OUT_DTYPE,
    )  # fmt: skip
    launch(route, device, (ceil_div(rows, route.tile["rows"]), 1, 1), values)
    return out


def combine(call: Combination) -> torch.Tensor:
    outputs, rows, weights = call.outputs, call.rows.contiguous(), dense(call.weights)
    out, device = _padded_like(outputs, call.result_shape()), device_of(outputs.device)
    if out.numel():
        route, source, pitch = _select(device, "rowwise.combination"), _aligned(outputs), out.shape[-1]
        values = route.bind(
            outputs=source, out=_aligned(out), rows=rows, weights=weights, count=len(outputs), words=words(rows),
            pitch=pitch, ranks=rows.shape[-1], flags=_flags(call),
        )  # fmt: skip
        launch(route, device, (out.numel() // pitch * ceil_div(pitch, route.tile["columns"]), 1, 1), values)
    return unpadded(out, outputs.shape[1])


def combine_backward(call: Combination, dy: torch.Tensor) -> list[torch.Tensor | None]:
    outputs, rows, weights = call.outputs, call.rows, dense(call.weights)
    d_outputs, device = _padded_like(outputs, outputs.shape), device_of(outputs.device)
    d_weights = None if weights is None else torch.empty(rows.shape, dtype=weights.dtype, device=rows.device).zero_()
    if outputs.numel():
        named, order = rows.flatten().contiguous().sort(stable=True)
        starts = torch.searchsorted(named, torch.arange(len(outputs) + 1, dtype=rows.dtype, device=rows.device))
        route, source, upstream = _select(device, "rowwise_backward.combination"), _aligned(outputs), _aligned(dy)
        values = route.bind(
            outputs=source, dy=upstream, d_outputs=_aligned(d_outputs), order=order, starts=starts, weights=weights,
            d_weights=d_weights, pitch=d_outputs.shape[1], ranks=rows.shape[-1], flags=_flags(call),
        )  # fmt: skip
        launch(route, device, (len(outputs), 1, 1), values)
    return [unpadded(d_outputs, outputs.shape[1]), d_weights]


def _flags(call: Combination) -> int:
    return dtype_code(call.outputs) << routes.X_DTYPE | dtype_code(call.weights) << routes.WEIGHTS_DTYPE


def _padded_like(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(size=(*shape[:-1], padded(shape[-1])), dtype=like.dtype, device=like.device)


def _aligned(tensor: torch.Tensor | None) -> Matrix:
    """With rows of whole vectors. Another layout is copied, and padded with zeros."""
    found = operand(None if tensor is None else as_matrix(tensor)[None, :, None])
    return found.address, found.token, found.tensor


def _unaligned(tensor: torch.Tensor) -> Matrix:
    matrix = as_matrix(tensor)
    if matrix.stride(1) != 1 and matrix.shape[1] > 1:
        matrix = matrix.contiguous()
    return matrix.data_ptr(), matrix.stride(0), matrix
