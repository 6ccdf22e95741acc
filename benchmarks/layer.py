"""Times prefill, decode and a training step of a 2.7B model's layer, beside that layer on mamba_ssm and cuBLAS."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import layer_steps, peer, runner, timing
from .correctness import Results, check_start, relative_error, upstream_for
from .decode import BLOCK, step_times
from .layer_steps import Step
from .peer_runner import beside_peer
from .runner import Json
from .workloads import LAYERS, Layer

MIB = 1 << 20
SAMPLE = 300  # the tokens, at the start of the last row, that are held to float64
# Sums that can cancel have no relative error to hold.
HELD = ("y", "u", "in", "taps", "norm", "out")
# One rounding to e4m3 errs by 2.7% in the root mean square, and a product has two. The output is linear in four results
# of the first projection and then passes the second, which makes about √10 · 2.7%.
FP8_TOLERANCE = 0.12
COLUMNS = ("ms", "tokens/s", "host µs", "peak MiB", "speed-up")


def step_on(kernels: Any, layer: Layer, given: Results, upstream: torch.Tensor, chunk_size: int) -> Step:
    if layer.phase == "train":
        return partial(layer_steps.train, kernels, layer, given, upstream, chunk_size)
    if layer.phase == "prefill":
        return layer_steps.prefill(kernels, layer, given, chunk_size)
    return layer_steps.decode(kernels, layer, given)


def peer_steps(k: Any, layer: Layer, given: Results, upstream: torch.Tensor) -> dict[str, Step]:
    sizes = peer.CHUNK_SIZES[:1] if layer.phase == "decode" else peer.CHUNK_SIZES
    return {str(size): step_on(layer_steps.peer_kernels(k), layer, given, upstream, size) for size in sizes}


def inputs_of(layer: Layer) -> tuple[Results, torch.Tensor]:
    given = layer_steps.tensors_of(layer, timing.DEVICE)
    return given, upstream_for({"x": given["u"]})


def warm_up(bundle: Path, layers: Sequence[Layer]) -> Json:
    k = runner.load(bundle)
    peer.precompile(step for layer in layers for step in peer_steps(k, layer, *inputs_of(layer)).values())
    return peer.report_convolution()


def check(layer: Layer, replay: Step, given: Results, upstream: torch.Tensor) -> dict[str, float]:
    """Raises unless all is finite and a sample matches float64. A decode step must have run exactly once."""
    if layer.phase == "decode":
        for _ in range(BLOCK):
            replay()
        wanted = layer_steps.exact(layer, {**given, "u": given["u"][-1:].expand(-1, BLOCK + 2, -1)})
        wanted["y"] = wanted["y"][:, -1:]
    else:
        sample = {**given, "u": given["u"][-1:, :SAMPLE]}
        wanted = layer_steps.exact(layer, sample, upstream[-1:, :SAMPLE] if layer.phase == "train" else None)
    held = {name: wanted[name] for name in HELD if name in wanted}
    return check_start(replay, held, ("y", "u"), upstream if layer.phase == "train" else None, SAMPLE)


def check_fp8(layer: Layer, replay: Step, given: Results) -> dict[str, float]:
    wanted = layer_steps.exact(layer, {**given, "u": given["u"][-1:, :SAMPLE]})["y"]
    errors = {"y": relative_error(replay()["y"][-1:, :SAMPLE], wanted)}
    if not errors["y"] < FP8_TOLERANCE:
        raise AssertionError(f"errors against float64 are {errors}")
    return errors


def measure(bundle: Path, layer: Layer, with_peer: bool) -> Json:
    torch.cuda.empty_cache()
    k, (given, upstream) = runner.load(bundle), inputs_of(layer)
    steps, caches = {"ours": step_on(k, layer, given, upstream, 256)}, {}
    if layer.phase != "train":
        steps["exact"], caches["exact"] = layer_steps.streamed(k, layer, given)
    if layer.phase == "prefill" and hasattr(k, "quantize"):
        steps["fp8"] = step_on(layer_steps.in_fp8(k, given), layer, given, upstream, 256)
    theirs = peer_steps(k, layer, given, upstream) if with_peer else {}
    steps.update(theirs)
    replays = {name: timing.Replay(step) for name, step in steps.items()}
    errors = {
        name: check_fp8(layer, replay, given) if name == "fp8" else check(layer, replay, given, upstream)
        for name, replay in replays.items()
    }
    if layer.phase == "decode":
        times = {name: side["us"] / 1e3 for name, side in step_times(replays, caches).items()}
    else:
        times = timing.gpu_ms(replays)

    def side(name: str) -> Json:
        measured = {"host_us": timing.host_us(steps[name], rounds=1), "peak_bytes": timing.peak_bytes(steps[name])}
        speed = layer.batch * layer.length / times[name] * 1e3
        return {"ms": times[name], "tokens_per_second": speed, **measured, "off_by": errors[name]}

    row = {name: side(name) for name in steps if name not in theirs}
    if theirs:
        best = min(theirs, key=times.__getitem__)
        for ours in row.values():
            ours["speedup"] = times[best] / ours["ms"]
        row["peer"] = side(best)
        if layer.phase != "decode":
            row["peer"].update(chunk_size=int(best), ms_by_chunk_size={name: times[name] for name in theirs})
    return row


def describe(row: Json) -> str:
    lines = []
    for name in filter(row.__contains__, ("ours", "exact", "fp8", "peer")):
        side = row[name]
        text = f"{name:<6}{side['ms']:10.3f}{side['tokens_per_second']:10.0f}{side['host_us']:10.0f}"
        lines.append(
            f"{text}{side['peak_bytes'] / MIB:10.0f}" + (f"{side['speedup']:10.2f}" if "speedup" in side else "")
        )
    return f"\n{'':<26}".join(lines)


def main() -> int:
    heading = f"\n{'':<32}" + "".join(f"{column:>10}" for column in COLUMNS)
    return beside_peer("layer", __doc__, LAYERS, heading, warm_up, measure, describe)


if __name__ == "__main__":
    runner.exit_with(main)
