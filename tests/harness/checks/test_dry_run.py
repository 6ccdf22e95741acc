"""The plans of the real route table, and the cases that only a GPU runs, here with kernels that do nothing.

No result is judged. What is left is that each case asks for what its route admits, and launches it validly.
"""

import contextlib
import copy
import sys
from dataclasses import replace

import pytest
import torch

from ssd_qualify.checks import SUITES, Options, plan, replay, run_case, soak
from tests.support.dry_run import expect_nothing, is_light

OPS = ("conv", "conv_backward", "conv_update", "norm", "norm_backward", "state_update", "stream", "gemm")
OPS += ("residual_norm", "residual_norm_backward", "varlen_states", "varlen_states_backward")
OPS += ("attention", "attention_backward")
OPS += ("rowwise", "rowwise_backward", "gemm_backward")
OPS += ("paged_conv", "paged_decode", "paged_prefill")
OPS += ("scaled_gemm", "quantize", "quantized_rmsnorm")
OPS += ("conv2d", "conv2d_backward")
GEMM_STAGES = {"gemm.copy", "gemm.ends", "gemm.transpose"}
MAX_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)


@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_has_cases_for_every_route_on_every_target(variants, suite):
    for variant in variants.values():
        for target in variant.manifest["targets"]:
            routes = variant.routes_on(target)
            cases = plan(routes, target, Options(suite))
            assert {case.route for case in cases} == {route["name"] for route in routes}, target
            assert len({case.id for case in cases}) == len(cases), target


def checked(kernel, route):
    """`kernel`, refusing values that break a promise made to the compiler."""

    def pack(*values):
        broken = [arg.name for arg, value in zip(route.args, values, strict=True) if is_misaligned(arg, value)]
        assert not broken, f"{route.name} is given misaligned {broken}"
        return kernel.pack(*values)

    strict = copy.copy(kernel)
    strict.pack = pack
    return strict


def is_misaligned(argument, value):
    return argument.multiple_of > 1 and value % argument.multiple_of != 0


def fits(grid):
    return all(0 < size <= most for size, most in zip(grid, MAX_GRID, strict=True))


@pytest.fixture
def idle(libcuda, k, monkeypatch):
    """The bundle on the stand-in, and a harness that expects nothing of results."""
    expect_nothing(k, monkeypatch)
    launcher = sys.modules[f"{k.__name__}.runtime.launcher"]
    with libcuda.behind(k), monkeypatch.context() as inner:
        load = launcher.load
        inner.setattr(launcher, "load", lambda route, device: checked(load(route, device), route))
        yield k


@pytest.mark.parametrize("suite", ["full", "quick", "sanitizer"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.slow
def test_every_case_launches_its_route(idle, variants, op, suite):
    routes = variants["cuda"].routes_on("sm_90a")
    slots = {route["name"]: set(route["slots"]) for route in routes}
    cases = filter(is_light, plan(routes, "sm_90a", Options(suite, (op,), repeat=1)))
    cases = [case for case in cases if op != "gemm" or slots[case.route] & GEMM_STAGES]
    with idle.record_launches() as launches:
        outcomes = {case.id: run_case(idle, case, torch.device("cpu")) for case in cases}
    assert launches
    assert [launch for launch in launches if not fits(launch.grid)] == []
    assert {name: outcome.message for name, outcome in outcomes.items() if outcome.status != "pass"} == {}


@pytest.mark.slow
def test_the_soak_gives_3000_calls_to_every_route_but_the_triton_twins(idle, variants, monkeypatch):
    monkeypatch.setattr(replay, "streams", lambda count, device: contextlib.nullcontext([None] * count))
    monkeypatch.setattr(soak, "_CALLS_PER_GRAPH", 1)
    monkeypatch.setattr(soak, "_judge", lambda *_: None)
    routes = variants["cuda"].routes_on("sm_90a")
    calls = {route["name"]: 0 for route in routes}
    for case in plan(routes, "sm_90a", Options()):
        if case.check.endswith(".soak"):
            outcome = run_case(idle, replace(case, params={**case.params, "calls": 1}), torch.device("cpu"))
            assert outcome.status == "pass", (case.id, outcome.message)
            for launch in outcome.launches:
                calls[launch["route"]] = max(calls[launch["route"]], case.params["calls"])
    lighter = {route["name"] for route in routes if route["language"] == "triton" and "sm_90a" in route["twin_on"]}
    assert calls == {name: 200 if name in lighter else 3000 for name in calls}


def test_the_gate_is_launched_by_its_cases_for_large_states(idle, variants):
    cases = plan(variants["cuda"].routes_on("sm_90a"), "sm_90a", Options(ops=("scan_backward",)))
    (case,) = (case for case in cases if case.route == "scan.gate.fp16" and case.check.endswith(".large_state"))
    outcome = run_case(idle, case, torch.device("cpu"))
    assert outcome.status == "pass", outcome.message
