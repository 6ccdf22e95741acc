"""Times a block's residual add and RMSNorm on bf16 activations, beside torch's separate steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from . import runner, timing
from .correctness import relative_error
from .runner import Json

TOLERANCE = 2**-7  # of ‖error‖/‖reference‖, for results that are rounded to bf16 up to three times
COLUMNS = ("ours µs", "floor µs", "host µs", "torch µs", "speed-up")


@dataclass(frozen=True)
class Block:
    rows: int
    width: int
    residual: str
    backward: bool

    @property
    def name(self) -> str:
        return f"{self.residual}-{self.rows}x{self.width}" + "-bwd" * self.backward

    @property
    def least_bytes(self) -> int:
        """A bf16 residual shares x's gradient."""
        forward, backward = (12, 16) if self.residual == "float32" else (8, 8)
        return self.rows * self.width * (forward + backward * self.backward)


BLOCKS = [
    Block(rows, width, residual, backward)
    for residual in ("float32", "bfloat16")
    for rows, backward in ((1, False), (8192, False), (8192, True))
    for width in (768, 2048, 2560, 4096, 8192)
]


def in_torch(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return functional.rms_norm(total.to(x.dtype), weight.shape, weight, 1e-6), total


def step(norm: Callable[..., Any], tensors: list[torch.Tensor], backward: bool) -> tuple[torch.Tensor, ...]:
    """`tensors` are x, the weight, the residual, and the gradients of both results."""
    leaves = [tensor.detach().requires_grad_(backward) for tensor in tensors[:3]]
    results = norm(*leaves)
    return *results, *(torch.autograd.grad(results, leaves, tensors[3:]) if backward else ())


def measure(bundle: Path, block: Block) -> Json:
    k, shape = runner.load(bundle), (2, block.rows, block.width)
    x, dy = torch.randn(shape, device=timing.DEVICE, dtype=torch.bfloat16)
    residual, d_total = torch.randn(shape, device=timing.DEVICE, dtype=getattr(torch, block.residual))
    tensors = [x, torch.randn_like(x[0]), residual, dy, d_total]
    ours = partial(step, lambda x, w, r: k.rms_norm_fn(x, w, None, r, prenorm=True), tensors, block.backward)
    replays = {"ours": timing.Replay(ours), "torch": timing.Replay(partial(step, in_torch, tensors, block.backward))}
    exact = step(in_torch, [tensor.double() for tensor in tensors], block.backward)
    errors = [relative_error(got, wanted) for got, wanted in zip(replays["ours"](), exact, strict=True)]
    if not all(error < TOLERANCE for error in errors):
        raise AssertionError(f"the results are off by {errors}")
    times, floor_ms = timing.gpu_ms(replays), block.least_bytes / timing.copy_bytes_per_second() * 1e3
    return {"ms": times, "floor_ms": floor_ms, "host_us": timing.host_us(ours)}


def describe(row: Json) -> str:
    ours, theirs = row["ms"]["ours"] * 1e3, row["ms"]["torch"] * 1e3
    return f"{ours:9.1f}{row['floor_ms'] * 1e3:9.1f}{row['host_us']:9.0f}{theirs:9.1f}{theirs / ours:9.2f}"


def main() -> int:
    given = runner.parser(__doc__, "residual_norm").parse_args()
    blocks, report = runner.choose(BLOCKS, BLOCKS, given.only), runner.Report(given)
    print(f"{'residual-rows x width':<26}" + "".join(f"{column:>9}" for column in COLUMNS), flush=True)
    with contextlib.closing(runner.Worker(given.timeout)) as worker:
        for block in blocks:
            report.add(block, worker.run(measure, given.bundle, block), describe)
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
