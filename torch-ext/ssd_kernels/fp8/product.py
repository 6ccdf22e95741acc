"""The scaled product on a GPU: choose the route, lay out the operands, launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..gemm import routes as flag
from ..gemm import selection, step
from ..gemm.call import ACTIVATIONS, RESIDUAL_OPS
from ..gemm.operands import Layout, check_distinct, matrix_of, overlaps
from ..runtime.device import Device, device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.route import Route
from ..runtime.tape import empty
from ..runtime.tensors import ceil_div
from . import portable, sm90
from .call import E4M3, E5M2, Product
from .routes import A_E5M2, B_E5M2, B_SCALE_LAST, BLOCK, MX_BLOCK, PRODUCT, ROUTES, VECTOR, WIDE_BIAS
from .scales import Sharing, checked_sharing
from .vectors import in_vectors, is_in_vectors, strides_of

FAMILIES = {"portable": portable, "sm90": sm90}
_ABSENT = Layout(0, 1, 0, 0, 0, 0)


class Scales(NamedTuple):
    """The scale of matrix g, row r and term k is start[g·step + (r >> row_shift)·stride + (k >> term_shift)·unit]."""

    start: int
    step: int
    stride: int
    unit: int
    row_shift: int
    term_shift: int


def _choose(device: Device, candidates: Sequence[Route], request: Mapping[str, Any]) -> Route:
    """The first family that admits a call takes it at every M, since families differ in their bits."""
    family = candidates[0].family
    rivals = (route for route in candidates if route.family == family)
    return min(rivals, key=lambda route: FAMILIES[family].cost(route, device, request))


select = Selector(ROUTES, _choose)


def multiply(call: Product) -> torch.Tensor:
    a, b, a_scale, b_scale, bias, residual, row_counts, out, dtype = call[:9]
    (m, k), n, groups, device = a.shape, b.shape[-2], 1 if row_counts is None else b.shape[0], device_of(a.device)
    of_a, of_b = checked_sharing(a, a_scale), checked_sharing(b, b_scale)
    scaling, name = _scaling(call, of_a, of_b), "fp16" if dtype is torch.float16 else "bf16"
    route = select(device, PRODUCT, dtype=name, scaling=scaling, m=ceil_div(m, groups), n=n, k=k, groups=groups)
    check_distinct(out)
    if not (m and n):
        return empty((m, n), dtype, a.device) if out is None else out
    if not k:  # one vector of zeros stands for no terms
        a, b = (empty((*each.shape[:-1], VECTOR), each.dtype, a.device).zero_() for each in (a, b))
        a_scale = b_scale = empty((1,), torch.float32, a.device).fill_(1)
        of_a = of_b = Sharing(0, 0)

    is_wide, vector = dtype is torch.float32, flag.VECTOR_BYTES // dtype.itemsize
    mode = A_E5M2 * (a.dtype is E5M2) | B_E5M2 * (b.dtype is E5M2) | WIDE_BIAS * (is_wide and bias is not None)
    # These names keep every copy alive until the launch.
    a, b, a_scale, b_scale = in_vectors(a, VECTOR), in_vectors(b, VECTOR), a_scale.float(), b_scale.float()
    if of_a.rows > 1:  # a tile need not start where a block does
        a_scale, of_a = a_scale.repeat_interleave(of_a.rows, 0), Sharing(1, of_a.terms)
    if route.admits.get("scaling") == "mx":  # it steps through both operands' scales together
        (a_scale, of_a), (b_scale, of_b) = _for_each_32(a_scale, of_a), _for_each_32(b_scale, of_b)
    if scaling == "blocks" and of_b.rows == 1:
        b_scale, mode = b_scale.contiguous(), mode | B_SCALE_LAST
    bias = None if bias is None else bias.contiguous()
    residual = None if residual is None else in_vectors(residual, vector)
    ends = None if row_counts is None else _ends(device, row_counts, m)
    result = _result(call, vector)

    low, high = call.clamp or (0.0, 0.0)
    flags = ACTIVATIONS[call.activation] | RESIDUAL_OPS[call.residual_op] * (residual is not None)
    flags |= flag.HAS_BIAS * (bias is not None and not is_wide) | flag.CLAMP * (call.clamp is not None)
    product = step.Product(
        a=_layout(a), b=_layout(b), residual=_layout(residual), out=_layout(result),
        bias=_ABSENT if bias is None else Layout(bias.data_ptr(), 1, 1, n, n if bias.dim() == 2 else 0, 0),
        ends=0 if ends is None else ends.data_ptr(), m=m, n=n, k=a.shape[1], batches=groups,
        flags=flags | flag.WIDE * is_wide | flag.GROUPED * (ends is not None),
        alpha=call.alpha, beta=call.beta, low=low, high=high,
    )  # fmt: skip
    grid, own = FAMILIES[route.family].arguments(route, device, product)
    scales = {"a_scale": _scales(a_scale, of_a), "b_scale": _scales(b_scale, of_b)}
    launch(route, device, grid, route.bind(**own, **scales, mode=mode))
    if out is not None:
        return out if result is out else out.copy_(result[:, :n])
    return result if result.shape[1] == n else result[:, :n].clone(memory_format=torch.contiguous_format)


def _scaling(call: Product, of_a: Sharing, of_b: Sharing) -> str:
    """What a route must offer. None of it depends on M."""
    if MX_BLOCK in (of_a.terms, of_b.terms):
        return "mx"
    is_usual = call.a.dtype is E4M3 and call.b.dtype is E4M3 and not (of_b.rows == 1 and of_b.terms)
    return "blocks" if is_usual else "rows"


def _for_each_32(scale: torch.Tensor, shared: Sharing) -> tuple[torch.Tensor, Sharing]:
    if shared.terms != BLOCK:
        return scale, shared
    return scale.repeat_interleave(BLOCK // MX_BLOCK, -1), Sharing(shared.rows, MX_BLOCK)


def _result(call: Product, vector: int) -> torch.Tensor:
    """Where the kernel writes. That is `out` if it is made of whole vectors, and overlaps no input."""
    out, (m, n) = call.out, (call.a.shape[0], call.b.shape[-2])
    if out is not None and is_in_vectors(out, vector) and not overlaps(out, call[:6]):
        return out
    result = empty((m, n + -n % vector), call.out_dtype, call.a.device)
    if out is not None and call.beta:
        result[:, :n].copy_(out)
    return result


def _layout(tensor: torch.Tensor | None) -> Layout:
    """A Layout of gemm/operands.py, whose place is the address itself."""
    if tensor is None:
        return _ABSENT
    matrix_step, stride = strides_of(tensor)
    rows, columns = tensor.shape[-2:]
    return Layout(tensor.data_ptr(), tensor.shape[0] if matrix_step else 1, rows, columns, stride, matrix_step)


def _scales(scale: torch.Tensor, shared: Sharing) -> Scales:
    return Scales(
        scale.data_ptr(),
        scale.stride(0) if scale.dim() == 3 else 0,
        scale.stride(-2) if shared.rows else 0,
        scale.stride(-1) if shared.terms else 0,
        (shared.rows or 1).bit_length() - 1,
        (shared.terms or BLOCK).bit_length() - 1,
    )


def _ends(device: Device, row_counts: torch.Tensor, m: int) -> torch.Tensor:
    route, ends = selection.select(device, flag.ENDS), empty(row_counts.shape, torch.int64, row_counts.device)
    counts = matrix_of(row_counts.data_ptr(), row_counts)
    launch(route, device, (1, 1, 1), route.bind(counts=counts, ends=ends.data_ptr(), m=m))
    return ends
