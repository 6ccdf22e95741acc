"""Quantisation on a GPU."""

from __future__ import annotations

import torch

from ..runtime.device import device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.tape import empty
from ..runtime.tensors import DTYPE_NAMES, ceil_div, dtype_code
from ..runtime.tensors import VECTOR as X_VECTOR
from .call import BLOCKS, E5M2, FORMATS, Quantization
from .routes import QUANTIZE, ROUTES, TO_E5M2, VECTOR, WHOLE_AXIS, X_DTYPE
from .vectors import in_vectors, is_in_vectors, strides_of

select = Selector(ROUTES)


def quantize(call: Quantization) -> list[torch.Tensor]:
    x, block, dtype = call
    (*stack, rows, columns), (height, width), device = x.shape, BLOCKS[block], device_of(x.device)
    kind = block if width else "lines"
    if block in ("lines", "squares") and x.stride(-1) != 1 and is_in_vectors(x.mT, X_VECTOR):
        kind = "transposed"
    route = select(device, QUANTIZE, kind=kind, dtype=DTYPE_NAMES[x.dtype], format=FORMATS[dtype])
    pitch, (shape, scale_dtype) = columns + -columns % VECTOR, call.scale_form()
    values, scales = empty((*stack, rows, pitch), dtype, x.device), empty(shape, scale_dtype, x.device)
    if not x.numel():  # a row or a matrix with no elements has the scale of zeros
        return [empty(x.shape, dtype, x.device), scales if width else scales.fill_(2.0**-126)]

    maxima = None if width else x.abs().amax(-1 if height else (-2, -1)).float().contiguous()
    source = x.mT if kind == "transposed" else in_vectors(x, X_VECTOR)
    step, stride, unit = (0, *scales.stride())[-3:]
    stride, unit = (unit, stride) if call.is_scale_transposed() else (stride, unit if width else 0)
    arguments = route.bind(
        x=(source.data_ptr(), *strides_of(source)),
        values=values,
        maxima=maxima,
        scales=(scales.data_ptr(), step, stride, unit),
        rows=rows,
        columns=columns if kind == "transposed" else source.shape[-1],
        pitch=pitch,
        row_shift=height.bit_length() - 1 if height else WHOLE_AXIS,
        flags=dtype_code(x) << X_DTYPE | TO_E5M2 * (dtype is E5M2),
    )
    tiles = ceil_div(rows, route.tile["rows"]) * ceil_div(pitch, route.tile["columns"])
    launch(route, device, (tiles * (stack[0] if stack else 1), 1, 1), arguments)
    return [values if pitch == columns else values[..., :columns].clone(memory_format=torch.contiguous_format), scales]
