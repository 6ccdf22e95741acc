"""Times causal attention beside torch's cuDNN backend, and paged decode beside one read of its cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ssd_qualify.checks.attention import oracle

from . import runner, timing, twins
from .correctness import TOLERANCE, relative_error

HEADS, PAGE = 32, 16
SAMPLE = 64  # the last queries of the last sequence, which are held to float64
COLUMNS = ("ours µs", "host µs", "peer µs", "speed-up", "floor µs")


@dataclass(frozen=True)
class Attention:
    phase: str  # "forward", "backward", which includes it, or "decode"
    batch: int
    length: int
    key_heads: int
    headdim: int

    @property
    def name(self) -> str:
        return f"{self.phase}-{self.batch}x{self.length}x{self.key_heads}x{self.headdim}"

    def inputs(self, device: torch.device) -> list[torch.Tensor]:
        """q, k, v and the output's gradient."""
        by_query, by_key = (1 if self.phase == "decode" else self.length, HEADS), (self.length, self.key_heads)
        shapes = ((self.batch, *sizes, self.headdim) for sizes in (by_query, by_key, by_key, by_query))
        return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


_PREFILLS = [(*sizes, headdim) for headdim in (64, 128) for sizes in ((16, 1024, 8), (4, 4096, 8), (1, 16384, 2))]
_DECODES = (1, 4096, 8, 128), (16, 1024, 8, 128), (16, 4096, 8, 128), (16, 16384, 2, 128), (64, 2048, 8, 64)
SETS = {phase: [Attention(phase, *sizes) for sizes in _PREFILLS] for phase in ("forward", "backward")}
DECODES = [Attention("decode", *sizes) for sizes in (*_DECODES, (256, 1024, 8, 128))]


def by_torch(backend: SDPBackend, *tensors: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def step(attend: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], backward: bool) -> dict[str, Any]:
    leaves = [tensor.detach().requires_grad_(backward) for tensor in inputs[:3]]
    out = attend(*leaves)
    gradients = torch.autograd.grad(out, leaves, inputs[3]) if backward else ()
    return {"out": out.detach(), **dict(zip(("dq", "dk", "dv"), gradients, strict=False))}


def paged_step(k: Any, inputs: Sequence[torch.Tensor]) -> Callable[[], dict[str, Any]]:
    """The keys and values are dealt to pages in a random order."""
    q, (batch, length, *_) = inputs[0], inputs[1].shape
    table = torch.randperm(batch * length // PAGE, device=q.device)
    pages = [tensor.view(-1, PAGE, *tensor.shape[2:])[table.argsort()] for tensor in inputs[1:3]]
    indices = {"block_table": table.view(batch, -1).int(), "key_ends": q.new_full((batch,), length, dtype=torch.int32)}
    return lambda: {"out": k.attention(q, *pages, causal=True, **indices)}


def check(results: dict[str, Any], inputs: Sequence[torch.Tensor]) -> float:
    """No other query sees the sample's own keys, so their gradients can be checked too."""
    q, k, v, dy = (tensor[-1] for tensor in inputs)
    tokens = {"q": q[-SAMPLE:], "k": k, "v": v, "dy": dy[-SAMPLE:]}
    exact, _ = oracle.expectations(tokens, oracle.Settings(True, None, None))
    errors = {name: relative_error(found[-1, -SAMPLE:], exact[name][-SAMPLE:]) for name, found in results.items()}
    if not all(error < TOLERANCE for error in errors.values()):
        raise AssertionError(f"errors against float64 are {errors}")
    return max(errors.values())


def measure(bundle: Path, workload: Attention, peer: SDPBackend = SDPBackend.CUDNN_ATTENTION) -> runner.Json:
    torch.manual_seed(0)
    k, inputs = runner.load(bundle), workload.inputs(timing.DEVICE)
    if workload.phase == "decode":
        calls = {"ours": paged_step(k, inputs)}
    else:
        functions: dict[str, Any] = {"ours": partial(k.attention, causal=True), "peer": partial(by_torch, peer)}
        calls = {name: partial(step, each, inputs, workload.phase == "backward") for name, each in functions.items()}
    replays = {name: timing.Replay(call) for name, call in calls.items()}
    row: runner.Json = {name: {"off_by": check(replay(), inputs)} for name, replay in replays.items()}
    if workload.phase == "decode":  # the peer only reads the cache
        cache = torch.stack(inputs[1:3]).view(torch.float32)
        replays["peer"], row["peer"] = timing.Replay(cache.sum), {}
        row["floor_us"] = 1e6 * cache.nbytes / timing.copy_bytes_per_second()
    for name, ms in timing.gpu_ms(replays).items():
        row[name]["us"] = 1e3 * ms
    for name, call in calls.items():
        row[name].update(host_us=timing.host_us(call, rounds=1), peak_bytes=timing.peak_bytes(call))
    return {**row, "speedup": row["peer"]["us"] / row["ours"]["us"]}


def measure_twins(bundle: Path, workload: Attention) -> runner.Json:
    """The peer is torch's flash backend, which has only the same instructions."""
    k = runner.load(bundle)
    with twins.forcing(k, twins.names(k.routes(), twins.ATTENTION, dtype="bf16", headdim=workload.headdim)):
        return measure(bundle, workload, SDPBackend.FLASH_ATTENTION)


def describe(row: runner.Json) -> str:
    text = f"{row['ours']['us']:9.1f}{row['ours']['host_us']:9.0f}{row['peer']['us']:9.1f}{row['speedup']:9.2f}"
    return text + (f"{row['floor_us']:9.1f}" if "floor_us" in row else "")


def main() -> int:
    options = runner.parser(__doc__, "attention")
    options.add_argument("--twins", action="store_true", help=twins.HELP)
    given = options.parse_args()
    timed = measure_twins if given.twins else measure
    known = [*SETS["forward"], *SETS["backward"], *DECODES]
    workloads = runner.choose(known, known, given.only)
    report, worker = runner.Report(given), runner.Worker(given.timeout)
    print(f"{'batch x length x kv x d':<26}" + "".join(f"{column:>9}" for column in COLUMNS), flush=True)
    try:
        for workload in workloads:
            report.add(workload, worker.run(timed, given.bundle, workload), describe)
    finally:
        worker.close()
    report.data["summary"] = runner.speedups(report.data["rows"], SETS)
    report.save()
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
