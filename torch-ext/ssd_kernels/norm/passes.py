"""The norms' launches, without autograd. Callers validate first, and give x, z and dy one shape and dtype."""

from __future__ import annotations

import torch

from ..runtime.device import Device, device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import address, launch
from ..runtime.tensors import DTYPE_NAMES, ceil_div, kind
from . import routes
from .layout import ABSENT, Matrix, Tiling, deliver, matrix, tiling_of

_select = Selector(routes.ROUTES)


def forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    z: torch.Tensor | None,
    eps: float,
    group_size: int,
    norm_before_gate: bool,
    is_rms_norm: bool,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `out`, which may have any strides, or else a new tensor."""
    shape, dtype, place = x.shape, x.dtype, x.device
    if out is None:
        out = torch.empty(size=shape, dtype=dtype, device=place)
    if 0 in shape:
        return out
    device, tiling = device_of(place), tiling_of(shape, group_size)
    route = _select(device, routes.FORWARD, dtype=DTYPE_NAMES[dtype], span=tiling.span)
    flags = _flags(weight, bias, z, norm_before_gate, is_rms_norm)
    xs, zs, w, b = matrix(x, tiling), matrix(z, tiling), matrix(weight, tiling), matrix(bias, tiling)
    outs = matrix(out, tiling, True)
    moments = None
    if _needs_moments(tiling, is_rms_norm):
        moments = _moments(routes.MOMENTS, device, tiling, x, (xs, zs, ABSENT), w, eps, flags)
    launch(
        route, device, tiling.forward_grid,
        xs[0], xs[1], zs[0], zs[1], outs[0], outs[1],
        w[0], b[0], address(moments), tiling.pitch, 1 / group_size, eps, tiling.rows, tiling.spread, flags,
    )  # fmt: skip
    deliver(outs[2], out, tiling)
    return out


def backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    z: torch.Tensor | None,
    eps: float,
    group_size: int,
    norm_before_gate: bool,
    is_rms_norm: bool,
    dz: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """The gradients of x, weight, bias and z. `dz` and `out` may have any strides, and `out` gets `forward`'s bits."""
    dx = torch.empty(size=x.shape, dtype=x.dtype, device=x.device)
    d_weight, d_bias, dz = _like(weight), _like(bias), _like(z) if dz is None else dz
    if not x.numel():
        for gradient in (d_weight, d_bias):
            if gradient is not None:
                gradient.zero_()
        return dx, d_weight, d_bias, dz

    device, tiling = device_of(x.device), tiling_of(x.shape, group_size)
    route = _select(device, routes.BACKWARD, dtype=DTYPE_NAMES[x.dtype], span=tiling.span)
    flags, width = _flags(weight, bias, z, norm_before_gate, is_rms_norm), tiling.groups * tiling.pitch
    inputs = matrix(x, tiling), matrix(z, tiling), matrix(dy, tiling)
    w, b = matrix(weight, tiling), matrix(bias, tiling)
    outputs = [matrix(tensor, tiling, True) for tensor in (dx, dz, out)]
    shares = [
        None if parameter is None else torch.empty((tiling.strips, width), dtype=torch.float32, device=x.device)
        for parameter in (weight, bias)
    ]
    moments = None
    if _needs_moments(tiling, is_rms_norm):
        moments = _moments(routes.BACKWARD_MOMENTS, device, tiling, x, inputs, w, eps, flags)
    launch(
        route, device, tiling.backward_grid,
        *_placed(*inputs, *outputs), *map(address, shares), tiling.strips,
        w[0], b[0], address(moments), tiling.pitch, 1 / group_size, eps, tiling.rows, tiling.spread, flags,
    )  # fmt: skip
    if weight is not None or bias is not None:
        route = _select(device, routes.TOTALS)
        grid = ceil_div(width, route.tile["columns"]), 1, 1
        pointers = map(address, (*shares, d_weight, d_bias))
        launch(route, device, grid, *pointers, tiling.strips, group_size, tiling.pitch, width, flags)
    for (_, _, copy), tensor in zip(outputs, (dx, dz, out)):
        deliver(copy, tensor, tiling)
    return dx, d_weight, d_bias, dz


def _like(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else torch.empty(size=tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _placed(*matrices: Matrix) -> list[int]:
    return [value for rows in matrices for value in rows[:2]]


def _flags(
    weight: torch.Tensor | None, bias: torch.Tensor | None, z: torch.Tensor | None, gate_last: bool, is_rms_norm: bool
) -> int:
    gate = 0 if z is None else routes.GATE_LAST if gate_last else routes.GATE_FIRST
    kinds = kind(weight) << routes.WEIGHT_KIND | kind(bias) << routes.BIAS_KIND
    return kinds | gate | (0 if is_rms_norm else routes.CENTRED)


def _needs_moments(tiling: Tiling, is_rms_norm: bool) -> bool:
    """A tile sees no further than itself, and masks whole vectors, so it would take padding for part of a variance."""
    return tiling.slabs > 1 or (tiling.size != tiling.pitch and not is_rms_norm)


def _moments(
    slot: str,
    device: Device,
    tiling: Tiling,
    x: torch.Tensor,
    inputs: tuple[Matrix, Matrix, Matrix],
    weight: Matrix,
    eps: float,
    flags: int,
) -> torch.Tensor:
    moments = torch.empty((tiling.rows, tiling.groups, routes.AVERAGES), dtype=torch.float32, device=x.device)
    launch(
        _select(device, slot), device, (tiling.rows, tiling.groups, 1),
        *_placed(*inputs), weight[0], moments.data_ptr(), tiling.pitch, 1 / tiling.size, eps,
        tiling.size, flags | kind(x) << routes.X_KIND,
    )  # fmt: skip
    return moments
