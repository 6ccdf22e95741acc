"""Times the real vLLM engine by the wall clock: stock, with the plug-in, and in exact mode.

The models have random weights, a width of 2,048, and 64 heads of 64 × 128 in 8 groups. vLLM compiles them and captures
CUDA graphs as it does by default. A family's three engines start together, and then take turns.
"""

from __future__ import annotations

import contextlib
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
HIDDEN, GROUPS, VOCABULARY, BATCH, ROUNDS = 2048, 8, 50288, 64, 3
# Requests, each one's tokens of prompt and of output, and how often a round repeats that.
LOADS = {
    "decode-heavy": (BATCH, 64, 256, 1),
    "prefill-heavy": (BATCH, 2048, 4, 1),
    "one request": (1, 64, 128, 1),
    "first token": (1, 2048, 1, 5),
}
_PAGE_BYTES = {"stock": 5 << 18, "plain": 5 << 18, "exact": 4 << 20}  # a little more than a layer's page
_started: list[Any] = []  # a worker's engine


@dataclass(frozen=True)
class Model:
    name: str
    layers: int


def start(bundle: Path, model: Model, mode: str, attention: str | None) -> Json:
    pages = (BATCH + 2) * model.layers * (5 if model.name == "hybrid" else 4) // 4  # keys take several
    with tempfile.TemporaryDirectory() as folder:
        engines.describe(model.name, HIDDEN, GROUPS, model.layers, VOCABULARY).save_pretrained(folder)
        llm = engines.start(
            bundle, folder, mode, load_format="dummy", max_num_seqs=BATCH, max_num_batched_tokens=8192,
            kv_cache_memory_bytes=pages * _PAGE_BYTES[mode], enable_prefix_caching=False,
            attention_backend="CUSTOM" if mode == "exact" else attention,
            compilation_config={"cudagraph_capture_sizes": [1, 8, 32, BATCH]},
        )  # fmt: skip
    _started.append(llm)
    return one_round()  # in which kernels are compiled and tuned


def one_round() -> Json:
    """The seconds of each load."""
    seeded, seconds = torch.Generator().manual_seed(0), {}
    for name, (requests, prompt, output, repeats) in LOADS.items():
        tokens = torch.randint(VOCABULARY, (requests, prompt), generator=seeded).tolist()
        prompts, times = [{"prompt_token_ids": each} for each in tokens], []
        for _ in range(repeats):
            begun = time.perf_counter()
            _started[0].generate(prompts, engines.greedy(output), use_tqdm=False)
            times.append(time.perf_counter() - begun)
        seconds[name] = statistics.median(times)
    return seconds


def measure(bundle: Path, model: Model, attention: str | None, timeout: float) -> Json:
    """An engine that fails is left out."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(MODES)) as pool:
        workers = {mode: stack.enter_context(contextlib.closing(engines.new_worker(timeout))) for mode in MODES}
        firsts = pool.map(lambda mode: workers[mode].run(start, bundle, model, mode, attention), MODES)
        rounds = {mode: [first] for mode, first in zip(MODES, firsts, strict=True)}
        for turn in range(ROUNDS):
            for mode in MODES[:: -1 if turn % 2 else 1]:
                if "error" not in rounds[mode][-1]:
                    rounds[mode].append(workers[mode].run(one_round))
    errors = {mode: found[-1]["error"] for mode, found in rounds.items() if "error" in found[-1]}
    seconds = {
        mode: {load: [each[load] for each in found[1:]] for load in LOADS}
        for mode, found in rounds.items()
        if mode not in errors
    }
    return {"seconds": seconds, **({"error": errors} if errors else {})}


def _table(row: Json) -> str:
    lines = ["".join(f"{mode:>22}" for mode in MODES)]
    for load, (requests, prompt, output, _) in LOADS.items():
        times = [statistics.median(row["seconds"][mode][load]) for mode in MODES]
        unit, tokens = "ms" if output == 1 else "tokens/s", requests * max(prompt, output)
        cells = (f"{1e3 * each if output == 1 else tokens / each:14.1f} ({times[0] / each:.2f}×)" for each in times)
        lines.append(f"  {f'{load}, {unit}':<24}" + "".join(cells))
    return "\n".join(lines)


def main() -> int:
    options = engines.parser(__doc__, "engine")
    options.add_argument("--layers", type=int, default=48, help="of each model. The three engines take 0.8 GB for each")
    given = options.parse_args()
    if given.layers < 4:
        options.error("--layers must be at least 4")
    known = [Model(family, given.layers) for family in engines.FAMILIES]
    models, report = runner.choose(known, known, given.only), runner.Report(given)
    report.data["versions"]["vllm"] = engines.prepare()
    for model in models:
        report.add(model, measure(given.bundle, model, given.attention, given.timeout), _table)
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
