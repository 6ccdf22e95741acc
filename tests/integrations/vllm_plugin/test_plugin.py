"""vLLM's own Mamba-2 layer through the plug-in, on the CPU. `make vllm` fetches the releases."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ssd_qualify.bundle import nar, provenance
from tests.stand_ins.hub import Hub
from tests.support.paths import RELEASED, ROOT

from .host import Host, fetched

pytestmark = pytest.mark.slow
RELEASES = ("0.26.0", "0.36.0")
EXACT = {"VLLM_BATCH_INVARIANT": 1}
# bf16 rounds the convolution, the scan's operands and output, and the norm. A wrong state is off by 0.1 or more.
BOUND = 0.04


@pytest.fixture(scope="module", params=RELEASES)
def host(request, tmp_path_factory, bundle_path):
    started = Host(request.param, tmp_path_factory.mktemp("vllm"), bundle_path)
    yield started
    started.close()


@pytest.fixture
def plain(bundle_path):
    return {"SSD_KERNELS_BUNDLE": bundle_path}


def caching(host):
    return {"enable_prefix_caching": True, **({"mamba_cache_mode": "align"} if host.version == "0.26.0" else {})}


LOADS = {
    "alone": (1, {}),
    "drafts": (1, {"drafts": 3}),
    "prefix_hits": (1, {"caches": True}),
    "drafts_and_prefix_hits": (1, {"drafts": 2, "caches": True}),
    "a_group_on_each_of_two_ranks": (2, {"drafts": 2}),
    "one_group_across_two_ranks": (2, {"groups": 1, "caches": True}),
}


@pytest.mark.parametrize("exact", (False, True), ids=("plain", "exact"))
@pytest.mark.parametrize("load", LOADS)
def test_requests_in_changing_batches_get_their_layers_outputs(host, plain, load, exact):
    ranks, options = LOADS[load]
    options = {**options, **(caching(host) if options.get("caches") else {})}
    options.pop("caches", None)
    if exact and load == "drafts_and_prefix_hits" and host.version == "0.26.0":
        assert "cannot copy an exact page that holds drafts" in host.run("start", {**plain, **EXACT}, **options)
        return
    if not exact and host.version == "0.26.0":
        options.pop("drafts", None)  # which it refuses
    kind, error, moved = host.run("serve", {**plain, **(EXACT if exact else {})}, ranks, exact=exact, **options)
    assert kind == ("ExactMixer" if exact else "PlainMixer") and error < BOUND
    assert (moved == 0) == exact


@pytest.mark.parametrize("exact", (False, True), ids=("plain", "exact"))
def test_the_convolutions_state_may_have_its_channels_first(host, plain, exact):
    environment = {**plain, "VLLM_SSM_CONV_STATE_LAYOUT": "DS", **(EXACT if exact else {})}
    _, error, moved = host.run("serve", environment, exact=exact, drafts=2 * (exact or host.version != "0.26.0"))
    assert error < BOUND and (moved == 0) == exact


@pytest.mark.parametrize("drafts", (0, 2))
def test_an_exact_prefill_with_the_shape_of_a_decode_fills_the_same_graph_inputs(host, plain, drafts):
    decode, prefill = host.run("graph_inputs", {**plain, **EXACT}, drafts=drafts)
    assert decode[:2] == prefill[:2] and (decode[2], prefill[2]) == (3, 7)


def test_a_plain_prompt_of_one_token_is_a_decode_where_a_graph_would_take_it_for_one(host, plain):
    decodes, error = host.run("first_token", plain)
    assert decodes == [host.version == "0.26.0"] * 2 and error < BOUND


def test_16_bit_states_may_be_rounded_stochastically(host, plain):
    options = {"exact": False, "mamba_ssm_cache_dtype": "float16"}
    nearest, noisy = (host.run("serve", plain, mamba={"enable_stochastic_rounding": on}, **options) for on in (0, 1))
    assert noisy[1] < BOUND and noisy != nearest


@pytest.mark.parametrize("ranks", (1, 2))
def test_the_layer_compiles_as_one_graph(host, plain, ranks):
    assert host.run("compiled", plain, ranks)


EXPERTS = {"family": "granitemoehybrid", "num_local_experts": 5, "num_experts_per_tok": 2}
MODELS = {
    "mamba2": {"family": "mamba2"},
    "hybrid": {"family": "granitemoehybrid"},
    "experts": EXPERTS,
    "mamba2_in_fp8": {"family": "mamba2", "quantization": {}, "hidden_size": 144, "head_dim": 144},
    "experts_in_fp8": {**EXPERTS, "quantization": {"modules_to_not_convert": ["lm_head"]}, "hidden_size": 128},
}


@pytest.mark.parametrize("model", MODELS)
def test_a_whole_exact_model_has_the_log_probabilities_of_transformers(host, plain, model):
    ours, theirs = host.run("logprobs", {**plain, **EXACT}, **MODELS[model])
    assert len(set(theirs)) > 100 and ours == theirs


def test_a_whole_exact_model_loads_its_weights_on_two_ranks(host, plain):
    ours, theirs = host.run("logprobs", {**plain, **EXACT}, 2, family="granitemoehybrid")
    assert sum(abs(each - other) for each, other in zip(ours, theirs, strict=True)) / len(ours) < BOUND / 10


@pytest.mark.parametrize(("family", "mode"), [("nemotron_h", EXACT), ("falcon_h1", {}), ("zamba2", EXACT)])
def test_other_families_have_our_layers_among_vllms(host, plain, family, mode):
    ours, theirs = host.run("logprobs", {**plain, **mode}, family=family)
    assert sum(abs(each - other) for each, other in zip(ours, theirs, strict=True)) / len(ours) < BOUND


QUANTIZED = {
    "weight_block_size is None": {"quantization": {"weight_block_size": None}},
    r"weight_block_size is \[64, 64\]": {"quantization": {"weight_block_size": [64, 64]}},
    "its method is auto_awq": {"quantization": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": 1}},
    "would cut its blocks": {"quantization": {}, "ranks": 2},
    "in_proj is stored as .* of torch.bfloat16": {"quantization": {}, "stored_in_fp8": False},
    "qkv_proj joins": {"quantization": {}, "family": "granitemoehybrid"},
    "no weight_scale_inv for .*out_proj": {"quantization": {}, "lost": ("out_proj.weight_scale_inv",)},
    "no down_proj_scale_inv for .*experts": {**MODELS["experts_in_fp8"], "lost": ("down_proj_scale_inv",)},
}


def test_exact_mode_refuses_the_quantized_models_that_it_cannot_serve(host, plain):
    for reason, options in QUANTIZED.items():
        refusal = host.run("refusal", {**plain, **EXACT}, **{"family": "mamba2", **options})
        assert re.search(f"SSD_KERNELS_BUNDLE.*{reason}", str(refusal))


def test_our_experts_are_not_asked_for_the_routing_that_only_vllms_report(host, plain):
    owner = "model_config" if host.version == "0.26.0" else "aux_output_config"
    environment, settings = {**plain, **EXACT}, {f"{owner}.enable_return_routed_experts": True}
    assert host.run("differences", environment, **EXPERTS) == ([], {"Experts"})
    found = host.run("differences", environment, **EXPERTS, settings=settings)
    assert found == (["the experts are vLLM's"], {"GraniteMoeMoE"})
    assert "returned routing" in host.run("refusal", environment, **MODELS["experts_in_fp8"], settings=settings)


def test_a_head_or_a_sampler_that_stays_vllms_is_named(host, plain):
    environment, processed = {**plain, **EXACT}, {"model_config.logprobs_mode": "processed_logprobs"}
    if host.version == "0.26.0":
        assert "for a head_dtype" in host.run("refusal", environment, family="mamba2", head_dtype="float32")
        assert "processed" in host.run("differences", environment, family="mamba2", settings=processed)[0][0]
    else:
        assert "head_dtype" in host.run("differences", environment, family="mamba2", head_dtype="float32")[0][0]


def test_a_mamba_2_model_with_a_mixer_of_its_own_is_refused(host, plain):
    if host.version == "0.26.0":  # the last that has it
        assert "cannot serve PLaMo 2" in host.run("plamo2", plain)


def test_without_the_variable_vllm_is_as_it_was(host):
    assert set(host.run("start", {}, version="0.1")) == {"vllm.model_executor.layers.mamba.mamba_mixer2"}
    assert host.run("start", {"SSD_KERNELS_BUNDLE": ""}) == host.run("start", {})
    assert "batch_invariant mode is not supported" in host.run("start", EXACT)


NIXL = SimpleNamespace(kv_connector="NixlConnector")
INT8 = {"cache_config.mamba_ssm_cache_dtype": "int8", "model_config.hf_config.head_dim": 64}
REFUSALS = {
    "vLLM is 0.27.1, and the plug-in supports only 0.26 and 0.36": (None, {}, {"version": "0.27.1"}),
    "state size is 512": (None, {}, {"dstate": 512}),
    "--mamba-backend flashinfer": (None, {}, {"mamba": {"backend": "flashinfer"}}),
    "needs --mamba-cache-mode align": ("0.26.0", {}, {"enable_prefix_caching": True}),
    "speculation needs VLLM_BATCH_INVARIANT=1": ("0.26.0", {}, {"drafts": 2}),
    "exact mode needs --dtype": (None, EXACT, {"dtype": "float32"}),
    "never rounds a state": (None, EXACT, {"mamba_ssm_cache_dtype": "float16"}),
    "at most 64 speculative tokens": (None, EXACT, {"drafts": 65}),
    "--use-replayssm": ("0.36.0", {}, {"settings": {"cache_config.use_replayssm": True}}),
    "there are no int8 states": ("0.36.0", {}, {"dstate": 128, "settings": INT8}),
    "would round the convolution's inputs": (None, EXACT, {"mamba_cache_dtype": "float16"}),
    "NixlConnector may take a page apart": (None, EXACT, {"settings": {"kv_transfer_config": NIXL}}),
    "no such folder or export": (None, {"SSD_KERNELS_BUNDLE": "build/typo"}, {}),
    "is not a built bundle": (None, {"SSD_KERNELS_BUNDLE": ROOT / "docs"}, {}),
    "was not opened": (None, {"SSD_KERNELS_BUNDLE": ROOT / "LICENSE"}, {}),
    "from before the plug-in|has no torch-cpu": (None, {"SSD_KERNELS_BUNDLE": RELEASED / "export.nar.xz"}, {}),
}


def test_what_it_cannot_serve_is_refused_at_the_start_with_the_reason(host, plain):
    for reason, (release, environment, options) in REFUSALS.items():
        if release in (None, host.version):
            assert re.search(
                f"SSD_KERNELS_BUNDLE.*({reason})", str(host.run("start", {**plain, **environment}, **options))
            )


def test_an_export_is_unpacked_once_for_every_process(host, bundle_path, tmp_path):
    tree, export = tmp_path / "bundle", tmp_path / "bundle.nar"
    shutil.copytree(bundle_path, tree)
    record = provenance.Record(f"/nix/store/{'a' * 32}-ssd-kernels", nar.hash_of(tree), None, "")
    export.write_bytes(b"".join(nar.dump({"bundle": tree, "narinfo": record.narinfo()})))
    first, second = (host.run("loaded", {"SSD_KERNELS_BUNDLE": export}, ranks) for ranks in (2, 1))
    assert first == second and record.nar_hash.partition(":")[2] in first[0]
    assert first[1] == host.run("loaded", {"SSD_KERNELS_BUNDLE": bundle_path})[1]


def test_a_folder_may_be_named_by_a_relative_link_or_by_its_variant(host, bundle_path, tmp_path):
    (tmp_path / "result").symlink_to(bundle_path)
    for given in (os.path.relpath(tmp_path / "result"), f"{bundle_path}/torch-cpu/"):
        assert host.run("loaded", {"SSD_KERNELS_BUNDLE": given})[0] == str(bundle_path.resolve() / "torch-cpu")


def test_a_hub_repository_is_fetched_at_its_revision(bundle_path, tmp_path):
    hub, files = Hub(), [file for file in (bundle_path / "torch-cpu").rglob("*") if "__pycache__" not in file.parts]
    hub.put("team/ssd", "main", {})
    hub.put("team/ssd", "v1", {f"build/{f.relative_to(bundle_path)}": f.read_bytes() for f in files if f.is_file()})
    environment = {
        **hub.environment(tmp_path),
        "PYTHONPATH": f"{ROOT}/plugins:{ROOT}/harness:{fetched(RELEASES[0])}:{fetched('imported')}",
    }
    try:  # in a new process, since the hub's client reads its address once
        code = "from ssd_vllm import source; source._backend = lambda: 'cpu'; print(source.load().__file__)"
        environment["SSD_KERNELS_BUNDLE"] = "team/ssd@v1"
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    finally:
        hub.close()
    assert str(tmp_path) in done.stdout, done.stderr


LOAD = """
import sys, pathlib, importlib.metadata
sys.path[:0] = sys.argv[2:]
import torch, ssd_qualify.bundle
k = ssd_qualify.bundle.load(pathlib.Path(sys.argv[1]))
print(importlib.metadata.version("kernels"), k.gemm(torch.ones(1, 3), torch.ones(3, 1)).item())
"""


def test_the_oldest_kernels_that_the_package_allows_loads_the_bundle(bundle_path):
    oldest = re.search(r'"kernels>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    paths = bundle_path / "torch-cpu", fetched("oldest-kernels"), ROOT / "harness"
    done = subprocess.run([sys.executable, "-c", LOAD, *paths], capture_output=True, text=True)
    assert done.stdout.split() == [f"{oldest}.0", "3.0"], done.stderr
