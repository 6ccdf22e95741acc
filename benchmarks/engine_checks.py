"""Checks the log-probabilities of small models in the real vLLM engine, with CUDA graphs.

Each engine generates for the same prompts alone, in a batch, arriving one by one, preempted, and from a cached prefix,
and then scores the texts in a prefill. In exact mode, all must have the bits of the first and of transformers.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import engines, runner, timing
from .runner import Json

HIDDEN, LAYERS, VOCABULARY = 256, 4, 256
DRAFTS, NEW_TOKENS, SECOND_TURN = 3, 90, 70
PROMPTS = (130, 1, 2100, 1 + DRAFTS, 63, 2, 64, 17, 1010, 65)  # the short ones give a prefill the shape of a decode
BOUND = 0.03  # of a text's mean distance from transformers, where the arithmetic differs


@dataclass(frozen=True)
class Setup:
    """With `drafts`, prefills are also cut every 211 tokens. Without, prefixes are cached."""

    name: str
    family: str
    mode: str = "exact"
    drafts: bool = False
    compiles: bool = False
    own_attention: bool = False  # vLLM's
    experts: int = 0
    precision: str | None = None

    def options(self, attention: str | None) -> Json:
        options: Json = {"max_num_seqs": 16, "kv_cache_memory_bytes": 256 << 20, "block_size": 80}
        options["attention_backend"] = attention if self.own_attention else "CUSTOM"
        options["mamba_ssm_cache_dtype"] = "float32"  # vLLM's default is bf16, which drifts in a long decode
        graphs = {"cudagraph_capture_sizes": [1, 4, 8, 16, 64]}
        uncompiled = {} if self.compiles else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        options.update(compilation_config={**graphs, **uncompiled}, enable_prefix_caching=not self.drafts)
        if not self.drafts:
            modes = {"mamba_cache_mode": "align"} if metadata.version("vllm").startswith("0.26") else {}
            return {**options, **modes, "max_num_batched_tokens": 4096}
        drafter = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
        return {**options, "speculative_config": drafter, "max_num_batched_tokens": 211}


SETUPS = (
    *(Setup(f"{family}-prefixes", family, compiles=True) for family in engines.FAMILIES),
    *(Setup(f"{family}-drafts", family, drafts=True) for family in engines.FAMILIES),
    Setup("hybrid-experts", "hybrid", compiles=True, experts=6),
    Setup("mamba2-fp8", "mamba2", precision="fp8"),
    Setup("hybrid-fp8", "hybrid", compiles=True, experts=6, precision="fp8"),
    Setup("hybrid-own-attention", "hybrid", own_attention=True),
    Setup("hybrid-plain", "hybrid", "plain", own_attention=True),
)


class Text(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # of the last of them


def _chosen(tokens: Sequence[int], tables: Sequence[Any]) -> list[float]:
    return [table[token].logprob for token, table in zip(tokens, tables, strict=True)]


class Client:
    def __init__(self, llm: Any) -> None:
        self.llm, self.accepted, self.cached, self._names = llm, 0, 0, map(str, itertools.count())

    def generate(
        self, prompts: Sequence[list[int]], gap: int = 0, preempt: Sequence[int] = (), count: int = NEW_TOKENS
    ) -> list[Text]:
        """A prompt arrives every `gap` steps, and every running request is preempted at the steps `preempt`."""
        engine, names = self.llm.llm_engine, [next(self._names) for _ in prompts]
        waiting, lengths, texts = list(zip(names, prompts, strict=True)), dict.fromkeys(names, 0), {}
        for step in itertools.count():
            while waiting and step >= gap * (len(prompts) - len(waiting)):
                name, prompt = waiting.pop(0)
                engine.add_request(name, {"prompt_token_ids": prompt}, engines.greedy(count, logprobs=0))
            if step in preempt:
                self.llm.reset_prefix_cache(reset_running_requests=True)
            if not waiting and not engine.has_unfinished_requests():
                break
            for result in engine.step():
                name, new = result.request_id, result.outputs[0]
                self.accepted += max(len(new.token_ids) - lengths[name] - 1, 0)
                lengths[name] = len(new.token_ids)
                if result.finished:
                    self.cached += result.num_cached_tokens or 0
                    texts[name] = Text([*result.prompt_token_ids, *new.token_ids], _chosen(new.token_ids, new.logprobs))
        return [texts[name] for name in names]

    def second_turn(self, prompts: Sequence[list[int]]) -> list[Text]:
        """It goes on from a first turn's text, and so from pages that a prefill or a decode left."""
        first = self.generate(prompts, count=SECOND_TURN)
        return self.generate([text.tokens for text in first], count=NEW_TOKENS - SECOND_TURN)

    def score(self, texts: Sequence[Text]) -> list[Text]:
        prompts = [{"prompt_token_ids": text.tokens} for text in texts]
        results = self.llm.generate(prompts, engines.greedy(1, prompt_logprobs=0), use_tqdm=False)
        return [Text(r.prompt_token_ids, _chosen(r.prompt_token_ids[1:], r.prompt_logprobs[1:])) for r in results]


def _random_model(setup: Setup) -> Any:
    """Its states decay slowly, so that a wrong one shows. It favours four tokens, so that some drafts are right."""
    import transformers

    torch.manual_seed(0)
    config = engines.describe(setup.family, HIDDEN, 1, LAYERS, VOCABULARY)
    if setup.experts:
        config.num_local_experts, config.num_experts_per_tok = setup.experts, 2
    config.initializer_range = 0.08
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if limits := {"dt_bias": (-4, -2), "A_log": (-3, 0), "D": (-0.2, 0.2)}.get(name.rpartition(".")[2]):
            parameter.uniform_(*limits)
    model.lm_head.weight[4:] *= 0.1
    return model.bfloat16()


def _save(k: Any, model: Any, folder: str, setup: Setup) -> None:
    from safetensors.torch import save_file

    if setup.precision is None:
        model.save_pretrained(folder)
        return
    config, stored = copy.deepcopy(model.config), engines.block_scaled(k, model.to(timing.DEVICE))
    config.quantization_config = engines.BLOCK_SCALED
    config.save_pretrained(folder)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, Path(folder, "model.safetensors"))


def _in_transformers(k: Any, model: Any, text: Text) -> Text:
    tokens = torch.tensor([text.tokens], device=timing.DEVICE)
    return Text(text.tokens, k.token_logprobs(model(tokens[:, :-1], use_cache=False).logits, tokens[:, 1:])[0].tolist())


def _distances(text: Text, reference: Text) -> list[float]:
    pairs = zip(reversed(text.logprobs), reversed(reference.logprobs), strict=False)
    return [abs(ours - theirs) if text.tokens == reference.tokens else float("inf") for ours, theirs in pairs]


def judge(setup: Setup, texts: list[Text], alone: list[Text], trained: list[Text]) -> Json:
    """How many log-probabilities of each text have other bits than alone, and than in transformers."""
    own, theirs = (list(map(_distances, texts, references)) for references in (alone, trained))
    moved, differ = ([sum(each != 0 for each in text) for text in found] for found in (own, theirs))
    distance = torch.tensor([sum(text) / len(text) for text in theirs]).max().item()
    is_sound = distance < BOUND and (setup.mode != "exact" or not any(moved if setup.own_attention else moved + differ))
    return {"passed": is_sound, "of": sum(map(len, theirs)), "moved": moved, "differ": differ, "distance": distance}


def check(bundle: Path, setup: Setup, attention: str | None) -> Json:
    model, k, seeded = _random_model(setup), runner.load(bundle), torch.Generator().manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        _save(k, model, folder, setup)
        client = Client(engines.start(bundle, folder, setup.mode, **setup.options(attention)))
    k.switch(model.to(timing.DEVICE), exact=True, precision=setup.precision)
    prompts = [torch.randint(VOCABULARY, (length,), generator=seeded).tolist() for length in PROMPTS]
    alone = [client.generate([prompt])[0] for prompt in prompts]
    scenarios: dict[str, Callable[[], list[Text]]] = {
        "alone": lambda: alone,
        "batch": lambda: client.generate(prompts),
        "arrivals": lambda: client.generate(prompts, gap=5),
        "preempted": lambda: client.generate(prompts, preempt=(3, 30, 31, 75)),
        "second turn": lambda: client.second_turn(prompts),
        "prefill": lambda: client.score(alone),
    }
    results: Json = {}
    for name, scenario in scenarios.items():
        try:
            client.llm.reset_prefix_cache()
            begun, texts = time.perf_counter(), scenario()
            results[name] = judge(setup, texts, alone, [_in_transformers(k, model, text) for text in texts])
            results[name]["seconds"] = time.perf_counter() - begun
        except Exception as error:
            traceback.print_exc()
            results[name] = {"passed": False, "error": f"{type(error).__name__}: {error}"}
    failed = [f"{name} {result}" for name, result in results.items() if not result["passed"]]
    if not (client.accepted if setup.drafts else client.cached):
        failed.append("no draft was accepted" if setup.drafts else "no prefix was found")
    found = {"scenarios": results, "accepted_drafts": client.accepted, "cached_tokens": client.cached}
    return {**found, "error": "\n  ".join(failed)} if failed else found


def _summary(row: Json) -> str:
    total, moved, differ = (
        sum(sum(result[key]) if key != "of" else result[key] for result in row["scenarios"].values())
        for key in ("of", "moved", "differ")
    )
    counts = f"{row['accepted_drafts']} drafts accepted, {row['cached_tokens']} tokens from the cache"
    return f"of {total}, {moved} moved and {differ} differ from transformers; {counts}"


def main() -> int:
    options = engines.parser(__doc__, "engine_checks")
    options.add_argument("--jobs", type=int, default=2, choices=range(1, len(SETUPS) + 1), help="engines at a time")
    given = options.parse_args()
    setups, report = runner.choose(SETUPS, SETUPS, given.only), runner.Report(given)
    report.data["versions"]["vllm"] = engines.prepare()

    def run(setup: Setup) -> Json:
        with contextlib.closing(engines.new_worker(given.timeout)) as worker:
            return worker.run(check, given.bundle, setup, given.attention)

    with ThreadPoolExecutor(given.jobs) as pool:
        started = {pool.submit(run, setup): setup for setup in setups}
        for done in as_completed(started):
            report.add(started[done], done.result(), _summary)
    return int(report.failures > 0)


if __name__ == "__main__":
    runner.exit_with(main)
