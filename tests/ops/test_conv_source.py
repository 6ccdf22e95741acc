"""The convolution's CUDA kernel where there is no GPU: its source, compiled for the CPU, is held to float64."""

import sys
from unittest import mock

import pytest

from tests.support.routes_on_host import MARKS, assert_passes, outcome

pytestmark = MARKS
RUNS = [[0, 19], [-1, 2], [1, 1], [2, 30]]
VARIANTS = [
    {},
    {"length": 0},
    {"length": 2, "width": 3, "silu": False, "bias": False},
    {"length": 9, "width": 1, "initial": False, "final": False},
    {"runs": RUNS, "length": 52},
    {"runs": RUNS, "length": 52, "dilation": 2},
    {"length": 5, "dilation": 7},
    {"dtypes": ["fp32", "fp16", "fp32"]},
    {"extreme": True},
]


def sizes(dtype):
    return {"dtype": dtype, "dim": 268, "batch": 2, "length": 37, "initial": True, "final": True}


def in_three_turns(k):
    """A small call's segments would have one."""
    return mock.patch.object(sys.modules[f"{k.__name__}.conv.passes"], "_VECTOR_SEGMENTS", (24, 24))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_forward_pass_is_within_the_bounds_of_float64(k, dtype):
    with in_three_turns(k):
        assert_passes(k, [f"conv.forward.cuda.{dtype}"], "conv.boundaries", base=sizes(dtype), variants=VARIANTS)


@pytest.mark.slow
def test_the_stand_in_shows_a_turn_that_is_not_loaded(k):
    fault = "request(turn + 8);"
    with in_three_turns(k):
        result = outcome(k, ["conv.forward.cuda.bf16"], "conv.boundaries", fault, base=sizes("bf16"), variants=[{}])
    assert result.status == "fail", result.message
