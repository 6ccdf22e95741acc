"""The convolution's launches, without autograd."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..runtime.device import device_of
from ..runtime.launcher import launch
from ..runtime.tape import empty
from ..runtime.tensors import DTYPE_NAMES, ceil_div, dense, dtype_code, padded
from . import operands, routes
from .call import Call, new_result
from .geometry import Axis, Geometry, divisor, geometry_of
from .operands import Operand
from .routes import VECTOR
from .selection import FAMILIES, select
from .sums import Filters, Product, piece_length


def forward(call: Call) -> torch.Tensor:
    out = new_result(call, call.out_shape())
    if out.numel():
        geometry = geometry_of(call)
        factors = _source(call, geometry), operands.filters(call.weight, geometry)
        _product(routes.PRODUCT, call, geometry.unfolded(), factors, out)
    return out


def backward(call: Call, dy: torch.Tensor, needed: Sequence[bool]) -> list[torch.Tensor]:
    """Those of the gradients of input, weight and bias that are needed."""
    dx, d_weight, d_bias = gradients = new_gradients(call, needed)
    results = [gradient for gradient in gradients if gradient is not None]
    if not dy.numel():
        return [gradient.zero_() for gradient in results]
    geometry = geometry_of(call)
    upstream = operands.images(dy, geometry.groups)
    if dx is not None:
        factors = upstream, operands.transposed_filters(call.weight, geometry)
        _product(routes.INPUT_GRADIENT, call, geometry.transposed(), factors, dx)
    if d_weight is not None:
        _weight_gradient(call, geometry, upstream, d_weight)
    if d_bias is not None:
        _bias_gradient(call, geometry, upstream, d_bias)
    return results


def new_gradients(call: Call, needed: Sequence[bool]) -> list[torch.Tensor | None]:
    shapes = call.input.shape, call.weight.shape, call.weight.shape[:1]
    return [new_result(call, shape) if is_needed else None for shape, is_needed in zip(shapes, needed)]


def _source(call: Call, geometry: Geometry) -> Operand:
    return operands.images(call.input, geometry.groups, geometry.x if geometry.unfolds else None)


def _product(slot: str, call: Call, geometry: Geometry, factors: Sequence[Operand], out: torch.Tensor) -> None:
    (y, x, groups, channels, outputs, depthwise), device, count = geometry, device_of(out.device), len(out)
    is_direct = not outputs % VECTOR and (call.channels_last or y.extent * x.extent == 1)
    staged = out if is_direct else empty((count, y.extent, x.extent, groups, padded(outputs)), out.dtype, out.device)
    bias = dense(call.bias) if slot == routes.PRODUCT else None
    product = Product(geometry, count * y.steps * x.steps, factors[0], factors[1], bias, staged)
    route = select(
        device, slot, dtype=DTYPE_NAMES[out.dtype], depthwise=depthwise, phases=geometry.phases, pixels=product.pixels,
        groups=groups, channels=channels, outputs=outputs, terms=geometry.terms,
    )  # fmt: skip
    FAMILIES[route.family].product(route, device, product)
    if not is_direct:
        out.view(count, groups, outputs, y.extent, x.extent).copy_(staged[..., :outputs].permute(0, 3, 4, 1, 2))


def _weight_gradient(call: Call, geometry: Geometry, dy: Operand, out: torch.Tensor) -> None:
    sums = _filters(call, geometry.unfolded(), _source(call, geometry), dy)
    if geometry.depthwise:
        piece, r, s, o = sums.stride()
        _totals(sums, (piece, o, 0, r, s), out, out.shape, out.stride())
    else:
        piece, o, r, s, c = sums.stride()
        _totals(sums, (piece, o, c, r, geometry.channels if geometry.unfolds else s), out, out.shape, out.stride())


def _bias_gradient(call: Call, geometry: Geometry, dy: Operand, out: torch.Tensor) -> None:
    y, x, groups, _, outputs, _ = geometry
    pitch = padded(outputs)
    every = Geometry(Axis(y.extent, y.extent), Axis(x.extent, x.extent), 1, groups * pitch, groups * pitch, True)
    sums = _filters(call, every, operands.ABSENT, dy)
    _totals(sums, (groups * pitch, pitch, 1, 0, 0), out, (groups, outputs, 1, 1), (outputs, 1, 0, 0))


def _filters(call: Call, geometry: Geometry, source: Operand, dy: Operand) -> torch.Tensor:
    """The sums of filters_kernel.py."""
    (y, x, groups, channels, outputs, depthwise), device = geometry, device_of(call.input.device)
    slot = routes.BIAS if source is operands.ABSENT else routes.FILTERS
    route = select(device, slot, dtype=DTYPE_NAMES[call.input.dtype], depthwise=depthwise, outputs=outputs)
    pixels = len(call.input) * y.extent * x.extent
    length = piece_length(geometry, pixels)
    shape = (y.taps, x.taps, padded(outputs)) if depthwise else (groups * outputs, y.taps, x.taps, padded(channels))
    sums = empty((ceil_div(pixels, length), *shape), torch.float32, call.input.device)
    FAMILIES[route.family].filters(route, device, Filters(geometry, pixels, source, dy, length, sums))
    return sums


def _totals(
    sums: torch.Tensor, strides: Sequence[int], out: torch.Tensor, shape: Sequence[int], out_strides: Sequence[int]
) -> None:
    """Axes are in a weight's order, after the pieces' for `sums`."""
    device, (_, channels, taps_y, taps_x) = device_of(out.device), map(divisor, shape)
    route = select(device, routes.TOTALS)
    values = route.bind(
        sums=(sums.data_ptr(), *strides), out=(out.data_ptr(), *out_strides), channels=channels, taps_y=taps_y,
        taps_x=taps_x, count=out.numel(), pieces=len(sums), code=dtype_code(out),
    )  # fmt: skip
    launch(route, device, (ceil_div(out.numel(), route.tile["elements"]), 1, 1), values)
