"""The part of benchmarks/attention.py that needs no GPU."""

from functools import partial

import pytest
import torch

from benchmarks.attention import Attention, check, paged_step, step


@pytest.mark.parametrize("phase", ["forward", "backward", "decode"])
def test_a_wrong_result_is_not_timed(cpu, phase):
    inputs = Attention(phase, 2, 80, 2, 8).inputs(torch.device("cpu"))
    attend = partial(cpu.attention, causal=True)
    results = paged_step(cpu, inputs)() if phase == "decode" else step(attend, inputs, phase == "backward")
    assert check(results, inputs) < 1e-2 and ("dk" in results) == (phase == "backward")
    for name, result in results.items():
        with pytest.raises(AssertionError, match="errors against float64"):
            check({**results, name: 1.1 * result}, inputs)
