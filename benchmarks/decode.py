"""Times one decode step: `selective_state_update` and StreamCache's exact step, beside mamba_ssm's and the floor."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import peer, runner, timing, twins
from .correctness import TOLERANCE, relative_error
from .peer_runner import beside_peer
from .runner import Json
from .workloads import DECODES, DTYPES, Decode, Inputs

BLOCK = 64  # an exact step's time depends on its position among this many tokens
SWEEPS = 3  # how often each position is timed
TOKENS = ("x", "dt", "B", "C")
COLUMNS = ("ours µs", "floor µs", "× floor", "host µs", "peer µs", "host µs", "speed-up")


def update_arguments(inputs: Inputs) -> Inputs:
    """The last token, with what a head shares expanded over its channels, as a Mamba-2 layer passes it."""
    x, dt, B, C = (inputs[name][:, -1] for name in TOKENS)
    per_head = {name: inputs[name][:, None].expand(x.shape[1:]) for name in ("D", "dt_bias")}
    A = inputs["A"][:, None, None].expand(*x.shape[1:], B.shape[2])
    return {"x": x, "dt": dt[..., None].expand(x.shape), "A": A, "B": B, "C": C, **per_head, "dt_softplus": True}


def new_state(workload: Decode) -> torch.Tensor:
    shape = (workload.batch, workload.heads, workload.headdim, workload.dstate)
    return torch.randn(shape, device=timing.DEVICE, dtype=DTYPES[workload.state_dtype])


def check_update(replay: Callable[[], torch.Tensor], state: torch.Tensor, given: Inputs) -> float:
    """Raises unless one more step gives float64's output and state for the last row."""
    x, dt, B, C = (given[name][-1].double() for name in TOKENS)
    B, C = (tensor.repeat_interleave(len(x) // len(tensor), 0)[:, None] for tensor in (B, C))
    step = torch.nn.functional.softplus(dt + given["dt_bias"])[..., None]
    wanted = (step * given["A"]).exp() * state[-1] + step * x[..., None] * B
    out = replay()
    errors = relative_error(out[-1], (wanted * C).sum(2) + given["D"] * x), relative_error(state[-1], wanted)
    if not (all(error < TOLERANCE for error in errors) and out.isfinite().all()):
        raise AssertionError(f"the output's and the state's errors against float64 are {errors}")
    return max(errors)


def exact_step(k: Any, workload: Decode, inputs: Inputs, window: int) -> tuple[Any, Callable[[], Any], timing.Replay]:
    """A cache that has taken `inputs`, and its step with their last token, shown to give the bits of one scan."""
    sizes = (workload.batch, workload.heads, workload.headdim, workload.groups, workload.dstate)
    cache = k.StreamCache(*sizes, dtype=inputs["x"].dtype, device=timing.DEVICE, window=window)
    slots = torch.arange(workload.batch, dtype=torch.int32, device=timing.DEVICE)
    cache.scan(**inputs, slots=slots)
    step = partial(cache.scan, **{**inputs, **{name: inputs[name][:, -1:] for name in TOKENS}}, slots=slots)
    replay = timing.Replay(step)
    outputs = torch.cat([replay().clone() for _ in range(BLOCK)], 1)
    order = torch.arange(int(cache.lengths()[0]), device=timing.DEVICE).clamp(max=inputs["x"].shape[1] - 1)
    whole = k.mamba_chunk_scan_combined(
        **{**inputs, **{name: inputs[name][:, order] for name in TOKENS}}, chunk_size=64
    )
    if not torch.equal(outputs, whole[:, -BLOCK:]):
        raise AssertionError(f"with window {window}, the steps do not give the bits of one scan")
    return cache, step, replay


def step_times(replays: Mapping[str, timing.Replay], caches: Mapping[str, Any]) -> dict[str, Json]:
    """Median times in µs. Each replay advances a cache, so its step has a median for each position, and their mean."""
    first = {name: int(cache.lengths()[0]) for name, cache in caches.items()}
    times = timing.every_gpu_ms(replays, SWEEPS * BLOCK // (2 * timing.REPLAYS), flushes=2)
    results: dict[str, Json] = {name: {"us": statistics.median(ms) * 1e3} for name, ms in times.items()}
    for name, start in first.items():
        each = [statistics.median(times[name][(at - start) % BLOCK :: BLOCK]) * 1e3 for at in range(BLOCK)]
        results[name] = {"us": statistics.mean(each), "best_us": min(each), "worst_us": max(each), "by_position": each}
    return results


def peer_calls(workloads: Sequence[Decode]) -> Iterator[Callable[[], Any]]:
    for workload in workloads:
        given = update_arguments(workload.scan(BLOCK).inputs(timing.DEVICE))
        yield partial(peer.state_update(), new_state(workload), **given)


def warm_up(bundle: Path, workloads: Sequence[Decode]) -> Json:
    peer.precompile(peer_calls(workloads), of="selective_state_update")
    return {}


def measure(bundle: Path, workload: Decode, with_peer: bool) -> Json:
    torch.manual_seed(0)
    k, inputs = runner.load(bundle), workload.scan(BLOCK).inputs(timing.DEVICE)
    given = update_arguments(inputs)
    functions = {"ours": k.selective_state_update, **({"peer": peer.state_update()} if with_peer else {})}
    calls: dict[str, Callable[[], Any]] = {}
    replays, errors, caches = {}, {}, {}
    for name, function in functions.items():
        state = new_state(workload)
        calls[name] = partial(function, state, **given)
        replays[name] = timing.Replay(calls[name])
        errors[name] = check_update(replays[name], state, given)
    for window in workload.windows:
        name = f"exact-{window}"
        caches[name], calls[name], replays[name] = exact_step(k, workload, inputs, window)

    sides = step_times(replays, caches)
    for name, side in sides.items():
        with k.record_launches() as launches:
            calls[name]()
        side.update(host_us=timing.host_us(calls[name]), routes=[launch.route for launch in launches])
        side.update({"cache_bytes": caches[name].nbytes} if name in caches else {"off_by": errors[name]})
    bandwidth = timing.copy_bytes_per_second()
    return {"floor_us": workload.least_bytes / bandwidth * 1e6, "copy_bytes_per_second": bandwidth, **sides}


def measure_twins(bundle: Path, workload: Decode, with_peer: bool) -> Json:
    with twins.forced(runner.load(bundle), "bf16", workload.dstate):
        return measure(bundle, workload, with_peer)


def describe(row: Json) -> str:
    ours, theirs = row["ours"], row.get("peer")
    text = f"{ours['us']:9.1f}{row['floor_us']:9.1f}{ours['us'] / row['floor_us']:9.2f}{ours['host_us']:9.0f}"
    if theirs:
        text += f"{theirs['us']:9.1f}{theirs['host_us']:9.0f}{theirs['us'] / ours['us']:9.2f}"
    for window in row["workload"]["windows"]:
        exact = row[f"exact-{window}"]
        times = [exact[key] for key in ("best_us", "us", "worst_us")]
        text += f"\n  exact, window {window}: best, mean, worst " + ", ".join(f"{us:.1f}" for us in times) + " µs"
        if theirs:
            text += " = " + ", ".join(f"{us / theirs['us']:.2f}" for us in times) + " × peer"
        text += f"; host {exact['host_us']:.0f} µs"
    return text


def main() -> int:
    heading = f"\n{'':<26}" + "".join(f"{column:>9}" for column in COLUMNS)
    return beside_peer("decode", __doc__, DECODES, heading, warm_up, measure, describe, measure_twins=measure_twins)


if __name__ == "__main__":
    runner.exit_with(main)
