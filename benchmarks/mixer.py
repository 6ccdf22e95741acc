"""Times the fused layer between its projections, and its convolution and norm alone, beside the peers'."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import layer_steps, mixer_steps, peer, runner, timing
from .correctness import Results, check_start
from .layer_steps import Step
from .peer_runner import beside_peer
from .runner import Json
from .workloads import PART_SETS, PARTS, Part

MIB = 1 << 20
SAMPLE = 300  # the tokens, at the start of the last row, that are held to float64
COLUMNS = ("ours µs", "floor µs", "host µs", "peak MiB", "peer µs", "host µs", "peak MiB", "speed-up")


def peer_steps(k: Any, part: Part, given: Results, upstream: torch.Tensor | None) -> dict[str, Step]:
    """By chunk size. There is none for the convolution, if the peer's would be this bundle's own."""
    if part.step == "conv" and not peer.has_convolution():
        return {}
    kernels, sizes = layer_steps.peer_kernels(k), peer.CHUNK_SIZES[: None if part.step == "fused" else 1]
    return {str(size): partial(mixer_steps.run, kernels, part, given, upstream, size) for size in sizes}


def peer_calls(k: Any, parts: Sequence[Part]) -> Iterator[Step]:
    for part in parts:
        yield from peer_steps(k, part, *mixer_steps.inputs_of(part, timing.DEVICE)).values()


def warm_up(bundle: Path, parts: Sequence[Part]) -> Json:
    peer.precompile(peer_calls(runner.load(bundle), parts))
    return peer.report_convolution()


def check(part: Part, replay: Step, given: Results, upstream: torch.Tensor | None) -> dict[str, float]:
    """Raises unless all is finite and a sample matches float64."""
    sample = {name: t[-1:, :SAMPLE] if name in mixer_steps.PER_TOKEN else t for name, t in given.items()}
    wanted = mixer_steps.exact(part, sample, None if upstream is None else upstream[-1:, :SAMPLE])
    # The heads' parameters have gradients that are sums which can cancel, and so no relative error to hold.
    held = {name: value for name, value in wanted.items() if name not in mixer_steps.PER_HEAD}
    return check_start(replay, held, mixer_steps.PER_TOKEN, upstream, SAMPLE)


def measure(bundle: Path, part: Part, with_peer: bool) -> Json:
    torch.cuda.empty_cache()
    floor_ms = part.least_bytes / timing.copy_bytes_per_second() * 1e3
    k, (given, upstream) = runner.load(bundle), mixer_steps.inputs_of(part, timing.DEVICE)
    theirs = peer_steps(k, part, given, upstream) if with_peer else {}
    steps: dict[str, Step] = {"ours": partial(mixer_steps.run, k, part, given, upstream, 256), **theirs}
    replays = {name: timing.Replay(step) for name, step in steps.items()}
    errors = {name: check(part, replay, given, upstream) for name, replay in replays.items()}
    times = timing.gpu_ms(replays)

    def side(name: str) -> Json:
        measured = {"host_us": timing.host_us(steps[name], rounds=1), "peak_bytes": timing.peak_bytes(steps[name])}
        return {"ms": times[name], **measured, "off_by": errors[name]}

    row: Json = {"floor_ms": floor_ms, "ours": side("ours")}
    if theirs:
        best = min(theirs, key=times.__getitem__)
        row.update(peer=side(best), speedup=times[best] / times["ours"])
        if part.step == "fused":
            row["peer"].update(chunk_size=int(best), ms_by_chunk_size={name: times[name] for name in theirs})
    return row


def describe(row: Json) -> str:
    ours, theirs = row["ours"], row.get("peer")
    text = f"{ours['ms'] * 1e3:9.1f}{row['floor_ms'] * 1e3:9.1f}{ours['host_us']:9.0f}{ours['peak_bytes'] / MIB:9.0f}"
    if theirs:
        text += f"{theirs['ms'] * 1e3:9.1f}{theirs['host_us']:9.0f}{theirs['peak_bytes'] / MIB:9.0f}"
        text += f"{row['speedup']:9.2f}"
    return text


def main() -> int:
    heading = f"\n{'':<26}" + "".join(f"{column:>9}" for column in COLUMNS)
    return beside_peer("mixer", __doc__, PARTS, heading, warm_up, measure, describe, PART_SETS)


if __name__ == "__main__":
    runner.exit_with(main)
