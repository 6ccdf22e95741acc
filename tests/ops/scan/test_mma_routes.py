"""Which GPUs select the mma.sync kernels, and that each one's exact step comes with its own sweep."""

import pytest

from benchmarks import twins
from ssd_qualify.checks import suite
from ssd_qualify.checks.cases import Options, admits

OTHERS = ("sm_80", "sm_87", "sm_100", "sm_110", "sm_120")


def selected(routes, target, slot, **request):
    return next((r for r in routes if target in r["targets"] and slot in r["slots"] and admits(r, request)), None)


@pytest.mark.parametrize("target", OTHERS)
def test_a_step_agrees_with_the_sweep_that_is_selected_beside_it(k, target):
    routes = k.routes()
    for dtype in ("bf16", "fp16"):
        for dstate in (1, 64, 128, 129, 256):
            step, sweep = (
                selected(routes, target, slot, dtype=dtype, dstate=dstate) for slot in ("stream.step", "scan.forward")
            )
            assert step["agrees_with"] == sweep["name"] and sweep["family"] == "sm80"
    assert selected(routes, target, "stream.step", dtype="fp32", dstate=64) is None


def test_the_harness_forces_the_sweep_only_beside_a_twin_of_the_step(k):
    step = [route for route in k.routes() if route["name"] == "stream.step.mma.bf16.n128"]
    for target, expected in (("sm_90a", "scan.sweep.mma.bf16.n128"), ("sm_80", None)):
        assert {case.params.get("forced_too") for case in suite.plan(step, target, Options())} == {expected}


def test_the_benchmarks_force_every_twin_that_other_gpus_select(k):
    assert set(twins.names(k.routes(), "fp16", 136)) == {
        *("scan.sweep.mma.fp16.n256", "scan.pairs.mma.fp16", "scan.projections.mma.fp16", "stream.step.mma.fp16.n256"),
        *("scan.decay", "scan.finish.fp16"),
    }
    assert "scan.sweep.nvidia.fp32.n128" in twins.names(k.routes(), "fp32", 128)
