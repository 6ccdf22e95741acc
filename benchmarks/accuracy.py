"""Holds the scan's output and gradients, and mamba_ssm's, against float64."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from . import peer, runner, timing
from .correctness import exact, step, upstream_for
from .runner import Json
from .workloads import ACCURACY, Scan

DRAWS = 8  # pooled, since one draw gives A's gradient only one value for each head
CHUNK_SIZE = 256


def allowed(dtype: str, name: str, peers: float) -> float:
    """The numeric contract's bound on ‖error‖ / ‖reference‖."""
    if dtype == "fp32":
        return 2e-5 if name == "out" else 1e-4
    return 1.25 * peers if name == "out" else max(1.25 * peers, 1e-3)


def warm_up(workloads: Sequence[Scan], backward: bool) -> Json:
    def calls() -> Iterator[Any]:
        for workload in workloads:
            inputs = workload.inputs(timing.DEVICE)
            yield partial(step, peer.scan(), inputs, CHUNK_SIZE, upstream_for(inputs) if backward else None)

    peer.skip_tuning()
    peer.precompile(calls())
    return {}


def measure(bundle: Path, workload: Scan, backward: bool) -> Json:
    peer.skip_tuning()
    scans = {"ours": runner.load(bundle).mamba_chunk_scan_combined, "peer": peer.scan()}
    squares: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for seed in range(DRAWS):
        inputs = workload.inputs(timing.DEVICE, seed)
        upstream = upstream_for(inputs, seed) if backward else None
        results = {side: step(scan, inputs, CHUNK_SIZE, upstream) for side, scan in scans.items()}
        for name, wanted in exact(workload, inputs, upstream).items():
            squares[name]["exact"] += float(wanted.square().sum())
            for side, found in results.items():
                squares[name][side] += float((found[name].double() - wanted).square().sum())
    errors = {}
    for name, sums in squares.items():
        ours, peers = (math.sqrt(sums[side] / sums["exact"]) for side in scans)
        errors[name] = {"ours": ours, "peer": peers, "within_bound": ours <= allowed(workload.dtype, name, peers)}
    return {"errors": errors}


def describe(row: Json) -> str:
    return "  ".join(
        f"{name} {error['ours']:.1e}/{error['peer']:.1e}{'' if error['within_bound'] else ' OVER'}"
        for name, error in row["errors"].items()
    )


def main() -> int:
    options = runner.parser(__doc__, "accuracy")
    options.add_argument("--forward-only", action="store_true")
    given = options.parse_args()
    workloads = runner.choose(ACCURACY, ACCURACY, given.only)
    peer.location()
    report, worker = runner.Report(given), runner.Worker(given.timeout)
    try:
        worker.run(warm_up, workloads, not given.forward_only)
        print("‖error‖ / ‖reference‖, ours/mamba_ssm's", flush=True)
        for workload in workloads:
            report.add(workload, worker.run(measure, given.bundle, workload, not given.forward_only), describe)
    finally:
        worker.close()
    over = sum(not error["within_bound"] for row in report.data["rows"] for error in row.get("errors", {}).values())
    print(f"{over} results are over their bound, and {report.failures} workloads failed")
    return int(over + report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
