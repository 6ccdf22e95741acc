"""The main function of a benchmark that is one table of workloads, each beside mamba_ssm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import peer, runner, twins
from .runner import Json


def beside_peer(
    name: str,
    description: str | None,
    known: Sequence[Any],
    heading: str,
    warm_up: Callable[[Path, Sequence[Any]], Json],
    measure: Callable[[Path, Any, bool], Json],
    describe: Callable[[Json], str],
    sets: Mapping[str, Sequence[Any]] | None = None,
    measure_twins: Callable[[Path, Any, bool], Json] | None = None,
) -> int:
    """`warm_up` compiles the peer's kernels, and returns what the report should say of it. `sets` get summaries."""
    options = runner.parser(description, name)
    options.add_argument("--no-peer", action="store_true", help="leave mamba_ssm out")
    if measure_twins:
        options.add_argument("--twins", action="store_true", help=twins.HELP)
    given = options.parse_args()
    measure = measure_twins if measure_twins and given.twins else measure
    workloads = runner.choose(known, known, given.only)
    if not given.no_peer:
        peer.location()
    worker = runner.Worker(given.timeout)
    try:
        worker.start("fork")
        report = runner.Report(given)
        if not given.no_peer:
            report.data["peer"] = worker.run(warm_up, given.bundle, workloads)
        print(heading, flush=True)
        for workload in workloads:
            report.add(workload, worker.run(measure, given.bundle, workload, not given.no_peer), describe)
        if sets:
            report.data["summary"] = runner.speedups(report.data["rows"], sets)
            report.save()
    finally:
        worker.close()
    return int(report.failures > 0)
