"""Times `linear` with few columns beside the same product split along K in fixed pieces, and beside cuBLAS."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import runner, timing
from .correctness import relative_error
from .workloads import Gemm

PIECES, TOLERANCE = 4, 5e-3
GEMMS = tuple(Gemm("nt", m, k, n, "bf16") for k, n in ((8192, 512), (4096, 1024)) for m in (1, 16, 256, 1024, 8192))
NAMES = ("whole", "split", "cublas")


def rows_of(x: Tensor) -> Tensor:
    """Where each row's pieces lie."""
    return torch.arange(PIECES * len(x), device=x.device).view(PIECES, -1).T.contiguous()


def in_pieces(k: Any, x: Tensor, rows: Tensor, weight: Tensor) -> Any:
    """x·weightᵀ in float32. The pieces are added in order, so a row's bits still ignore the batch."""
    left, right = (each.unflatten(1, (PIECES, -1)).transpose(0, 1) for each in (x, weight))
    return k.combine_experts(k.batched_gemm(left, right, op="nt", out_dtype=torch.float32).flatten(0, 1), rows)


def measure(bundle: Path, workload: Gemm) -> runner.Json:
    k = runner.load(bundle)
    torch.manual_seed(0)
    x, weight = (torch.randn(count, workload.k, device=timing.DEVICE).bfloat16() for count in (workload.m, workload.n))
    calls = {
        "whole": partial(k.linear, x),
        "split": partial(in_pieces, k, x, rows_of(x)),
        "cublas": partial(F.linear, x),
    }
    errors = {name: relative_error(call(weight), x.double() @ weight.double().T) for name, call in calls.items()}
    if not all(error < TOLERANCE for error in errors.values()):
        raise AssertionError(f"errors against float64 are {errors}")
    return {name: {"ms": ms, "off_by": errors[name]} for name, ms in timing.cycled_ms(calls, weight).items()}


def describe(row: runner.Json) -> str:
    return "".join(f"{row[name]['ms'] * 1e3:12.1f}" for name in NAMES)


def main() -> int:
    given = runner.parser(__doc__, "split_k").parse_args()
    workloads, report = runner.choose(GEMMS, GEMMS, given.only), runner.Report(given)
    print(f"{'dtype-op-MxKxN':<26}" + "".join(f"{name + ' µs':>12}" for name in NAMES), flush=True)
    for workload in workloads:
        report.add(workload, measure(given.bundle, workload), describe)
    return 0


if __name__ == "__main__":
    runner.exit_with(main)
