"""The residual norm's launches, without autograd."""

from __future__ import annotations

import torch

from ..norm import routes as gated
from ..norm.layout import matrix, tiling_of
from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.tape import empty
from ..runtime.tensors import DTYPE_NAMES, ceil_div, dtype_code
from . import routes
from .call import BackwardCall, Call

_select = Selector((*routes.ROUTES, *gated.ROUTES))


def forward(call: Call) -> list[torch.Tensor]:
    """The norm, and then the sum if it is asked for."""
    x, residual, weight, bias, eps, _, returns_total = call
    out, total = _like(x), _like(residual if returns_total else None)
    if x.numel():
        device, tiling = device_of(x.device), tiling_of(x.shape, x.shape[-1])
        route = _select(device, routes.FORWARD, dtype=DTYPE_NAMES[x.dtype], span=tiling.span)
        xs, residuals, w, b = [matrix(tensor, tiling) for tensor in (x, residual, weight, bias)]
        values = route.bind(
            tiling=tiling, x=xs, residual=residuals, out=out, total=total, weight=w, bias=b, eps=eps,
            flags=_flags(call, residual),
        )  # fmt: skip
        launch(route, device, tiling.forward_grid, values)
    return [result for result in (out, total) if result is not None]


def differentiated(call: BackwardCall) -> tuple[torch.Tensor | None, ...]:
    """Tensors like the gradients of x, residual, weight and bias. The first serves a residual of x's dtype too."""
    return call.dy, None if call.total.dtype == call.dy.dtype else call.total, call.weight, call.bias


def backward(call: BackwardCall) -> list[torch.Tensor]:
    dy, total, d_total, weight, bias, eps, _ = call
    dx, d_residual, d_weight, d_bias = gradients = [_like(tensor) for tensor in differentiated(call)]
    results = [gradient for gradient in gradients if gradient is not None]
    if not dy.numel():
        return [gradient.zero_() for gradient in results]

    device, tiling, flags = device_of(dy.device), tiling_of(dy.shape, dy.shape[-1]), _flags(call, total)
    route = _select(device, routes.BACKWARD, dtype=DTYPE_NAMES[dy.dtype], span=tiling.span)
    dys, totals, d_totals, w, b = [matrix(tensor, tiling) for tensor in (dy, total, d_total, weight, bias)]
    shape = tiling.strips, tiling.width
    weight_strips = None if weight is None else empty(shape, torch.float32, dy.device)
    bias_strips = None if bias is None else empty(shape, torch.float32, dy.device)
    values = route.bind(
        tiling=tiling, dy=dys, total=totals, d_total=d_totals, dx=dx, d_residual=d_residual, d_weight=weight_strips,
        d_bias=bias_strips, weight=w, bias=b, eps=eps, flags=flags,
    )  # fmt: skip
    launch(route, device, tiling.backward_grid, values)
    if weight is not None or bias is not None:
        route = _select(device, gated.TOTALS)
        shares = {"weight_strips": weight_strips, "bias_strips": bias_strips}
        values = route.bind(tiling=tiling, d_weight=d_weight, d_bias=d_bias, flags=flags, **shares)
        launch(route, device, (ceil_div(tiling.width, route.tile["columns"]), 1, 1), values)
    return results


def _like(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else empty(tensor.shape, tensor.dtype, tensor.device)


def _flags(call: Call | BackwardCall, stream: torch.Tensor) -> int:
    codes = dtype_code(call.weight) << gated.WEIGHT_DTYPE | dtype_code(call.bias) << gated.BIAS_DTYPE
    return codes | dtype_code(stream) << gated.X_DTYPE | (0 if call.is_rms_norm else gated.CENTRED)
