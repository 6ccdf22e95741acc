"""The mma.sync kernels where there is no GPU: their source, compiled for the CPU, behind the bundle's own host code.

The harness's checks hold them to float64, and the step to the bits of the sweep.
"""

import contextlib
import functools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from ssd_qualify.case import Case
from ssd_qualify.checks import suite
from tests.support import cuda_on_host

pytestmark = [
    pytest.mark.on_device,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the harness runs these kernels on the GPU"),
    pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler"),
]
DTYPES = ("bf16", "fp16")


@functools.cache
def built(route, fault):
    def edit(text):
        assert text.count(fault) == 1, f"the source has {fault!r} {text.count(fault)} times"
        return text.replace(fault, fault.partition(";")[2])

    with tempfile.TemporaryDirectory() as folder:
        return cuda_on_host.build(route.source, Path(folder), edit if fault else str)


@contextlib.contextmanager
def on_host(k, names, fault=""):
    """Forces these routes. The first loses the statement with which the text `fault` begins."""
    modules = "runtime.abi", "runtime.dispatch", "runtime.launcher", "table"
    abi, dispatch, launcher, table = (sys.modules[f"{k.__name__}.{name}"] for name in modules)

    def interpret(route, grid, values, triton=launcher.interpret):
        if route.name not in names:
            return triton(route, grid, values)
        packer = abi.packer(abi.layout(route.args, k.runtime.targets.TARGETS["sm_80"]), len(route.args))
        return built(route, fault * (route is table.ROUTES[names[0]]))(*grid, packer.pack(*values))

    def unavailable(route, device, forced, stock=dispatch.unavailable):
        return None if forced and route.name in names else stock(route, device, forced)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(launcher, "interpret", interpret))
        stack.enter_context(mock.patch.object(dispatch, "unavailable", unavailable))
        for name in names:
            stack.enter_context(k.force_route(name))
        yield


def sweep(dtype, dstate=128):
    return [f"scan.sweep.mma.{dtype}.n{dstate}"]


def backward(dtype):
    return [f"scan.pairs.mma.{dtype}", f"scan.projections.mma.{dtype}", *sweep(dtype)]


def step(dtype, dstate=128):
    return [f"stream.step.mma.{dtype}.n{dstate}", *sweep(dtype, dstate)]


def outcome(k, names, check, fault="", **params):
    with on_host(k, names, fault):
        return suite.run_case(k, Case(check, names[0], check, params, False), torch.device("cpu"))


def assert_passes(k, names, check, **params):
    result = outcome(k, names, check, **params)
    assert result.status == "pass", result.message


def sizes(dtype, **changes):
    return {"dtype": dtype, "batch": 1, "length": 134, "heads": 2, "groups": 1, "headdim": 72, "dstate": 120, **changes}


PACKED = {"length": 407, "offsets": [0, 70, 70, 400, 407], "varlen": True, "initial": "sequence"}
ODD = {"batch": 2, "length": 65, "heads": 3, "groups": 3, "headdim": 13, "dstate": 21, "D": "channel"}
SEGMENTED = {"length": 600, "heads": 1, "headdim": 64, "dstate": 128, "decay": "slow"}  # one chain, and two SMs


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
def test_the_stand_in_shows_a_missing_barrier(k):
    fault = "  await_mixed();"
    assert outcome(k, sweep("bf16"), "scan.lengths", fault, base=sizes("bf16"), variants=[{}]).status == "fail"
