"""The mma.sync kernels where there is no GPU: their source, compiled for the CPU, behind the bundle's own host code.

The harness's checks hold them to float64, and the step to the bits of the sweep.
"""

import pytest
import torch

from ssd_qualify.case import Case
from ssd_qualify.checks import suite
from tests.support.routes_on_host import MARKS, assert_passes, on_host, outcome

pytestmark = MARKS
DTYPES = ("bf16", "fp16")


def sweep(dtype, dstate=128):
    return [f"scan.sweep.mma.{dtype}.n{dstate}"]


def backward(dtype):
    return [f"scan.pairs.mma.{dtype}", f"scan.projections.mma.{dtype}", *sweep(dtype)]


def step(dtype, dstate=128):
    return [f"stream.step.mma.{dtype}.n{dstate}", *sweep(dtype, dstate)]


def sizes(dtype, **changes):
    return {"dtype": dtype, "batch": 1, "length": 134, "heads": 2, "groups": 1, "headdim": 72, "dstate": 120, **changes}


PACKED = {"length": 407, "offsets": [0, 70, 70, 400, 407], "varlen": True, "initial": "sequence"}
ODD = {"batch": 2, "length": 65, "heads": 3, "groups": 3, "headdim": 13, "dstate": 21, "D": "channel"}
# Two SMs take a whole bunch of chains each, and then share the third, which is half empty.
SEGMENTED = {"length": 600, "heads": 5, "headdim": 40, "dstate": 128, "decay": "slow"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_forward_sweep_is_within_the_bounds_of_float64(k, dtype):
    steep = {"decay": "spiked", "dtypes": {"dt": "fp32"}}
    variants = [{}, ODD, PACKED, SEGMENTED, steep, {"length": 0}]
    assert_passes(k, sweep(dtype), "scan.lengths", base=sizes(dtype), variants=variants)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradients_are_within_the_bounds_of_float64(k, dtype):
    variants = [{"length": 326, "heads": 4, "groups": 2}, ODD, {**PACKED, "headdim": 8}, SEGMENTED]
    assert_passes(k, backward(dtype), "scan_backward.lengths", base=sizes(dtype, z=False), variants=variants)


def test_a_state_beyond_the_range_of_fp16_is_scaled(k):
    base = sizes("fp16", length=582, heads=1, headdim=24, z=False, bias=False, large=True)
    assert_passes(k, backward("fp16"), "scan_backward.large_state", base=base, variants=[{"initial": "row"}])
    assert_passes(k, step("fp16"), "stream.large_state", base={**base, "length": 0}, pieces=[300, 1, 16, 16, 1])


def test_the_widest_state_has_one_buffer_of_keys(k):
    base = sizes("bf16", length=326, heads=1, headdim=16, dstate=248, z=False)
    names = [*backward("bf16")[:2], *sweep("bf16", 256)]
    assert_passes(k, names, "scan_backward.lengths", base=base, variants=[{}, {"length": 5}])


@pytest.mark.parametrize(
    ("dtype", "dstate", "changes", "calls"),
    [
        (
            "bf16",
            128,
            {"headdim": 72, "dstate": 120, "D": "channel"},
            [[16, 70], [16, 16], [16, 16], [12, 16], [16, 11]],
        ),
        ("fp16", 128, {"headdim": 13, "dstate": 21, "window": 0, "bare": True}, [[60], [9], [1]]),
        ("bf16", 256, {"headdim": 24, "dstate": 248, "window": 0}, [[60], [9], [1]]),
    ],
)
def test_the_step_gives_the_bits_of_the_sweep(k, dtype, dstate, changes, calls):
    base = {"dtype": dtype, "heads": 1, "groups": 1, "slots": 2, "width": 2, **changes}
    assert_passes(k, step(dtype, dstate), "stream.boundaries", base=base, calls=calls)


def test_a_prefill_reads_and_writes_an_engines_pool_in_place(k):
    base = {"dtype": "bf16", "state": "fp32", "sizes": [1, 16, 1, 24]}
    with on_host(k, sweep("bf16")):
        case = Case("", "paged.plan", "paged_prefill.pieces", {"base": base, "counts": [70, 3], "columns": 0}, False)
        result = suite.run_case(k, case, torch.device("cpu"))
    assert result.status == "pass", result.message


@pytest.mark.slow
def test_the_stand_in_shows_a_missing_wait(k):
    fault = "    cp_async_wait<0>();"
    assert outcome(k, sweep("bf16"), "scan.lengths", fault, base=sizes("bf16"), variants=[{}]).status == "fail"
