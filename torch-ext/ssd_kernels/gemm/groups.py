"""The product over each group's rows, which gives `grouped_gemm` the gradients of its matrices and bias."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..common.operands import operand
from ..runtime.device import device_of
from ..runtime.gradients import Formula
from ..runtime.launcher import launch
from ..runtime.operation import NAMESPACE, OPERATIONS, Operation
from ..runtime.signature import Signature
from ..runtime.tensors import DTYPE_NAMES, ceil_div
from . import call as product
from .cpu import group_sizes
from .routes import GROUPS
from .selection import select
from .validation import MAX_K


class Call(NamedTuple):
    """For a (rows, M) and b (rows, N), the result is (G, M, N)."""

    a: torch.Tensor
    b: torch.Tensor
    row_counts: torch.Tensor
    alpha: float


def _empty(call: Call) -> torch.Tensor:
    return call.a.new_empty((call.row_counts.shape[0], call.a.shape[1], call.b.shape[1]))


def _on_gpu(call: Call) -> torch.Tensor:
    (rows, height), width, groups = call.a.shape, call.b.shape[1], len(call.row_counts)
    if max(rows, height, width) > MAX_K:
        raise ValueError(f"the gradient of b or bias needs M, N and K of at most {MAX_K}; split the call")
    if not (rows and height and width):
        return _empty(call).zero_()
    a, b = (operand(matrix[None, :, None]) for matrix in call[:2])
    device, m, n = device_of(call.a.device), a.shape[3], b.shape[3]
    route, ends = (
        select(device, GROUPS, dtype=DTYPE_NAMES[call.a.dtype]),
        call.row_counts.long().clamp(0, rows).cumsum(0),
    )
    out = torch.empty(size=(groups, m, n), dtype=call.a.dtype, device=call.a.device)
    values = route.bind(
        a=(a.address, a.token), b=(b.address, b.token), out=out, ends=ends, rows=rows, m=m, n=n, groups=groups,
        alpha=call.alpha,
    )  # fmt: skip
    launch(route, device, (groups * ceil_div(m, route.tile["m"]) * ceil_div(n, route.tile["n"]), 1, 1), values)
    return out if (m, n) == (height, width) else out[:, :height, :width].clone(memory_format=torch.contiguous_format)


def _on_cpu(call: Call) -> torch.Tensor:
    sizes, out = group_sizes(call.row_counts, len(call.a)), _empty(call)
    with torch.autocast("cpu", enabled=False):
        for matrix, a, b in zip(out, call.a.split(sizes), call.b.split(sizes)):
            matrix.copy_(a.float().T @ b.float() * call.alpha)
    return out


class _Gradient(Formula):
    """Made of grouped products, whose gradients are made of this one."""

    def save(self, ctx: Any, call: Call, results: torch.Tensor) -> None:
        ctx.save_for_backward(*call[:3])
        ctx.alpha = call.alpha

    def differentiate(self, ctx: Any, gradients: Sequence[Any]) -> Sequence[torch.Tensor | None]:
        (grad,), (a, b, row_counts), multiply = gradients, ctx.saved_tensors, OPERATIONS[f"{NAMESPACE}::gemm"]

        def grouped(rows: torch.Tensor, op: str) -> torch.Tensor:
            options = product.Options(op, "exact", ctx.alpha, 0.0, None, None, "add", rows.dtype)
            return multiply(product.Call(rows, grad, None, None, row_counts, None, options))

        return [
            grouped(*factor) if needed else None for needed, factor in zip(ctx.needs_input_grad, ((b, "nt"), (a, "nn")))
        ]


over_groups = Operation(
    "gemm_groups", Signature(Call), "Tensor", fake=_empty, gpu=_on_gpu, cpu=_on_cpu, gradient=_Gradient(),
    slots=("gemm_backward",),
)  # fmt: skip
