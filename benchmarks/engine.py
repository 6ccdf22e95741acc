"""Times the real vLLM engine by the wall clock: stock, with the plug-in, and in exact mode.

The models have random weights, a width of 2,048, and 64 heads of 64 × 128 in 8 groups. vLLM compiles them and captures
CUDA graphs as it does by default. A family's three engines start together, and then take turns at each load.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import engines, runner
from .runner import Json

MODES = ("stock", "plain", "exact")
HIDDEN, GROUPS, VOCABULARY, BATCH = 2048, 8, 50288, 64
# The lengths of the prompts, each one's tokens of output, and how often a round repeats that.
LOADS = {
    "decode-heavy": ([16] * BATCH, 96, 1),
    "prefill-heavy": ([1058 + 132 * at for at in range(16)], 4, 1),
    "one request": ([16], 64, 1),
    "first token": ([2048], 1, 3),
}
_PAGE_BYTES = {"stock": 9 << 17, "plain": 9 << 17, "exact": 4 << 20}  # a little more than a layer's page
_started: list[Any] = []  # a worker's engine


@dataclass(frozen=True)
class Model:
    name: str
    layers: int


def start(bundle: Path, model: Model, mode: str, attention: str | None) -> Json:
    pages = (BATCH + 2) * model.layers
    with tempfile.TemporaryDirectory() as folder:
        engines.describe(model.name, HIDDEN, GROUPS, model.layers, VOCABULARY).save_pretrained(folder)
        llm = engines.start(
            bundle, folder, mode, load_format="dummy", max_num_seqs=BATCH, max_num_batched_tokens=8192,
            kv_cache_memory_bytes=pages * _PAGE_BYTES[mode], enable_prefix_caching=False,
            attention_backend="CUSTOM" if mode == "exact" else attention,
            compilation_config={"cudagraph_capture_sizes": [1, 8, 32, BATCH]},
        )  # fmt: skip
    _started.append(llm)
    for load in LOADS:  # in which kernels are compiled and tuned
        serve(load, -1)
    return {}


def serve(load: str, turn: int) -> Json:
    """Each turn orders the prompts anew, so that its steps have shapes which no cache has seen."""
    (lengths, output, repeats), times = LOADS[load], []
    lengths, seeded = random.Random(turn).sample(lengths, len(lengths)), torch.Generator().manual_seed(turn)
    prompts = [{"prompt_token_ids": torch.randint(VOCABULARY, (each,), generator=seeded).tolist()} for each in lengths]
    for _ in range(repeats):
        begun = time.perf_counter()
        _started[0].generate(prompts, engines.greedy(output), use_tqdm=False)
        times.append(time.perf_counter() - begun)
    return {"seconds": statistics.median(times)}


def take_turns(workers: dict[str, runner.Worker], rounds: int) -> Json:
    seconds: Json = {mode: {load: [] for load in LOADS} for mode in MODES}
    for turn, load in itertools.product(range(rounds), LOADS):
        for mode in MODES[:: -1 if turn % 2 else 1]:
            if "error" in (result := workers[mode].run(serve, load, turn)):
                return {"seconds": seconds, "error": {mode: result["error"]}}
            seconds[mode][load].append(result["seconds"])
    return {"seconds": seconds}


def measure(model: Model, given: argparse.Namespace) -> Json:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(MODES)) as pool:
        workers = {mode: stack.enter_context(contextlib.closing(engines.new_worker(given.timeout))) for mode in MODES}
        firsts = pool.map(lambda mode: workers[mode].run(start, given.bundle, model, mode, given.attention), MODES)
        errors = {mode: first["error"] for mode, first in zip(MODES, firsts, strict=True) if "error" in first}
        return {"error": errors} if errors else take_turns(workers, given.rounds)


def _table(row: Json) -> str:
    lines = ["".join(f"{mode:>22}" for mode in MODES)]
    for load, (lengths, output, _) in LOADS.items():
        times = [statistics.median(row["seconds"][mode][load]) for mode in MODES]
        unit, tokens = "ms" if output == 1 else "tokens/s", sum(max(each, output) for each in lengths)
        cells = (f"{1e3 * each if output == 1 else tokens / each:14.1f} ({times[0] / each:.2f}×)" for each in times)
        lines.append(f"  {f'{load}, {unit}':<24}" + "".join(cells))
    return "\n".join(lines)


def main() -> int:
    options = engines.parser(__doc__, "engine")
    options.add_argument("--layers", type=int, default=48, help="of each model. The three engines take 0.8 GB for each")
    options.add_argument("--rounds", type=int, default=5, help="whose median is shown")
    given = options.parse_args()
    if given.layers < 4 or given.rounds < 1:
        options.error("--layers must be at least 4, and --rounds at least 1")
    known = [Model(family, given.layers) for family in engines.FAMILIES]
    models, report = runner.choose(known, known, given.only), runner.Report(given)
    report.data["versions"]["vllm"] = engines.prepare()
    for model in models:
        report.add(model, measure(model, given), _table)
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
