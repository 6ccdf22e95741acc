"""Times an engine's kernels for 64 heads of 64 × 128, beside vLLM's and FlashInfer's where they import.

A decode step's CUDA graph holds many layers, each with states of its own, so that none stays in L2. Times are for one
layer. The peer of the exact step is ReplaySSM with float32 states, which is not exact. FlashInfer's time is
that of its fastest algorithm.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import runner, serving_peers, timing
from .correctness import TOLERANCE, relative_error
from .decode import BLOCK, TOKENS, update_arguments
from .runner import Json
from .workloads import Inputs, Scan

HEADS, HEADDIM, GROUPS, DSTATE, WIDTH = 64, 64, 8, 128, 4
STATES = {"float32": torch.float32, "bf16": torch.bfloat16}
PREFILLED, ROUNDS = 8192, 3
Steps = list[Callable[[], Any]]
Contenders = dict[str, Steps]  # a peer that is not installed has no steps


@dataclass(frozen=True)
class Batch:
    size: int
    layers: int

    @property
    def name(self) -> str:
        return f"batch-{self.size}"


@dataclass(frozen=True)
class Prefill:
    sequences: int

    @property
    def name(self) -> str:
        return f"prefill-{self.sequences}"


WORKLOADS = (Batch(1, 64), Batch(16, 8), Batch(64, 4), Batch(256, 2), Prefill(1), Prefill(8), Prefill(64))


def _zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=timing.DEVICE)


def _check(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(got, expected):
        raise AssertionError(f"the {name} does not give the bits of its reference")


def _check_peer(name: str, steps: Steps, expected: torch.Tensor) -> Steps:
    if steps and not relative_error(steps[0](), expected.double()) < TOLERANCE:
        raise AssertionError(f"{name} does not give what ours does")
    return steps


def _states(layers: int, sequences: int, dtype: torch.dtype) -> torch.Tensor:
    return _zeros(layers, sequences + 1, HEADS, HEADDIM, DSTATE, dtype=dtype).normal_()


def exact_steps(k: Any, batch: Batch, inputs: Inputs, slots: torch.Tensor) -> Steps:
    """The last of them moves every sequence on by a token. Each has closed a block, as most of an engine's have."""
    sizes, lengths = (HEADS, HEADDIM, GROUPS, DSTATE), torch.full_like(slots, BLOCK)
    page = k.PagedStreamCache.page_bytes(*sizes, dtype=torch.bfloat16)
    pools = _zeros(batch.layers, batch.size + 1, page, dtype=torch.uint8)
    scans = [
        partial(k.PagedStreamCache(pool, *sizes, dtype=torch.bfloat16).scan, slots=slots, seq_lens=lengths)
        for pool in pools
    ]
    for scan in scans:
        scan(**{**inputs, **{name: inputs[name][:, :BLOCK] for name in TOKENS}})
    lengths += 1
    steps: Steps = [partial(scan, **{**inputs, **{name: inputs[name][:, BLOCK:] for name in TOKENS}}) for scan in scans]
    whole = k.mamba_chunk_scan_combined(**inputs, chunk_size=BLOCK)
    for step in steps:
        _check("exact step", step(), whole[:, BLOCK:])
    lengths += 1
    return [*steps, partial(lengths.add_, 1)]


def update_steps(
    k: Any, batch: Batch, inputs: Inputs, slots: torch.Tensor, dtype: torch.dtype, peers: dict[str, Any]
) -> Contenders:
    pools, expanded = _states(batch.layers, batch.size, dtype), update_arguments(inputs)
    token = {**inputs, **{name: inputs[name][:, -1] for name in TOKENS}}
    steps: Steps = [partial(k.paged_decode, pool, **token, slots=slots) for pool in pools]
    first = pools[0].clone()
    expected, theirs = k.selective_state_update(first[1:].clone(), **expanded), {}
    for name, peer in peers.items():
        theirs[name] = _check_peer(f"the update of {name}", peer(pools, expanded, slots), expected)
        pools[0] = first
    _check("update", steps[0](), expected)
    return {"ours": steps, **theirs}


def conv_steps(k: Any, batch: Batch, slots: torch.Tensor) -> Contenders:
    dim, layers = HEADS * HEADDIM + 2 * GROUPS * DSTATE, 8 * batch.layers
    pools, weights = _zeros(layers, batch.size + 1, WIDTH - 1, dim).normal_().mT, _zeros(layers, dim, WIDTH).normal_()
    x, bias = _zeros(batch.size, dim).normal_(), _zeros(dim).normal_()
    steps: Steps = [
        partial(k.paged_conv, pool, x, weight, bias, slots, activation="silu")
        for pool, weight in zip(pools, weights, strict=True)
    ]
    expected = k.causal_conv1d_update(x, pools[0, 1:].clone(), weights[0], bias, "silu")
    theirs = serving_peers.convolutions(pools.clone(), x, weights, bias, slots)
    _check("convolution", steps[0](), expected)
    return {"ours": steps, "vllm": _check_peer("vLLM's convolution", theirs, expected)}


def prefill_steps(k: Any, inputs: Inputs, slots: torch.Tensor, dtype: torch.dtype) -> Contenders:
    pool, tokens = _states(1, len(slots), dtype)[0], {**inputs, **{name: inputs[name].flatten(0, 1) for name in TOKENS}}
    offsets = torch.nn.functional.pad(slots, (1, 0)) * inputs["x"].shape[1]
    step = partial(k.paged_prefill, pool, **tokens, slots=slots, cu_seqlens=offsets, has_initial_state=slots < 0)
    expected = k.mamba_chunk_scan_combined(**inputs, chunk_size=BLOCK).flatten(0, 1)
    _check("prefill", step(), expected)
    theirs = serving_peers.prefill(pool, tokens, slots, offsets)
    return {"ours": [step], "vllm": _check_peer("vLLM's prefill", theirs, expected)}


def microseconds(contenders: Contenders) -> dict[str, float]:
    """Of all of a contender's steps, in the mean over the positions of a block. The contenders take turns."""

    def run(steps: Steps) -> Any:
        return [step() for step in steps][-1]

    replays = {name: timing.Replay(partial(run, steps)) for name, steps in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in replays}
    for turn in range(ROUNDS):
        for name in list(replays)[:: -1 if turn % 2 else 1]:
            replays[name]()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(BLOCK):
                replays[name]()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / BLOCK * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def _times(contenders: Contenders, layers: int) -> Json:
    found = microseconds({name: steps for name, steps in contenders.items() if steps})
    times = {name: us / layers for name, us in found.items()}
    algorithms = [us for name, us in times.items() if name.startswith("flashinfer")]
    return {**times, "flashinfer": min(algorithms)} if algorithms else times


def measure(bundle: Path, workload: Batch | Prefill) -> Json:
    k, count = runner.load(bundle), workload.size if isinstance(workload, Batch) else workload.sequences
    slots = torch.arange(1, count + 1, dtype=torch.int32, device=timing.DEVICE)
    length = BLOCK + 1 if isinstance(workload, Batch) else PREFILLED // count
    drawn = Scan(workload.name, count, length, HEADS, GROUPS).inputs(timing.DEVICE)
    inputs = {name: drawn[name] for name in (*TOKENS, "A", "dt_softplus")}
    inputs.update(D=drawn["D"].bfloat16(), dt_bias=drawn["dt_bias"].bfloat16())  # as vLLM's layer keeps them
    if isinstance(workload, Prefill):
        return {"us": {name: _times(prefill_steps(k, inputs, slots, dtype), 1) for name, dtype in STATES.items()}}
    update, layers = partial(update_steps, k, workload, inputs, slots), workload.layers
    replays = update(torch.float32, {"ReplaySSM": serving_peers.replays})["ReplaySSM"]
    times = {"exact": _times({"ours": exact_steps(k, workload, inputs, slots), "vllm": replays}, layers)}
    peers: dict[str, Any] = {"vllm": serving_peers.updates}
    for algorithm in serving_peers.ALGORITHMS:
        peers[f"flashinfer {algorithm}"] = partial(serving_peers.flashinfer_updates, algorithm=algorithm)
    times.update({name: _times(update(dtype, peers), layers) for name, dtype in STATES.items()})
    convolutions = conv_steps(k, workload, slots)
    return {"us": {**times, "conv": _times(convolutions, len(convolutions["ours"]))}}


def describe(row: Json) -> str:
    line = ""
    for name, us in row["us"].items():
        theirs = ", ".join(f"{us[peer]:.1f}" for peer in ("vllm", "flashinfer") if peer in us)
        line += f"{name} {us['ours']:.1f}{f' ({theirs})' if theirs else ''}".ljust(30)
    return line


def main() -> int:
    given = runner.parser(__doc__, "serving").parse_args()
    workloads, report = runner.choose(WORKLOADS, WORKLOADS, given.only), runner.Report(given)
    report.data["versions"].update({name: runner.version(name) for name in ("vllm", "flashinfer-python")})
    print("µs a layer, and vLLM's and FlashInfer's in parentheses", flush=True)
    with contextlib.closing(runner.Worker(given.timeout)) as worker:
        for workload in workloads:
            report.add(workload, worker.run(measure, given.bundle, workload), describe)
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
