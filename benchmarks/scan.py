"""Times the scan beside mamba_ssm's and beside the memory floor."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import peer, runner, timing, twins
from .correctness import Sample, step, upstream_for
from .runner import Json
from .workloads import CORNERS, FLOAT32, LENGTHS, MODELS, SHAPES, Scan

MIB = 1 << 20
COLUMNS = (
    "ours ms",
    "floor ms",
    "× floor",
    "host µs",
    "peak MiB",
    "peer ms",
    "chunk",
    "host µs",
    "peak MiB",
    "speed-up",
)


def peer_calls(cases: Sequence[tuple[Scan, bool]]) -> Iterator[Any]:
    for workload, backward in cases:
        inputs = workload.inputs(timing.DEVICE)
        upstream = upstream_for(inputs) if backward else None
        for chunk_size in peer.CHUNK_SIZES:
            yield partial(step, peer.scan(), inputs, chunk_size, upstream)


def warm_up(cases: Sequence[tuple[Scan, bool]]) -> Json:
    peer.precompile(peer_calls(cases))
    return {}


def measure(bundle: Path, workload: Scan, backward: bool, with_peer: bool) -> Json:
    torch.cuda.empty_cache()
    bandwidth = timing.copy_bytes_per_second()
    inputs = workload.inputs(timing.DEVICE)
    upstream = upstream_for(inputs) if backward else None
    sample = Sample(workload, inputs, upstream)
    scan = runner.load(bundle).mamba_chunk_scan_combined
    calls = {"ours": partial(step, scan, inputs, 256, upstream)}
    with runner.load(bundle).record_launches() as launches:
        result_bytes = sum(result.nbytes for result in calls["ours"]().values())
    replays = {"ours": timing.Replay(calls["ours"])}
    errors = {"ours": sample.check(replays["ours"])}

    peer_failures = {}
    if with_peer:
        chunks = {str(size): partial(step, peer.scan(), inputs, size, upstream) for size in peer.CHUNK_SIZES}
        peer.precompile(chunks.values())
        for name, call in chunks.items():
            try:
                replay = timing.Replay(call)
                errors[name] = sample.check(replay)
                calls[name], replays[name] = call, replay
            except Exception as error:  # the other chunk size, and our time, still count
                peer_failures[name] = f"{type(error).__name__}: {error}"
                print(f"  mamba_ssm failed at chunk_size {name}: {peer_failures[name]}")
    times = timing.gpu_ms(replays)

    def side(name: str) -> Json:
        measured = {"host_us": timing.host_us(calls[name]), "peak_bytes": timing.peak_bytes(calls[name])}
        return {"ms": times[name], **measured, "off_by": errors[name]}

    row: Json = {
        "floor_ms": workload.least_bytes(backward) / bandwidth * 1e3,
        "copy_bytes_per_second": bandwidth,
        "x_bytes": workload.x_bytes,
        "result_bytes": result_bytes,
        "ours": {**side("ours"), "routes": [launch.route for launch in launches]},
        "peer_failures": peer_failures,
    }
    by_chunk = {name: ms for name, ms in times.items() if name != "ours"}
    if by_chunk:
        best = min(by_chunk, key=by_chunk.__getitem__)
        row["peer"] = {**side(best), "chunk_size": int(best), "ms_by_chunk_size": by_chunk}
        row["speedup"] = times[best] / times["ours"]
    return row


def measure_twins(bundle: Path, workload: Scan, backward: bool, with_peer: bool) -> Json:
    with twins.forced(runner.load(bundle), workload.dtype, workload.dstate):
        return measure(bundle, workload, backward, with_peer)


def first_result(bundle: Path) -> Json:
    """For a fresh process. Importing torch and `kernels`, and starting the GPU, are not the bundle's time."""
    import kernels  # noqa: F401

    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        inputs = MODELS[0].inputs(timing.DEVICE)
        torch.cuda.synchronize()
        start = time.perf_counter()
        module = runner.load(bundle)
        loaded = time.perf_counter()
        step(module.mamba_chunk_scan_combined, inputs, 256, None)
        torch.cuda.synchronize()
        return {
            "load_s": loaded - start,
            "total_s": time.perf_counter() - start,
            "cache_entries": len(os.listdir(cache)),
        }


def describe(row: Json) -> str:
    ours, theirs = row["ours"], row.get("peer")
    text = f"{ours['ms']:9.3f}{row['floor_ms']:9.3f}{ours['ms'] / row['floor_ms']:9.2f}"
    text += f"{ours['host_us']:9.0f}{ours['peak_bytes'] / MIB:9.0f}"
    if theirs:
        text += f"{theirs['ms']:9.3f}{theirs['chunk_size']:9}{theirs['host_us']:9.0f}{theirs['peak_bytes'] / MIB:9.0f}"
        text += f"{row['speedup']:9.2f}"
    return text


def summarise(rows: list[Json]) -> Json:
    """Of one direction's rows."""
    summary = runner.speedups(rows, {"models": MODELS, "shapes": SHAPES, "corners": CORNERS, "float32": FLOAT32})
    names = {workload.name for workload in LENGTHS}
    long = [row for row in rows if row["name"] in names and "ours" in row]
    if len(long) > 1:
        for key in ("ms", "peak_bytes"):
            per_token = [row["ours"][key] / row["workload"]["length"] for row in long]
            summary[f"{key}_per_token"] = relative = [round(value / per_token[0], 3) for value in per_token]
            print(f"{key} per token, relative to {long[0]['name']}: {relative}")
    return summary


def main() -> int:
    options = runner.parser(__doc__, "scan")
    options.add_argument("--backward", action="store_true", help="time forward plus backward too")
    options.add_argument("--suite", action="store_true", help="add other shapes, forward only")
    options.add_argument("--corners", action="store_true", help="add a shard of few heads, a prompt and small models")
    options.add_argument("--float32", action="store_true", help="add float32, which the peer multiplies in TF32")
    options.add_argument("--linearity", action="store_true", help="add 32k to 320k tokens, without the peer")
    options.add_argument("--first-result", action="store_true", help="add load to first result in a fresh process")
    options.add_argument("--no-peer", action="store_true", help="leave mamba_ssm out")
    options.add_argument("--twins", action="store_true", help=twins.HELP)
    given = options.parse_args()
    workloads = runner.choose(MODELS, MODELS + SHAPES + CORNERS + FLOAT32 + LENGTHS, given.only)
    added = [*SHAPES * given.suite, *CORNERS * given.corners, *FLOAT32 * given.float32, *LENGTHS * given.linearity]
    workloads += [workload for workload in added if workload not in workloads]
    passes = {False: workloads}
    if given.backward:
        passes[True] = [workload for workload in workloads if not (given.suite and workload in SHAPES)]
    beside_peer = [] if given.no_peer else [workload for workload in workloads if workload not in LENGTHS]
    if beside_peer:
        peer.location()
    report, worker = runner.Report(given), runner.Worker(given.timeout)
    try:
        if given.first_result:
            report.data["first_result"] = first = worker.run(first_result, given.bundle)
            report.failures += "error" in first
            print(f"load to first result: {first}")
            worker.close()
        for backward, chosen in passes.items():
            direction = "forward + backward" if backward else "forward"
            if cases := [(workload, backward) for workload in chosen if workload in beside_peer]:
                worker.run(warm_up, cases)
            print(f"\n{direction:<26}" + "".join(f"{column:>9}" for column in COLUMNS), flush=True)
            for workload in chosen:
                timed = measure_twins if given.twins else measure
                result = worker.run(timed, given.bundle, workload, backward, workload in beside_peer)
                report.add(workload, {"direction": direction, **result}, describe)
            rows = [row for row in report.data["rows"] if row["direction"] == direction]
            report.data.setdefault("summary", {})[direction] = summarise(rows)
            report.save()
    finally:
        worker.close()
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
