"""The scan of the torch-cpu variant beside transformers' own fallback, forward and with backward."""

from __future__ import annotations

import argparse
import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.models.mamba2 import modeling_mamba2

from ssd_qualify import bundle
from ssd_qualify.errors import Refusal

from .runner import choose

PEER_CHUNKS = (64, 128, 256)


class Workload(NamedTuple):
    name: str
    batch: int
    length: int
    heads: int
    headdim: int
    groups: int
    dstate: int


WORKLOADS = (
    Workload("130m", 1, 1024, 24, 64, 1, 128),
    Workload("130m-8k", 1, 8192, 24, 64, 1, 128),
    Workload("130m-short", 32, 24, 24, 64, 1, 128),
    Workload("2.7b", 1, 1024, 80, 64, 1, 128),
    Workload("grouped", 2, 512, 32, 64, 8, 128),
    Workload("small", 4, 512, 8, 32, 1, 32),
    Workload("tiny", 16, 128, 4, 16, 1, 16),
)


def draw(workload: Workload) -> dict[str, torch.Tensor]:
    _, batch, length, heads, headdim, groups, dstate = workload
    torch.manual_seed(0)
    return {
        "x": torch.randn(batch, length, heads, headdim),
        "dt": torch.randn(batch, length, heads),
        "A": torch.empty(heads).uniform_(-16, -1),
        "B": torch.randn(batch, length, groups, dstate),
        "C": torch.randn(batch, length, groups, dstate),
        "D": torch.randn(heads),
        "dt_bias": torch.empty(heads).uniform_(-5, -4),
    }


def step(scan: Callable[..., Any], chunk: int, given: dict[str, torch.Tensor], backward: bool) -> list[torch.Tensor]:
    """The output, then the gradients if they are asked for."""
    *operands, D, bias = leaves = [tensor.detach().requires_grad_(backward) for tensor in given.values()]
    out = scan(*operands, chunk, D=D, dt_bias=bias, dt_softplus=True)
    return [out, *(torch.autograd.grad(out, leaves, given["x"]) if backward else ())]


def milliseconds(calls: Mapping[str, Callable[[], list[torch.Tensor]]], rounds: int) -> dict[str, float]:
    """Median times, in rounds that go A B B A. First, all must give the results of the first."""
    first, *others = calls
    expected = calls[first]()
    for name in others:
        for result, value in zip(calls[name](), expected, strict=True):
            if not (result - value).norm() <= 1e-3 * value.norm():
                raise SystemExit(f"{first} and {name} disagree")
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for name in [*calls, *reversed(list(calls))] * rounds:
        start = time.perf_counter()
        calls[name]()
        seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) * 1e3 for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?", default=Path("result"))
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/cpu.json"), help="it is replaced")
    parser.add_argument("--only", nargs="+", metavar="GLOB", help="the workloads with these names")
    parser.add_argument("--rounds", type=int, default=2, help="each times every contender twice")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error(f"--rounds is {given.rounds}, but must be at least 1")
    if not (given.bundle / "torch-cpu").is_dir():
        parser.error(f"{given.bundle} has no torch-cpu; run `nix build`")
    try:
        workloads = choose(WORKLOADS, WORKLOADS, given.only)
    except Refusal as refusal:
        parser.error(str(refusal))
    ours = bundle.load(given.bundle / "torch-cpu").mamba_chunk_scan_combined
    peer = modeling_mamba2.mamba2_chunk_scan

    versions = {name: metadata.version(name) for name in ("torch", "transformers")}
    rows: list[dict[str, Any]] = []
    report = {"machine": platform.machine(), "threads": torch.get_num_threads(), **versions, "rows": rows}
    given.output.parent.mkdir(parents=True, exist_ok=True)
    print(f"{'float32':12}{'pass':20}{'ours, ms':>10}{'peer, ms':>10}{'its chunk':>11}{'speed-up':>10}")
    for workload in workloads:
        tensors = draw(workload)
        for backward, label in ((False, "forward"), (True, "forward + backward")):
            calls = {"ours": partial(step, ours, 256, tensors, backward)}
            calls.update({str(chunk): partial(step, peer, chunk, tensors, backward) for chunk in PEER_CHUNKS})
            times = milliseconds(calls, given.rounds)
            own, best = times.pop("ours"), min(times, key=times.__getitem__)
            print(f"{workload.name:12}{label:20}{own:10.1f}{times[best]:10.1f}{best:>11}{times[best] / own:9.2f}×")
            rows.append({**workload._asdict(), "pass": label, "ms": own, "peer_ms_by_chunk": times})
            given.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
