"""Times scaled_gemm with block scales beside torch._scaled_mm, and beside DeepGEMM if that imports and runs."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import runner, timing
from .correctness import relative_error
from .workloads import FP8_GEMMS, Gemm

TOLERANCE = 5e-3  # from float64 on the same FP8 values
SAMPLE = 64  # the last rows, which are held to it
PEER_ROWS = 4  # the peers' scales need a multiple of this many rows, so they are given padded inputs at no cost

Multiply = Callable[[Tensor], Tensor]


def operands(k: Any, workload: Gemm) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """a, b and their scales. `a` has padding rows."""
    torch.manual_seed(0)
    x = torch.randn(workload.m, workload.k, device=timing.DEVICE, dtype=torch.bfloat16)
    weight = torch.randn(workload.n, workload.k, device=timing.DEVICE, dtype=torch.bfloat16)
    (a, a_scale), (b, b_scale) = k.quantize(F.pad(x, (0, 0, 0, -len(x) % PEER_ROWS))), k.quantize(weight, (128, 128))
    return a, b, a_scale, b_scale


def exact(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    left = a.double() * a_scale.repeat_interleave(128, 1)[:, : a.shape[1]]
    right = b.double() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(b), : b.shape[1]]
    return left @ right.T


def contenders(k: Any, m: int, a: Tensor, a_scale: Tensor, b_scale: Tensor) -> dict[str, Multiply]:
    """Each takes b."""
    rows, row_scales = a[:m], a_scale[:m]
    return {
        "ours": lambda b: k.scaled_gemm(rows, b, row_scales, b_scale),
        "peer": lambda b: torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16),
    }


@functools.cache
def deep_gemm_module() -> Any:
    """DeepGEMM's own package, or else the copy in vLLM's wheel. vLLM itself is not imported, and need not work."""
    if importlib.util.find_spec("deep_gemm") is None and (vllm := importlib.util.find_spec("vllm")):
        sys.path += [str(Path(folder, "third_party")) for folder in vllm.submodule_search_locations or ()]
    return importlib.import_module("deep_gemm")


def deep_gemm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Multiply | str:
    """Or why it does not run. It compiles a kernel for each new shape, which takes nvcc some seconds."""

    def multiply(weight: Tensor) -> Tensor:
        out = a.new_empty((len(a), len(b)), dtype=torch.bfloat16)
        deep_gemm_module().fp8_gemm_nt((a, a_scale), (weight, b_scale), out)
        return out

    try:
        multiply(b)
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        return repr(error)[:300]
    return multiply


def measure(bundle: Path, workload: Gemm) -> runner.Json:
    k, m = runner.load(bundle), workload.m
    a, b, a_scale, b_scale = operands(k, workload)
    calls, other = contenders(k, m, a, a_scale, b_scale), deep_gemm(a, b, a_scale, b_scale)
    if not isinstance(other, str):
        calls["deep_gemm"] = other
    sample = slice(max(m - SAMPLE, 0), m)
    wanted = exact(a[sample], b, a_scale[sample], b_scale)
    with k.record_launches() as launches:
        errors = {name: relative_error(call(b)[sample], wanted) for name, call in calls.items()}
    if not all(error < TOLERANCE for error in errors.values()):
        raise AssertionError(f"errors against float64 are {errors}")
    times = timing.cycled_ms(calls, b)
    row: runner.Json = {
        name: {"ms": ms, "tflops": 2e-9 * m * workload.k * workload.n / ms, "off_by": errors[name]}
        for name, ms in times.items()
    }
    row["ours"]["host_us"] = timing.host_us(lambda: calls["ours"](b))
    absent = {"no_deep_gemm": other} if isinstance(other, str) else {}
    return row | absent | {"speedup": times["peer"] / times["ours"], "routes": [each.route for each in launches]}


def describe(row: runner.Json) -> str:
    times = (
        f"{row[name]['ms'] * 1e3:12.1f}" if name in row else f"{'-':>12}" for name in ("ours", "peer", "deep_gemm")
    )
    return f"{''.join(times)}{row['ours']['tflops']:12.0f}{row['speedup']:12.2f}  {' '.join(row['routes'])}"


def main() -> int:
    given = runner.parser(__doc__, "fp8").parse_args()
    workloads = runner.choose(FP8_GEMMS, FP8_GEMMS, given.only)
    report, worker = runner.Report(given), runner.Worker(given.timeout)
    columns = ("ours µs", "torch µs", "DeepGEMM µs", "our TFLOP/s", "speed-up")
    print(f"{'dtype-op-MxKxN':<26}" + "".join(f"{column:>12}" for column in columns) + "  route", flush=True)
    try:
        for workload in workloads:
            report.add(workload, worker.run(measure, given.bundle, workload), describe)
    finally:
        worker.close()
    report.data["summary"] = runner.speedups(report.data["rows"], {"over torch._scaled_mm": FP8_GEMMS})
    report.save()
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
