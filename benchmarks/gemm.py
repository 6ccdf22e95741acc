"""Times gemm beside torch.matmul (cuBLAS or hipBLASLt) at the same precision."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from ssd_qualify.text import table

from . import runner, timing, twins
from .correctness import relative_error
from .gemm_calls import HOST_CALLS, HostCall
from .workloads import DTYPES, GEMMS, OTHER_GEMMS, Gemm

TOLERANCE = {"bf16": 1e-2, "fp16": 2e-3, "tf32": 3e-3, "fp32": 2e-5}
SMALL_M = 256  # up to which a product is also timed with cycled weights


def measure(bundle: Path, workload: Gemm) -> runner.Json:
    torch.manual_seed(0)
    op, m, k, n = workload.op, workload.m, workload.k, workload.n
    tf32 = workload.dtype == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = tf32
    dtype = DTYPES["fp32" if tf32 else workload.dtype]
    a = torch.randn((k, m) if op == "tn" else (m, k), device=timing.DEVICE, dtype=dtype)
    b = torch.randn((n, k) if op == "nt" else (k, n), device=timing.DEVICE, dtype=dtype)
    left, right = a.T if op == "tn" else a, b.T if op == "nt" else b
    kernels = runner.load(bundle)
    gemm = kernels.gemm
    by_weight = {
        "ours": lambda weight: gemm(a, weight, op=op, precision="tf32" if tf32 else "exact"),
        "peer": lambda weight: left @ (weight.T if op == "nt" else weight),
    }
    calls = {"ours": lambda: gemm(a, b, op=op, precision="tf32" if tf32 else "exact"), "peer": lambda: left @ right}
    with kernels.record_launches() as launches:
        replays = {name: timing.Replay(call) for name, call in calls.items()}
    exact = left.double() @ right.double()
    errors = {name: relative_error(replay(), exact) for name, replay in replays.items()}
    if not all(error < TOLERANCE[workload.dtype] for error in errors.values()):
        raise AssertionError(f"errors against float64 are {errors}")
    times = timing.gpu_ms(replays)
    cycled = timing.cycled_ms(by_weight, b) if m <= SMALL_M else {}
    row: runner.Json = {
        name: {
            "ms": ms,
            **({"cycled_ms": cycled[name]} if cycled else {}),
            "tflops": 2e-9 * m * k * n / ms,
            "host_us": timing.host_us(calls[name], rounds=3 if ms < 1 else 1),
            "off_by": errors[name],
        }
        for name, ms in times.items()
    } | {"speedup": times["peer"] / times["ours"], "routes": list(dict.fromkeys(item.route for item in launches))}
    return row | {"cycled_speedup": cycled["peer"] / cycled["ours"]} if cycled else row


def measure_twin(bundle: Path, workload: Gemm) -> runner.Json:
    kernels, tf32 = runner.load(bundle), workload.dtype == "tf32"
    request = {"dtype": "fp32" if tf32 else workload.dtype, "precision": "tf32" if tf32 else "exact", "op": workload.op}
    with kernels.force_route(
        twins.product(kernels, timing.DEVICE, m=workload.m, n=workload.n, k=workload.k, **request)
    ):
        return measure(bundle, workload)


def measure_host(bundle: Path, workload: HostCall) -> runner.Json:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = workload.dtype == "tf32"
    kernels = runner.load(bundle)
    ours, peer = workload.calls(kernels, timing.DEVICE)
    ours()  # what follows comes from the plan cache, as a model's calls do
    with kernels.record_launches() as launches:
        error = relative_error(ours().detach().clone(), peer().detach().double())
    if not error < TOLERANCE[workload.dtype]:
        raise AssertionError(f"the result differs from torch's by {error}")
    times = {name: {"host_us": timing.host_us(call, rounds=20)} for name, call in (("ours", ours), ("peer", peer))}
    return {**times, "routes": [launch.route for launch in launches]}


def describe_host(row: runner.Json) -> str:
    sides = "".join(f"{row[name]['host_us']:27.1f}" for name in ("ours", "peer"))
    return f"{sides}{'':20}{' '.join(row['routes'])}"


def describe(row: runner.Json) -> str:
    sides = (
        f"{row[name]['ms']:9.4f}{row[name]['tflops']:9.1f}{row[name]['host_us']:9.0f}" for name in ("ours", "peer")
    )
    ratios = "".join(f"{row[key]:9.2f}" if key in row else " " * 9 for key in ("speedup", "cycled_speedup"))
    return "".join(sides) + f"{ratios}  {' '.join(row['routes'])}  {row['workload']['layer']}".rstrip()


def summarize(rows: Sequence[runner.Json]) -> list[runner.Json]:
    """By precision, with other models' layers apart. A set with a failed workload has no figures."""
    sets: dict[tuple[str, str], list[runner.Json]] = {}
    for row in rows:
        sets.setdefault(("other" if row["workload"]["layer"] else "main", row["workload"]["dtype"]), []).append(row)
    summary = []
    for (name, dtype), members in sets.items():
        failed = sum("error" in row for row in members)
        summary.append({"set": name, "dtype": dtype, "shapes": len(members), "failed": failed})
        if not failed:
            slowest, host = min(members, key=lambda row: row["speedup"]), [row["ours"]["host_us"] for row in members]
            summary[-1] |= {
                "geomean": statistics.geometric_mean(row["speedup"] for row in members),
                "minimum": slowest["speedup"],
                "minimum_at": slowest["name"],
                "host_us_median": statistics.median(host),
                "host_us_most": max(host),
            }
            if cycled := [row["cycled_speedup"] for row in members if "cycled_speedup" in row]:
                summary[-1] |= {"cycled_geomean": statistics.geometric_mean(cycled), "cycled_minimum": min(cycled)}
    return summary


def main() -> int:
    options = runner.parser(__doc__, "gemm")
    options.add_argument("--twins", action="store_true", help=twins.HELP)
    given = options.parse_args()
    known: list[Gemm | HostCall] = [*GEMMS, *OTHER_GEMMS, *(() if given.twins else HOST_CALLS)]
    timed = measure_twin if given.twins else measure
    workloads = runner.choose(known, known, given.only)
    report, worker = runner.Report(given), runner.Worker(given.timeout)
    columns = ("ours ms", "TFLOP/s", "host µs", "peer ms", "TFLOP/s", "host µs", "speed-up", "cycled")
    print(f"{'dtype-op-MxKxN':<26}" + "".join(f"{column:>9}" for column in columns) + "  route", flush=True)
    try:
        for workload in workloads:
            function, words = (measure_host, describe_host) if isinstance(workload, HostCall) else (timed, describe)
            report.add(workload, worker.run(function, given.bundle, workload), words)
    finally:
        worker.close()
    summary = report.data["summary"] = summarize([row for row in report.data["rows"] if "layer" in row["workload"]])
    report.save()
    keys = list(dict.fromkeys(key for entry in summary for key in entry))
    print(
        "\n" + table([key.replace("_", " ") for key in keys], ([entry.get(key) for key in keys] for entry in summary))
    )
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
