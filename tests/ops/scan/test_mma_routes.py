"""Which GPUs select the mma.sync kernels, and that each one's exact step comes with its own sweep."""

from unittest import mock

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
    assert set(twins.names(k.routes(), twins.SCAN, dtype="fp16", dstate=136)) == {
        *("scan.sweep.mma.fp16.n256", "scan.pairs.mma.fp16", "scan.projections.mma.fp16", "stream.step.mma.fp16.n256"),
        *("scan.decay", "scan.finish.fp16"),
    }
    assert "scan.sweep.nvidia.fp32.n128" in twins.names(k.routes(), twins.SCAN, dtype="fp32", dstate=128)
    assert twins.names(k.routes(), twins.ATTENTION, dtype="bf16", headdim=72) == [
        f"attention.{step}.mma.bf16.d128" for step in ("forward", "queries", "keys")
    ]


@pytest.mark.parametrize("target", OTHERS)
def test_attention_is_native_up_to_128_channels(k, target):
    for slot in ("attention.forward", "attention_backward.queries", "attention_backward.keys"):
        found = [selected(k.routes(), target, slot, dtype="fp16", headdim=size)["family"] for size in (1, 128, 129)]
        assert found == ["sm80", "sm80", "portable"]


@pytest.mark.parametrize("sms", [16, 82, 108, 170])
def test_a_product_of_few_rows_takes_the_thin_tile_and_one_without_prebuilt_code_takes_triton(k, sms):
    def route(origin, m):
        device = k.runtime.device.Device(0, k.runtime.targets.TARGETS["sm_80"], origin, "sm_80", sms)
        with mock.patch.object(k.runtime.device, "device_of", lambda _: device):
            return twins.product(k, None, dtype="bf16", op="nt", precision="exact", m=m, n=4096, k=4096)

    assert [route("prebuilt", m) for m in (1, 8192)] == ["gemm_mma_bf16_nt_32x64", "gemm_mma_bf16_nt_128x128"]
    assert route("jit", 8192) == "gemm_nvidia_bf16_nt"
