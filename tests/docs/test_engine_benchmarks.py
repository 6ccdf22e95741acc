"""The parts of the serving benchmarks that need no GPU and no vLLM."""

from unittest import mock

import pytest
import torch

from benchmarks import engine, engine_checks, engines, serving, serving_peers, timing
from benchmarks.engine_checks import Setup, Text
from ssd_qualify.errors import Refusal

RIGHT = Text([1, 2, 3, 4], [-1.0, -2.0, -3.0])
NEAR, FAR, BROKEN = (Text(RIGHT.tokens, [-2.0, last]) for last in (-3.001, -4.0, torch.nan))
EXACT, OWN, PLAIN = Setup("", "hybrid"), Setup("", "hybrid", own_attention=True), Setup("", "hybrid", "plain")


@pytest.mark.parametrize(
    ("text", "alone", "passing"),
    [
        (Text(RIGHT.tokens, [-3.0]), RIGHT, {EXACT, OWN, PLAIN}),
        (NEAR, NEAR, {OWN, PLAIN}),
        (RIGHT, NEAR, {PLAIN}),
        (RIGHT, RIGHT._replace(tokens=[1, 2, 3, 5]), {PLAIN}),
        (FAR, FAR, set()),
        (BROKEN, BROKEN, set()),
    ],
)
def test_an_engine_is_held_to_what_its_mode_promises(text, alone, passing):
    verdicts = {
        each: engine_checks.judge(each, [RIGHT, text], [RIGHT, alone], [RIGHT] * 2) for each in (EXACT, OWN, PLAIN)
    }
    assert {setup for setup, verdict in verdicts.items() if verdict["passed"]} == passing


def test_engines_take_turns_at_the_same_prompts_in_an_order_that_each_round_changes(monkeypatch):
    seen = []
    llm = mock.Mock(generate=lambda prompts, *_, **__: seen.append([each["prompt_token_ids"] for each in prompts]))
    monkeypatch.setattr(engines, "greedy", int)
    monkeypatch.setattr(engine, "_started", [llm])
    monkeypatch.setattr(engine, "LOADS", {"mixed": ([1, 2, 3, 4, 5], 2, 1)})
    row = engine.take_turns(dict.fromkeys(engine.MODES, mock.Mock(run=lambda serve, *given: serve(*given))), 2)
    assert seen == [seen[0]] * 3 + [seen[3]] * 3 and list(map(len, seen[0])) != list(map(len, seen[3]))
    assert len(row["seconds"]["exact"]["mixed"]) == 2 and "mixed, tokens/s" in engine._table(row)


def test_an_engine_needs_the_plug_in_installed():
    absent = mock.patch.multiple(engines.metadata, version=lambda _: "0.26.0", entry_points=lambda **_: [])
    with absent, pytest.raises(Refusal, match="pip install"):
        engines.prepare()


@pytest.mark.parametrize("workload", (serving.Batch(2, 1), serving.Prefill(2)), ids=lambda each: each.name)
def test_the_serving_kernels_are_checked_and_then_timed(cpu, monkeypatch, workload):
    monkeypatch.setattr(timing, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(serving.runner, "load", lambda _: cpu)
    monkeypatch.setattr(serving_peers, "kernel", lambda *_: None)
    monkeypatch.setattr(serving_peers, "ALGORITHMS", ())
    monkeypatch.setattr(serving, "microseconds", lambda found: {name: len(steps) for name, steps in found.items()})
    with mock.patch.multiple(serving, HEADS=2, GROUPS=1, PREFILLED=256):
        row = serving.measure(None, workload)
    assert row["us"]["bf16"] == {"ours": 1} and "bf16 1.0" in serving.describe(row)
