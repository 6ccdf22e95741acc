"""Times an engine's decode step: the exact scan, the plain update and the convolution, for 64 heads of 64 × 128.

A CUDA graph holds many layers, each with states of its own, so that none stays in L2. Times are for one layer.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import runner, timing
from .decode import BLOCK, TOKENS, update_arguments
from .runner import Json
from .workloads import Inputs, Scan

HEADS, HEADDIM, GROUPS, DSTATE, WIDTH = 64, 64, 8, 128, 4
Steps = list[Callable[[], Any]]


@dataclass(frozen=True)
class Batch:
    size: int
    layers: int

    @property
    def name(self) -> str:
        return f"batch-{self.size}"


BATCHES = (Batch(1, 64), Batch(16, 8), Batch(64, 4), Batch(256, 2))


def _zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=timing.DEVICE)


def _check(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(got, expected):
        raise AssertionError(f"the {name} does not give the bits of its reference")


def exact_steps(k: Any, batch: Batch, inputs: Inputs, slots: torch.Tensor) -> Steps:
    """The last of them moves every sequence on by a token. Each has closed a block, as most of an engine's have."""
    sizes, lengths = (HEADS, HEADDIM, GROUPS, DSTATE), torch.full_like(slots, BLOCK)
    page = k.PagedStreamCache.page_bytes(*sizes, dtype=torch.bfloat16)
    pools = _zeros(batch.layers, batch.size, page, dtype=torch.uint8)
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


def update_steps(k: Any, batch: Batch, inputs: Inputs, slots: torch.Tensor, dtype: torch.dtype) -> Steps:
    pools = _zeros(batch.layers, batch.size, HEADS, HEADDIM, DSTATE, dtype=dtype).normal_()
    token = {**inputs, **{name: inputs[name][:, -1] for name in TOKENS}}
    steps: Steps = [partial(k.paged_decode, pool, **token, slots=slots) for pool in pools]
    expected = k.selective_state_update(pools[0].clone(), **update_arguments(inputs))
    _check("update", steps[0](), expected)
    return steps


def conv_steps(k: Any, batch: Batch, slots: torch.Tensor) -> Steps:
    dim, layers = HEADS * HEADDIM + 2 * GROUPS * DSTATE, 8 * batch.layers
    pools, weights = _zeros(layers, batch.size, WIDTH - 1, dim).normal_().mT, _zeros(layers, dim, WIDTH).normal_()
    x, bias = _zeros(batch.size, dim).normal_(), _zeros(dim).normal_()
    steps: Steps = [
        partial(k.paged_conv, pool, x, weight, bias, slots, activation="silu")
        for pool, weight in zip(pools, weights, strict=True)
    ]
    expected = k.causal_conv1d_update(x, pools[0].clone(), weights[0], bias, "silu")
    _check("convolution", steps[0](), expected)
    return steps


def microseconds(steps: Steps) -> float:
    """Of all the steps, in the mean over the positions of a block."""
    replay = timing.Replay(lambda: [step() for step in steps][-1])
    replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(BLOCK):
        replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / BLOCK * 1e6


def measure(bundle: Path, batch: Batch) -> Json:
    k, slots = runner.load(bundle), torch.arange(batch.size, dtype=torch.int32, device=timing.DEVICE)
    drawn = Scan(batch.name, batch.size, BLOCK + 1, HEADS, GROUPS).inputs(timing.DEVICE)
    inputs = {name: drawn[name] for name in (*TOKENS, "A", "D", "dt_bias", "dt_softplus")}
    times = {"exact": microseconds(exact_steps(k, batch, inputs, slots)) / batch.layers}
    for name, dtype in (("float32", torch.float32), ("bf16", torch.bfloat16)):
        times[name] = microseconds(update_steps(k, batch, inputs, slots, dtype)) / batch.layers
    convolutions = conv_steps(k, batch, slots)
    return {"us": {**times, "conv": microseconds(convolutions) / len(convolutions)}}


def main() -> int:
    given = runner.parser(__doc__, "serving").parse_args()
    batches, report = runner.choose(BATCHES, BATCHES, given.only), runner.Report(given)
    print(
        f"{'µs a layer':<26}" + "".join(f"{column:>9}" for column in ("exact", "float32", "bf16", "conv")), flush=True
    )
    with contextlib.closing(runner.Worker(given.timeout)) as worker:
        for batch in batches:
            result = worker.run(measure, given.bundle, batch)
            report.add(batch, result, lambda row: "".join(f"{us:9.1f}" for us in row["us"].values()))
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
