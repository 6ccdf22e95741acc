"""GPU time, host time and memory, measured the same way for every contender."""

from __future__ import annotations

import functools
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

DEVICE = torch.device("cuda")
FLUSH_BYTES = 256 << 20  # several times any L2
COPY_BYTES = 1 << 30
ROUNDS, REPLAYS = 4, 4
HOST_CALLS = 15  # few enough that the launch queue never fills


class Replay:
    """A call captured in a CUDA graph. Calling this replays it, and returns the tensors that it writes."""

    def __init__(self, call: Callable[[], Any]) -> None:
        call()  # loading, compiling and autotuning cannot be captured
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = call()

    def __call__(self) -> Any:
        self._graph.replay()
        return self._result


def gpu_ms(replays: Mapping[str, Replay]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in every_gpu_ms(replays).items()}


def every_gpu_ms(replays: Mapping[str, Replay], rounds: int = ROUNDS, flushes: int = 1) -> dict[str, list[float]]:
    """The time of each replay, in order, with L2 flushed. Rounds go A B B A, since a GPU slows as it warms.

    More `flushes` keep the host ahead of very short replays, whose times would otherwise include a wait for it.
    """
    flush = torch.empty(FLUSH_BYTES * flushes, dtype=torch.uint8, device=DEVICE)
    events: dict[str, list[Any]] = {name: [] for name in replays}
    for name in [*replays, *reversed(list(replays))] * rounds:
        for _ in range(REPLAYS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.zero_()
            start.record()
            replays[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(end) for start, end in pairs] for name, pairs in events.items()}


def cycled_ms(calls: Mapping[str, Callable[[torch.Tensor], Any]], weight: torch.Tensor) -> dict[str, float]:
    """The time of one of a graph's calls, which each take their own copy of `weight`, as a model's layers do.

    The copies exceed L2 several times, so none is found there. Nothing is flushed, so L2 holds no dirty lines but the
    results, and a replay's own cost is shared among the calls.
    """
    copies = [weight.clone() for _ in range(max(2, -(-FLUSH_BYTES // weight.nbytes)))]

    def cycle(call: Callable[[torch.Tensor], Any]) -> None:
        for copy in copies:
            call(copy)

    replays = {name: Replay(functools.partial(cycle, call)) for name, call in calls.items()}
    times = every_gpu_ms(replays, flushes=0)
    return {name: statistics.median(each) / len(copies) for name, each in times.items()}


def host_us(call: Callable[[], Any], rounds: int = 3) -> float:
    """The median time for an eager call to return, with no wait for the GPU."""
    seconds = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        for _ in range(HOST_CALLS):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(seconds) * 1e6


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most that an eager call holds beyond its inputs. That includes its results."""
    gc.collect()  # or earlier garbage, freed during the call, would hide its memory
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@functools.cache
def copy_bytes_per_second() -> float:
    """Bytes read plus bytes written by a large copy."""
    source = torch.randn(COPY_BYTES // 4, device=DEVICE)
    copy = torch.empty_like(source)
    # Not copy_: a graph runs that on the copy engines, which are slower than a kernel.
    return 2 * COPY_BYTES / (gpu_ms({"copy": Replay(lambda: torch.neg(source, out=copy))})["copy"] * 1e-3)
