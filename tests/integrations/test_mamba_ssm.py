"""mamba_ssm's own models after `patch_mamba_ssm`. `make mamba-ssm` installs its Python, with no compiled part."""

import copy
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional

from tests.support.paths import ROOT

REQUIRED = os.environ.get("SSD_KERNELS_MAMBA_SSM")
FOLDER = ROOT / Path(REQUIRED or ".venv/mamba-ssm")
MIXER = {"d_state": 16, "headdim": 8, "ngroups": 2, "chunk_size": 32}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mamba(cpu):
    if not (FOLDER / "mamba_ssm").is_dir():
        (pytest.fail if REQUIRED else pytest.skip)(f"{FOLDER} has no mamba_ssm; run `make mamba-ssm`")
    with pytest.MonkeyPatch.context() as patch, mock.patch("torch.cuda.Event"):  # `generate` makes two, even on a CPU
        patch.syspath_prepend(FOLDER)
        with cpu.patch_mamba_ssm():
            importlib.import_module("mamba_ssm.modules.mamba2_simple")
            yield sys.modules["mamba_ssm"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "mamba_ssm"]:
        del sys.modules[name]


def language_model(mamba, **options):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "n_layer": 2, "vocab_size": 16, "ssm_cfg": {"layer": "Mamba2", **MIXER}}
    return mamba.MambaLMHeadModel(mamba.models.config_mamba.MambaConfig(**{**sizes, **options}))


def plain_mixer(mixer, u):
    """Token by token, with none of the bundle's functions."""
    inner, heads, groups = mixer.d_inner, mixer.nheads, mixer.ngroups
    z, mixed, dt = mixer.in_proj(u).split([inner, mixer.conv1d.in_channels, heads], -1)
    x, BC = functional.silu(mixer.conv1d(mixed.mT)[..., : u.shape[1]].mT).tensor_split([inner], -1)
    B, C = BC.unflatten(-1, (2, groups, 1, -1)).repeat_interleave(heads // groups, 3).unbind(2)
    x, dt = x.unflatten(-1, (heads, -1, 1)), functional.softplus(dt + mixer.dt_bias)[..., None, None]
    state, outputs = 0, []
    for t in range(u.shape[1]):
        state = state * (-dt[:, t] * mixer.A_log.exp()[:, None, None]).exp() + dt[:, t] * x[:, t] * B[:, t]
        outputs.append((state * C[:, t]).sum(-1) + mixer.D[:, None] * x[:, t, ..., 0])
    y = (torch.stack(outputs, 1).flatten(2) * functional.silu(z)).unflatten(-1, (groups, -1))
    y = y if mixer.norm.group_size else y.flatten(2)[:, :, None]
    return mixer.out_proj(functional.rms_norm(y, y.shape[-1:], eps=1e-5).flatten(2) * mixer.norm.weight)


def plain_logits(model, tokens):
    def normed(norm, x):
        if norm.bias is None:
            return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)

    x = model.backbone.embedding(tokens)
    for block in model.backbone.layers:
        x = x + plain_mixer(block.mixer, normed(block.norm, x))
        if block.mlp is not None:
            x = x + block.mlp(normed(block.norm2, x))
    return model.lm_head(normed(model.backbone.norm_f, x))


def assert_same_step(module, twin, out, wanted):
    ends = [(out, module), (wanted, twin)]
    found, exact = ([end, *torch.autograd.grad(end.sin().sum(), list(of.parameters()))] for end, of in ends)
    for got, each in zip(found, exact, strict=True):
        assert (got - each).norm() <= 1e-4 * each.norm()


@pytest.mark.parametrize("options", ({}, {"rms_norm": False, "d_intermediate": 16}, {"fused_add_norm": False}), ids=str)
def test_a_language_model_has_the_logits_and_gradients_of_plain_pytorch(mamba, options):
    model, tokens = language_model(mamba, **options), torch.randint(16, (2, 37))
    twin = copy.deepcopy(model).double()
    assert_same_step(model, twin, model(tokens).logits, plain_logits(twin, tokens))


def test_a_language_model_learns_to_count_and_generates_that(mamba):
    model, tokens = language_model(mamba), (torch.arange(8)[:, None] * 2 + torch.arange(12)) % 16
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(25):
        optimizer.zero_grad()
        functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:]).backward()
        optimizer.step()
    made = model.generate(tokens[:, :3], 12, return_dict_in_generate=True, output_scores=True)
    assert torch.equal(made.sequences, tokens)
    torch.testing.assert_close(torch.stack(made.scores, 1), model(tokens).logits[:, 2:-1], rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_packed_prefill_and_the_next_step_match_each_sequence_alone(mamba):
    model, lengths, following = language_model(mamba), torch.tensor([35, 1, 3]), torch.randint(16, (3, 1))
    tokens, cache = torch.randint(16, (1, 39)), mamba.utils.generation.InferenceParams(64, 3)
    offsets, labels = functional.pad(lengths.cumsum(0), (1, 0)).int(), torch.repeat_interleave(lengths)[None].int()
    prefill = model(tokens, inference_params=cache, cu_seqlens=offsets, seq_idx=labels).logits[0]
    cache.seqlen_offset = 35
    step = model(following, inference_params=cache).logits
    for place, (start, end) in enumerate(offsets.unfold(0, 2, 1).tolist()):
        alone = plain_logits(model, torch.cat((tokens[0, start:end], following[place]))[None])[0]
        torch.testing.assert_close(torch.cat((prefill[start:end], step[place])), alone, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fused", (True, False))
def test_the_simple_layer_matches_plain_pytorch(mamba, fused):
    torch.manual_seed(0)
    layer = mamba.modules.mamba2_simple.Mamba2Simple(16, **{**MIXER, "ngroups": 1}, use_mem_eff_path=fused)
    twin, u = copy.deepcopy(layer).double(), torch.randn(2, 9, 16)
    assert_same_step(layer, twin, layer(u), plain_mixer(twin, u.double()))


def test_mamba_1_says_what_it_lacks(mamba):
    with pytest.raises(NotImplementedError, match=r"does not provide .*mamba_inner_fn.*selective_scan_cuda"):
        mamba.Mamba(8)(torch.randn(1, 3, 8))


def test_the_models_follow_the_patch_off_and_on(mamba, cpu):
    def functions():
        layer, norms = mamba.modules.mamba2, mamba.ops.triton.layer_norm
        return layer.mamba_chunk_scan_combined, mamba.modules.block.layer_norm_fn, norms.rms_norm_fn

    cpu.unpatch_mamba_ssm()
    assert all(function.__module__.startswith("mamba_ssm.") for function in functions())
    assert mamba.modules.mamba2.causal_conv1d_fn is None
    cpu.patch_mamba_ssm()
    assert functions() == (cpu.mamba_chunk_scan_combined, cpu.layer_norm_fn, cpu.rms_norm_fn)
    assert mamba.modules.mamba2.causal_conv1d_varlen_states is cpu.causal_conv1d_varlen_states
