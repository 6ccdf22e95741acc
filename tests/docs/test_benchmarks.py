"""The parts of benchmarks/ and examples/ that need no GPU."""

import os
import runpy
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks import decode, fp8, gemm, layer, layer_steps, mixer, mixer_steps, model, peer, scan, split_k, timing
from benchmarks.correctness import Sample, exact, relative_error, step, upstream_for
from benchmarks.runner import Worker, choose, speedups
from benchmarks.workloads import CORNERS, GEMMS, MODELS, OTHER_GEMMS, PART_SETS, SHAPES, Decode, Gemm, Layer, Part, Scan
from ssd_qualify.errors import Refusal
from tests.support.paths import ROOT
from tests.support.transformers_models import modeling

CPU = torch.device("cpu")
SMALL = Scan("small", 2, 70, 4, groups=2, headdim=8, dstate=8)


def test_step_sizes_and_decay_rates_are_a_trained_models():
    inputs = Scan("strided", 1, 512, 80, headdim=2, dstate=2, strided=True).inputs(CPU)
    steps = torch.nn.functional.softplus(inputs["dt"].float() + inputs["dt_bias"])
    assert 0.001 <= steps.min() < steps.max() <= 0.1
    assert -16 <= inputs["A"].min() < inputs["A"].max() <= -1
    assert len({inputs[name].untyped_storage().data_ptr() for name in ("x", "dt", "B", "C")}) == 1


@pytest.mark.parametrize(("name", "factor"), [("out", 1.1), ("dB", 1.1), ("dA", torch.nan)])
def test_a_wrong_result_is_not_timed(name, factor):
    inputs = SMALL.inputs(CPU)
    upstream = upstream_for(inputs)
    sample = Sample(SMALL, inputs, upstream)

    def spoiled():
        results = exact(SMALL, inputs, upstream)
        return {**results, name: results[name] * factor}

    assert max(sample.check(lambda: exact(SMALL, inputs, upstream)).values()) < 1e-12
    assert torch.equal(upstream, upstream_for(inputs))
    with pytest.raises(AssertionError, match=name):
        sample.check(spoiled)


@pytest.mark.slow
def test_a_worker_that_raises_dies_or_hangs_is_replaced():
    worker = Worker(timeout=300)
    try:
        assert worker.run(int, "x")["error"].startswith("ValueError")
        assert worker.run(os._exit, 1) == {"error": "the process died"}
        assert worker.run(dict, [("ms", 1)]) == {"ms": 1}
    finally:
        worker.close()
    assert Worker(timeout=0.1).run(time.sleep, 300) == {"error": "no end in 0.1 s"}


def test_workloads_are_chosen_by_name():
    assert [workload.name for workload in choose(MODELS, MODELS + SHAPES, ["ragged*"])] == [
        "ragged-4001",
        "ragged-1000",
    ]
    with pytest.raises(Refusal, match="no workload matches 'raged'"):
        choose(MODELS, MODELS + SHAPES, ["130m", "raged"])


def test_the_examples_plain_scan_is_the_scan():
    plain = runpy.run_path(str(ROOT / "examples/train_small_mamba2.py"))["plain_scan"]
    workload = Scan("example", 2, 70, 4, headdim=8, dstate=8, dtype="fp32", gated=True)
    inputs = workload.inputs(CPU)
    inputs["initial_states"].zero_()
    wanted = exact(workload, inputs, upstream_for(inputs))
    del inputs["initial_states"]
    found = step(plain, inputs, 256, upstream_for(inputs))
    assert all(relative_error(result, wanted[name]) < 1e-4 for name, result in found.items())


def test_a_gemm_summary_keeps_other_layers_apart_and_hides_no_failure():
    def row(speedup, layer="", dtype="bf16"):
        return {
            "name": speedup,
            "workload": {"layer": layer, "dtype": dtype},
            "speedup": speedup,
            "ours": {"host_us": 9},
        }

    failed = {"workload": {"layer": "", "dtype": "fp32"}, "error": "the process died"}
    main, other, broken = gemm.summarize([row(2.0), row(0.5), row(0.1, "logits"), row(3.0, dtype="fp32"), failed])
    assert (main["geomean"], main["minimum"], other["set"], other["shapes"]) == (pytest.approx(1), 0.5, "other", 1)
    assert broken == {"set": "main", "dtype": "fp32", "shapes": 2, "failed": 1}
    assert len({workload.name for workload in GEMMS + OTHER_GEMMS}) == len(GEMMS + OTHER_GEMMS)


@pytest.mark.parametrize(("phase", "length"), [("prefill", 70), ("decode", 1), ("train", 70)])
def test_a_layer_is_held_to_float64(cpu, monkeypatch, phase, length):
    monkeypatch.setattr(timing, "DEVICE", CPU)
    monkeypatch.setattr(layer, "SAMPLE", 66)
    workload = Layer(phase, 2, length, width=8, heads=2, headdim=8, dstate=8, dtype="fp32")
    given, upstream = layer.inputs_of(workload)
    steps = [layer.step_on(cpu, workload, given, upstream, 64)]
    if phase != "train":
        steps.append(layer_steps.streamed(cpu, workload, given)[0])
    for call in steps:
        call()
        assert max(layer.check(workload, call, given, upstream).values()) < 1e-4
    with pytest.raises(AssertionError, match="errors against float64"):
        layer.check(workload, steps[0], {**given, "taps": -given["taps"]}, upstream)


def test_a_product_in_pieces_is_the_product(cpu):
    x, weight = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(split_k.in_pieces(cpu, x[:3], split_k.rows_of(x[:3]), weight), x[:3] @ weight.T)


def test_deep_gemm_is_found_in_a_vllm_that_does_not_import(tmp_path, monkeypatch):
    (tmp_path / "vllm/third_party/deep_gemm").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("raise RuntimeError")
    (tmp_path / "vllm/third_party/deep_gemm/__init__.py").write_text("raise OSError('it has no nvcc')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "it has no nvcc" in fp8.deep_gemm(*[torch.ones(4, 4)] * 4)


def test_fp8_is_held_to_float64(cpu, monkeypatch):
    monkeypatch.setattr(timing, "DEVICE", CPU)
    monkeypatch.setattr(layer, "SAMPLE", 66)
    a, b, *scales = fp8.operands(cpu, Gemm("nt", 3, 200, 136, "fp8"))
    assert relative_error(fp8.contenders(cpu, 3, a, *scales)["ours"](b), fp8.exact(a, b, *scales)[:3]) < fp8.TOLERANCE
    workload = Layer("prefill", 1, 70, width=256, heads=4, headdim=64, dstate=32)
    given, upstream = layer.inputs_of(workload)
    call = layer.step_on(layer_steps.in_fp8(cpu, given), workload, given, upstream, 64)
    assert layer.check_fp8(workload, call, given)["y"] > 0.03
    with pytest.raises(AssertionError, match="errors against float64"):
        layer.check_fp8(workload, call, {**given, "taps": -given["taps"]})


@pytest.mark.on_device
def test_the_convolution_that_the_peer_borrows_is_the_public_one(k, device):
    """It reaches into the bundle, and otherwise runs only beside mamba_ssm on a GPU."""
    lent, generator = SimpleNamespace(causal_conv1d_fn=None), torch.Generator().manual_seed(0)
    with mock.patch.object(peer, "module", lambda _: lent):
        assert peer.convolution(k) is k
    drawn = (torch.randn(shape, generator=generator).to(device) for shape in ((1, 5, 8), (1, 5, 8), (8, 4), (8,)))
    tokens, d_tokens, weight, bias = drawn
    given, d_out = [tensor.requires_grad_() for tensor in (tokens.mT, weight, bias)], d_tokens.mT
    out = k.causal_conv1d_fn(*given, activation="silu")
    assert torch.equal(lent.causal_conv1d_fwd_function(*given, None, None, None, True), out)
    *found, _ = lent.causal_conv1d_bwd_function(*given, d_out, None, None, None, torch.empty_like(d_out), False, True)
    for gradient, wanted in zip(found, torch.autograd.grad(out, given, d_out), strict=True):
        assert torch.equal(gradient, wanted)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("name", "parameter"), [("fused", "taps"), ("conv", "taps"), ("norm", "norm")])
def test_a_part_of_a_layer_is_held_to_float64(cpu, monkeypatch, name, parameter, backward):
    monkeypatch.setattr(mixer, "SAMPLE", 66)
    part = Part(name, replace(SMALL, dtype="fp32"), backward)
    given, upstream = mixer_steps.inputs_of(part, CPU)
    call = partial(mixer_steps.run, cpu, part, given, upstream, 64)
    errors = mixer.check(part, call, given, upstream)
    assert max(errors.values()) < 1e-4 and (parameter in errors) == backward
    with pytest.raises(AssertionError, match="errors against float64"):
        mixer.check(part, call, {**given, parameter: -given[parameter]}, upstream)

    inputs, y = sum(tensor.nbytes for tensor in given.values() if tensor.dim() == 3), call()["y"].nbytes
    assert part.least_bytes == (3 * inputs + 2 * y if backward else inputs + y)


@pytest.mark.parametrize("installed", [False, True])
def test_the_bundles_convolution_is_never_its_own_peer(cpu, monkeypatch, capsys, installed):
    monkeypatch.setattr(peer, "has_convolution", lambda: installed)
    monkeypatch.setattr(layer_steps, "peer_kernels", lambda k: k)
    counts = [len(mixer.peer_steps(cpu, Part(name, SMALL, False), {}, None)) for name in ("fused", "conv", "norm")]
    assert counts == [2, int(installed), 1]
    assert (peer.report_convolution() == {"convolution": "causal_conv1d"}) == installed
    assert ("does not import" in capsys.readouterr().out) != installed


def test_a_summary_keeps_sets_apart_and_counts_what_is_missing():
    rows = [{"name": "fused-2.7b-4k", "speedup": 2.0}, {"name": "fused-grouped-8k+backward", "speedup": 8.0}]
    rows += [{"name": "norm-2.7b-4k", "speedup": 0.5}, {"name": "conv-2.7b-4k", "error": "the process died"}]
    assert speedups(rows, PART_SETS) == {
        "fused layer": {"geometric_mean": pytest.approx(4), "least": 2, "workloads": 2, "of": 4},
        "convolution and norm": {"geometric_mean": pytest.approx(0.5), "least": 0.5, "workloads": 1, "of": 4},
    }
    rows = [{"name": name, "speedup": 3.0} for name in (CORNERS[0].name, "130m-fp32")]
    assert list(scan.summarise(rows)) == ["corners", "float32"]


def test_a_state_update_is_held_to_float64(cpu):
    given = decode.update_arguments(Decode("small", 2, heads=4, groups=2, headdim=8, dstate=8).scan(1).inputs(CPU))
    state = torch.ones(2, 4, 8, 8)
    assert decode.check_update(lambda: cpu.selective_state_update(state, **given), state, given) < 1e-2
    with pytest.raises(AssertionError, match="errors against float64"):
        decode.check_update(lambda: cpu.selective_state_update(state.clone(), **given), state, given)


def test_exact_steps_are_timed_by_their_position(cpu, monkeypatch):
    inputs = SMALL.inputs(CPU)
    cache = cpu.StreamCache(2, 4, 8, 2, 8, dtype=torch.bfloat16, device=CPU)
    cache.scan(**inputs, slots=[0, 1])
    monkeypatch.setattr(timing, "every_gpu_ms", lambda *_, **__: {"exact": [(70 + n) % 64 / 1e3 for n in range(192)]})
    times = decode.step_times({}, {"exact": cache})["exact"]
    assert times["by_position"] == pytest.approx(range(64)) and times["us"] == pytest.approx(31.5)


@pytest.mark.slow
@pytest.mark.parametrize("options", ([], ["--fp8"]))
def test_the_training_example_runs_on_a_cpu(bundle_path, options):
    example = ROOT / "examples/train_small_mamba2.py"
    command = [sys.executable, example, bundle_path, "--device", "cpu", "--steps", "2", "--length", "8", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "identical" in done.stdout, done.stdout + done.stderr


def test_the_serving_example_gives_the_bits_of_the_training_pass(bundle_path):
    example = ROOT / "examples/serve_with_stream_cache.py"
    done = subprocess.run([sys.executable, example, bundle_path], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count("the bits of the training pass")) == (0, 3), done.stdout + done.stderr


@pytest.mark.slow
def test_the_rl_example_has_a_ratio_of_1_and_learns(bundle_path):
    command = [sys.executable, ROOT / "examples/on_policy_rl.py", bundle_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count(" 1.0 to 1.0\n")) == (0, 12), done.stdout + done.stderr
    rewards = [float(line.split()[1]) for line in done.stdout.splitlines() if " to " in line]
    assert rewards[-1] > rewards[0] + 0.15, rewards


def test_a_model_is_timed_only_if_it_is_exact(cpu):
    modeling("mamba2")
    small, tokens = model.build(model.Model("small", 2, 5, layers=2, width=64, vocabulary=50), CPU)
    with pytest.raises(AssertionError, match="from the training pass"):
        model.check_gap(cpu.switch(small.float()), tokens, 4)
    model.check_gap(cpu.switch(small, exact=True), tokens, 4)
    assert model.call_of(small, tokens, 0)().isfinite() and small.lm_head.weight.grad.any()
