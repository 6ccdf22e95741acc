"""The norms' launches, without autograd. Callers validate first, and give x, z and dy one shape and dtype."""

from __future__ import annotations

import torch

from ..runtime.device import Device, device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.tensors import DTYPE_NAMES, ceil_div, dtype_code
from . import routes
from .call import Call
from .layout import ABSENT, Matrix, Tiling, deliver, matrix, tiling_of

_select = Selector(routes.ROUTES)


def forward(call: Call, out: torch.Tensor | None = None) -> torch.Tensor:
    """Returns `out`, which may have any strides, or else a new tensor."""
    x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm = call
    shape, dtype, place = x.shape, x.dtype, x.device
    if out is None:
        out = torch.empty(size=shape, dtype=dtype, device=place)
    if 0 in shape:
        return out
    device, tiling = device_of(place), tiling_of(shape, group_size)
    route = _select(device, routes.FORWARD, dtype=DTYPE_NAMES[dtype], span=tiling.span)
    flags = flags_of(weight, bias, z, norm_before_gate, is_rms_norm)
    xs, zs, w, b = matrix(x, tiling), matrix(z, tiling), matrix(weight, tiling), matrix(bias, tiling)
    outs = matrix(out, tiling, True)
    moments = None
    if _needs_moments(tiling, is_rms_norm):
        moments = _moments(routes.MOMENTS, device, tiling, x, (xs, zs, ABSENT, w), eps, flags)
    values = route.bind(tiling=tiling, x=xs, z=zs, out=outs, weight=w, bias=b, moments=moments, eps=eps, flags=flags)
    launch(route, device, tiling.forward_grid, values)
    deliver(outs[2], out, tiling)
    return out


def backward(
    call: Call, dy: torch.Tensor, dz: torch.Tensor | None = None, out: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """The gradients of x, weight, bias and z. `dz` and `out` may have any strides, and `out` gets `forward`'s bits."""
    x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm = call
    dx = torch.empty(size=x.shape, dtype=x.dtype, device=x.device)
    d_weight, d_bias, dz = _like(weight), _like(bias), _like(z) if dz is None else dz
    if not x.numel():
        for gradient in (d_weight, d_bias):
            if gradient is not None:
                gradient.zero_()
        return dx, d_weight, d_bias, dz

    device, tiling = device_of(x.device), tiling_of(x.shape, group_size)
    route = _select(device, routes.BACKWARD, dtype=DTYPE_NAMES[x.dtype], span=tiling.span)
    flags = flags_of(weight, bias, z, norm_before_gate, is_rms_norm)
    xs, zs, dys, w, b = [matrix(tensor, tiling) for tensor in (x, z, dy, weight, bias)]
    dxs, dzs, outs = outputs = [matrix(tensor, tiling, True) for tensor in (dx, dz, out)]
    weight_strips, bias_strips = [
        None if parameter is None else torch.empty((tiling.strips, tiling.width), dtype=torch.float32, device=x.device)
        for parameter in (weight, bias)
    ]
    moments = None
    if _needs_moments(tiling, is_rms_norm):
        moments = _moments(routes.BACKWARD_MOMENTS, device, tiling, x, (xs, zs, dys, w), eps, flags)
    values = route.bind(
        tiling=tiling, x=xs, z=zs, dy=dys, dx=dxs, dz=dzs, out=outs, d_weight=weight_strips, d_bias=bias_strips,
        weight=w, bias=b, moments=moments, eps=eps, flags=flags,
    )  # fmt: skip
    launch(route, device, tiling.backward_grid, values)
    if weight is not None or bias is not None:
        route = _select(device, routes.TOTALS)
        values = route.bind(
            tiling=tiling, weight_strips=weight_strips, bias_strips=bias_strips, d_weight=d_weight, d_bias=d_bias,
            flags=flags,
        )  # fmt: skip
        launch(route, device, (ceil_div(tiling.width, route.tile["columns"]), 1, 1), values)
    for (_, _, copy), tensor in zip(outputs, (dx, dz, out)):
        deliver(copy, tensor, tiling)
    return dx, d_weight, d_bias, dz


def _like(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else torch.empty(size=tensor.shape, dtype=tensor.dtype, device=tensor.device)


def flags_of(
    weight: torch.Tensor | None, bias: torch.Tensor | None, z: torch.Tensor | None, gate_last: bool, is_rms_norm: bool
) -> int:
    gate = 0 if z is None else routes.GATE_LAST if gate_last else routes.GATE_FIRST
    codes = dtype_code(weight) << routes.WEIGHT_DTYPE | dtype_code(bias) << routes.BIAS_DTYPE
    return codes | gate | (0 if is_rms_norm else routes.CENTRED)


def _needs_moments(tiling: Tiling, is_rms_norm: bool) -> bool:
    """A tile sees no further than itself, and masks whole vectors, so it would take padding for part of a variance."""
    return tiling.slabs > 1 or (tiling.size != tiling.pitch and not is_rms_norm)


def _moments(
    slot: str, device: Device, tiling: Tiling, like: torch.Tensor, inputs: tuple[Matrix, ...], eps: float, flags: int
) -> torch.Tensor:
    route, (x, z, dy, weight), flags = _select(device, slot), inputs, flags | dtype_code(like) << routes.X_DTYPE
    moments = torch.empty((tiling.rows, tiling.groups, routes.AVERAGES), dtype=torch.float32, device=like.device)
    values = route.bind(tiling=tiling, x=x, z=z, dy=dy, weight=weight, moments=moments, eps=eps, flags=flags)
    launch(route, device, (tiling.rows, tiling.groups, 1), values)
    return moments
