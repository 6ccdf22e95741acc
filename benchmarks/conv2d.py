"""Times conv2d on bf16 channels-last images beside cuDNN, which may try its algorithms first."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from . import runner, timing
from .correctness import relative_error
from .runner import Json

TOLERANCE = 2**-8  # of ‖error‖/‖reference‖, for results that are rounded to bf16 once
COLUMNS = ("ours µs", "TFLOP/s", "host µs", "cuDNN µs", "speed-up")


@dataclass(frozen=True)
class Layer:
    """A kernel that is as large as its stride has no padding, and a bias."""

    side: int
    channels: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1
    batch: int = 64
    backward: bool = False

    @property
    def name(self) -> str:
        shape = f"{self.side}-{self.channels}x{self.outputs}-k{self.kernel}s{self.stride}"
        return shape + f"g{self.groups}" * (self.groups > 1) + "-bwd" * self.backward

    @property
    def cuts_patches(self) -> bool:
        return self.kernel == self.stride > 1

    @property
    def flops(self) -> int:
        products = self.batch * (self.side // self.stride * self.kernel) ** 2 * self.channels * self.outputs
        return 2 * products // self.groups * (3 if self.backward else 1)

    def inputs(self, device: torch.device) -> list[torch.Tensor]:
        """The result's gradient, the images, the weight and any bias."""
        side, terms = self.side // self.stride, (self.kernel, self.kernel, self.channels // self.groups)
        shapes = (self.batch, side, side, self.outputs), (self.batch, self.side, self.side, self.channels)
        new = partial(torch.randn, device=device, dtype=torch.bfloat16)
        tensors = [*map(new, shapes), new((self.outputs, *terms)) / math.sqrt(math.prod(terms))]
        return [tensor.permute(0, 3, 1, 2) for tensor in tensors] + [new(self.outputs)] * self.cuts_patches


def _stage(side: int, width: int) -> list[Layer]:
    """A stage of ResNet-50 after the first. Its first block halves the side."""
    first = Layer(2 * side, 2 * width, width), Layer(2 * side, width, width, 3, 2)
    others = Layer(side, width, 4 * width), Layer(side, 4 * width, width), Layer(side, width, width, 3)
    return [*first, Layer(2 * side, 2 * width, 4 * width, 1, 2), *others]


RESNET = [Layer(224, 3, 64, 7, 2), Layer(56, 64, 64), Layer(56, 64, 64, 3), Layer(56, 64, 256), Layer(56, 256, 64)]
RESNET += [*_stage(28, 128), *_stage(14, 256), *_stage(7, 512)]
LAYERS = [*RESNET, Layer(224, 3, 768, 16, 16)]
GROUPED = [Layer(56, 144, 144, 3, 1, 144), Layer(14, 384, 384, 7, 1, 384), Layer(14, 512, 512, 3, 1, 32)]


def step(convolve: Callable[..., Any], layer: Layer, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    leaves = [tensor.detach().requires_grad_(layer.backward) for tensor in tensors[1:]]
    padding = 0 if layer.cuts_patches else layer.kernel // 2
    out = convolve(*leaves, stride=layer.stride, padding=padding, groups=layer.groups)
    return out, *(torch.autograd.grad(out, leaves, tensors[0]) if layer.backward else ())


def check(results: Sequence[torch.Tensor], layer: Layer, tensors: Sequence[torch.Tensor]) -> None:
    with torch.backends.cudnn.flags(enabled=False):  # which would try its algorithms in float64 too
        exact = step(functional.conv2d, layer, [tensor.double() for tensor in tensors])
    errors = [relative_error(got.detach(), wanted.detach()) for got, wanted in zip(results, exact, strict=True)]
    if not all(error < TOLERANCE for error in errors):
        raise AssertionError(f"the results are off by {errors}")


def measure(bundle: Path, layer: Layer) -> Json:
    torch.backends.cudnn.benchmark = True
    tensors = layer.inputs(timing.DEVICE)
    ours, theirs = (partial(step, each.conv2d, layer, tensors) for each in (runner.load(bundle), functional))
    replays = {"ours": timing.Replay(ours), "cudnn": timing.Replay(theirs)}
    check(replays["ours"](), layer, tensors)
    times = {name: statistics.median(each) for name, each in timing.every_gpu_ms(replays, flushes=2).items()}
    rate, host = layer.flops / times["ours"] / 1e9, timing.host_us(ours)
    return {"ms": times, "tflops": rate, "host_us": host, "speedup": times["cudnn"] / times["ours"]}


def describe(row: Json) -> str:
    ours, theirs = row["ms"]["ours"] * 1e3, row["ms"]["cudnn"] * 1e3
    return f"{ours:9.1f}{row['tflops']:9.0f}{row['host_us']:9.0f}{theirs:9.1f}{row['speedup']:9.2f}"


def main() -> int:
    options = runner.parser(__doc__, "conv2d")
    options.add_argument("--batch", type=int, default=64, choices=[2**power for power in range(10)])
    options.add_argument("--backward", action="store_true", help="time each layer with its gradients")
    given = options.parse_args()
    sets = {
        label: [replace(layer, batch=given.batch, backward=given.backward) for layer in layers]
        for label, layers in (("ResNet-50 and a patch embedding", LAYERS), ("grouped", GROUPED))
    }
    known = [layer for layers in sets.values() for layer in layers]
    layers, report = runner.choose(known, known, given.only), runner.Report(given)
    print(f"{'side-in x out-kernel':<26}" + "".join(f"{column:>9}" for column in COLUMNS), flush=True)
    with contextlib.closing(runner.Worker(given.timeout)) as worker:
        for layer in layers:
            report.add(layer, worker.run(measure, given.bundle, layer), describe)
    report.data["speedups"] = runner.speedups(report.data["rows"], sets)
    report.save()
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
