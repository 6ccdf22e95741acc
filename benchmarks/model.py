"""Times `generate` and a training step of a 1.3B Mamba-2 in transformers, beside that model on mamba_ssm, eager."""

from __future__ import annotations

import importlib
import inspect
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from . import peer, runner, timing
from .peer_runner import beside_peer
from .runner import Json

MOST_GAP = 0.1  # between two contenders' losses, in nats
Call = Callable[[], Any]


@dataclass(frozen=True)
class Model:
    """It generates `new` tokens after `length`, or with none takes a training step."""

    name: str
    batch: int
    length: int
    new: int = 0
    layers: int = 48
    width: int = 2048
    vocabulary: int = 50288


WORKLOADS = (Model("generate-b1", 1, 64, 128), Model("generate-b32", 32, 64, 128), Model("train-2x4096", 2, 4096))


def modeling() -> Any:
    return importlib.import_module("transformers.models.mamba2.modeling_mamba2")


def build(workload: Model, device: torch.device) -> tuple[Any, torch.Tensor]:
    sizes = {"hidden_size": workload.width, "num_heads": workload.width // 32, "num_hidden_layers": workload.layers}
    config = modeling().Mamba2Config(**sizes, vocab_size=workload.vocabulary, n_groups=1, eos_token_id=None)
    config.initializer_range = 0.02
    torch.manual_seed(0)
    with device:
        tokens = torch.randint(workload.vocabulary, (workload.batch, workload.length))
        return modeling().Mamba2ForCausalLM(config).bfloat16(), tokens


def call_of(model: Any, tokens: torch.Tensor, new: int, **options: Any) -> Call:
    def generate() -> Any:
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new, **options)

    def train() -> torch.Tensor:
        model.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss.detach()

    model.train(not new)
    return generate if new else train


def on_peer(k: Any, call: Call) -> Call:
    """transformers finds mamba_ssm only with its compiled part, which these five functions do not need."""

    def taking_its_own(function: Callable[..., Any]) -> Callable[..., Any]:
        names = set(inspect.signature(function).parameters)
        return lambda *args, **kwargs: function(*args, **{name: kwargs[name] for name in names & set(kwargs)})

    convolution = peer.convolution(k)
    functions = {
        "causal_conv1d_fn": convolution.causal_conv1d_fn,
        "causal_conv1d_update": convolution.causal_conv1d_update,
        "mamba2_chunk_scan": peer.scan(),
        "mamba2_selective_state_update": peer.state_update(),
        "mamba2_split_conv1d_scan_combined": peer.module("ssd_combined").mamba_split_conv1d_scan_combined,
    }
    patched = mock.patch.dict(vars(modeling()), {name: taking_its_own(each) for name, each in functions.items()})

    def run() -> Any:
        with patched:
            return call()

    return run


def in_small_chunks(model: Any) -> Any:
    """transformers' plain prefill pads to a chunk, and at its default size that takes 64 GiB for 32 rows."""
    for layer in model.backbone.layers:
        layer.mixer.chunk_size = 64
    return model


def check_gap(model: Any, tokens: torch.Tensor, new: int) -> None:
    """Raises unless the last row's logits in generation are those of a training pass over it alone."""
    result = call_of(model, tokens, new, output_logits=True, return_dict_in_generate=True)()
    wanted = model.train()(result.sequences[-1:, :-1]).logits[0, -new:]
    gap = float((torch.stack(result.logits, 1)[-1] - wanted.detach()).abs().max())
    if gap != 0:
        raise AssertionError(f"generation is {gap} from the training pass")


def seconds(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def warm_up(bundle: Path, workloads: Sequence[Model]) -> Json:
    modeling()  # before the peer is made importable, or transformers would take it for every contender
    k, calls = runner.load(bundle), []
    for workload in workloads:
        shallow = Model(**{**vars(workload), "layers": 1})
        calls.append(on_peer(k, call_of(*build(shallow, timing.DEVICE), min(workload.new, 2))))
    peer.precompile(calls)
    return peer.report_convolution()


def measure(bundle: Path, workload: Model, with_peer: bool) -> Json:
    torch.cuda.empty_cache()
    k, new = runner.load(bundle), workload.new

    def contender(change: Callable[[Any], Any] = lambda model: model, **options: Any) -> Call:
        model, tokens = build(workload, timing.DEVICE)
        return call_of(change(model), tokens, new, **options)

    exact, tokens = build(workload, timing.DEVICE)
    k.switch(exact, exact=True, graphs=True)
    if new:
        check_gap(exact, tokens, new)
    calls = {"exact": call_of(exact, tokens, new)}
    if new:
        calls["compiled"] = contender(in_small_chunks, cache_implementation="static")
    else:
        calls["switch"] = contender(k.switch)
    if with_peer:
        calls["peer"] = on_peer(k, contender())
    first = {name: call() for name, call in calls.items()}
    if not new and not all(abs(loss - first["exact"]) <= MOST_GAP for loss in first.values()):
        raise AssertionError(f"the losses disagree: {first}")
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in [*calls, *reversed(calls)]:
        times[name].append(seconds(calls[name]))
    row, count = {}, workload.batch * (new or workload.length)
    for name, each in times.items():
        median = statistics.median(each)
        row[name] = {"ms_per_step": median / max(new, 1) * 1e3, "tokens_per_second": count / median}
        if with_peer:
            row[name]["speedup"] = statistics.median(times["peer"]) / median
    return row


def describe(row: Json) -> str:
    sides = {name: row[name] for name in ("exact", "switch", "compiled", "peer") if name in row}
    lines = (f"{name:<9}" + "".join(f"{figure:12.2f}" for figure in side.values()) for name, side in sides.items())
    return f"\n{'':<26}".join(lines)


def main() -> int:
    heading = f"\n{'':<35}" + "".join(f"{column:>12}" for column in ("ms a step", "tokens/s", "speed-up"))
    return beside_peer("model", __doc__, WORKLOADS, heading, warm_up, measure, describe)


if __name__ == "__main__":
    runner.exit_with(main)
