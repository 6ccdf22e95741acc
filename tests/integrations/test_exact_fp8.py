"""`switch(model, precision="fp8")`: generation has the bits of a training pass in FP8."""

import copy
import functools
import pickle

import pytest
import torch

from ssd_qualify.checks.fp8 import oracle
from tests.support.exact_cases import MODES, generate, padded, prompts, train_logits, whole_model
from tests.support.gemm_cases import assert_same_bits
from tests.support.transformers_models import FAMILIES, trained

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gap_is_zero_on_a_cpu(cpu, family):
    assert padded(cpu.switch(whole_model(family, CPU), precision="fp8")) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("graphs", (False, True))
def test_the_gap_is_zero_on_a_gpu(k, device, family, graphs):
    model = k.switch(whole_model(family, device, torch.bfloat16), precision="fp8", graphs=graphs)
    assert [MODES[mode](model) for mode in ("padded", "padded_or_packed_training", "prompt_lookup")] == [0] * 3


def test_the_gap_is_zero_under_autocast(cpu):
    with torch.autocast("cpu", torch.bfloat16):
        assert padded(cpu.switch(whole_model("granitemoehybrid", CPU), precision="fp8")) == 0


def rounded_linear(layer, x):
    """With operands as FP8 holds them, and gradients that pass straight through."""

    def rounded(tensor, block):
        values = oracle.dequantized(*oracle.quantized(tensor.detach().flatten(0, -2), block), block)[0]
        return values.float().view_as(tensor) + (tensor - tensor.detach())

    return torch.nn.functional.linear(rounded(x, "lines"), rounded(layer.weight, "squares"), layer.bias)


def test_training_repeats_and_follows_a_plain_model_with_rounded_operands(cpu):
    plain, given = whole_model("bamba", CPU), prompts(CPU, (30, 30))
    model = pickle.loads(pickle.dumps(cpu.switch(copy.deepcopy(plain), precision="fp8")))
    for layer in plain.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(rounded_linear, layer)
    found, again, wanted = (trained(each, *given) for each in (model, model, plain))
    for name in wanted:
        assert_same_bits(found[name], again[name])
        # The backward pass rounds its own operands too, by about 3% each.
        assert (found[name] - wanted[name]).norm() <= (0.01 if name == "logits" else 0.12) * wanted[name].norm(), name


def test_switching_again_without_a_precision_leaves_fp8(cpu):
    model, (tokens, _) = cpu.switch(whole_model("mamba2", CPU), exact=True), prompts(CPU, (9,))
    before = train_logits(model, tokens)
    assert not torch.equal(train_logits(cpu.switch(model, precision="fp8"), tokens), before)
    assert_same_bits(train_logits(cpu.switch(model, exact=True), tokens), before)


def test_experts_have_the_gradients_of_their_own_projections(cpu):
    generator, counts = torch.Generator().manual_seed(0), [3, 0, 6]
    x, weights, dy = (torch.randn(shape, generator=generator) for shape in ((9, 40), (3, 24, 40), (9, 24)))
    found = cpu.fp8.api.project(x.requires_grad_(), weights.requires_grad_(), row_counts=torch.tensor(counts))
    wanted = torch.cat([cpu.linear(*each, precision="fp8") for each in zip(x.split(counts), weights, strict=True)])
    dx, dw = torch.autograd.grad(found, (x, weights), dy)
    assert_same_bits(found, wanted)
    assert_same_bits(dx, torch.autograd.grad(wanted, x, dy)[0])
    torch.testing.assert_close(
        dw, torch.stack([d.T @ a for d, a in zip(dy.split(counts), x.split(counts), strict=True)])
    )


@pytest.mark.filterwarnings("ignore:graphs=True needs a GPU")
def test_weights_are_quantised_once_for_each_cache(cpu, monkeypatch):
    model, calls, stock = cpu.switch(whole_model("mamba2", CPU), precision="fp8", graphs=True), [], cpu.quantize
    monkeypatch.setattr(cpu.fp8.api, "quantize", lambda *given: calls.append(1) or stock(*given))
    with torch.inference_mode():
        generate(model, *prompts(CPU))
    assert len(calls) == 2 * model.config.num_hidden_layers
    for parameter in model.parameters():
        parameter.data.mul_(1.1)
    assert padded(model) == 0 and len(calls) == 4 * model.config.num_hidden_layers


# A gate must be whole blocks, and transformers cannot make NemotronH's experts in FP8.
LOADABLE = {
    "granitemoehybrid": {"intermediate_size": 128},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "mlp"]},
}


def as_checkpoint(k, model, block=(128, 128), **settings):
    """With the modules that transformers makes to load an FP8 checkpoint, which hold the model's quantised weights."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    state, config = model.state_dict(), FineGrainedFP8Config(weight_block_size=block, **settings)
    model = replace_with_fp8_linear(copy.deepcopy(model), ["lm_head"], config, pre_quantized=True)
    for name, empty in model.state_dict().items():
        if empty.dtype is torch.float8_e4m3fn:
            state[name], state[f"{name}_scale_inv"] = k.quantize(state[name], (128, 128))
            if state[f"{name}_scale_inv"].shape != (shape := model.get_parameter(f"{name}_scale_inv").shape):
                state[f"{name}_scale_inv"] = torch.ones(shape)
        state.setdefault(name, torch.ones(empty.shape))
    model.load_state_dict(state, assign=True)
    return model


def has_the_bits_of_its_source(k, family, device, dtype, **options):
    plain = whole_model(family, device, dtype, **LOADABLE.get(family, {}))
    model, (tokens, _) = k.switch(as_checkpoint(k, plain), **options), prompts(device, (30, 30))
    assert any(each.dtype is torch.float8_e4m3fn for each in model.parameters())
    assert_same_bits(train_logits(model, tokens), train_logits(k.switch(plain, precision="fp8"), tokens))
    assert padded(model) == 0
    found, wanted = (trained(each, tokens) for each in (model, plain))
    assert not any(name.endswith(("_scale_inv", "_proj.weight")) for name in found)
    name = next(name for name in found if name.endswith("conv1d.weight"))
    assert (found[name] - wanted[name]).float().norm() <= 0.12 * wanted[name].float().norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_fp8_checkpoint_is_exact_on_a_cpu(cpu, family):
    has_the_bits_of_its_source(cpu, family, CPU, torch.float32, exact=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ("bamba", "granitemoehybrid"))
def test_an_fp8_checkpoint_is_exact_on_a_gpu(k, device, family):
    has_the_bits_of_its_source(k, family, device, torch.bfloat16, graphs=True)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    (
        ("mamba2", {"block": (64, 64)}, r"blocks of \(64, 64\)"),
        ("mamba2", {"activation_scheme": "static"}, "activation_scheme is 'static'"),
        ("mamba2", {}, "must not be cast"),
        ("granitemoehybrid", {}, "gate are not whole blocks"),
    ),
)
def test_a_checkpoint_that_would_be_misread_is_refused(cpu, family, settings, reason):
    model = as_checkpoint(cpu, whole_model(family, CPU), **settings)
    with pytest.raises(ValueError, match=f"is a FP8.* that cannot be made exact: .*{reason}"):
        cpu.switch(model.float() if "cast" in reason else model, exact=True)


def test_a_checkpoint_that_is_cast_after_the_switch_is_refused(cpu):
    model = cpu.switch(as_checkpoint(cpu, whole_model("mamba2", CPU)), exact=True).to(torch.bfloat16)
    with pytest.raises(ValueError, match=r"FP8Linear cannot run: its weight is torch\.bfloat16.*must not be cast"):
        train_logits(model, prompts(CPU, (9,))[0])


def test_a_hook_on_the_output_projection_sees_decoding_and_changes_no_bit(cpu):
    model, seen = cpu.switch(whole_model("mamba2", CPU), precision="fp8"), []
    wanted = generate(model, *prompts(CPU)).logits
    model.backbone.layers[0].mixer.out_proj.register_forward_hook(lambda *_: seen.append(1))
    assert_same_bits(torch.stack(generate(model, *prompts(CPU)).logits), torch.stack(wanted))
    assert len(seen) == len(wanted)


def test_another_precision_is_refused(cpu):
    with pytest.raises(ValueError, match=r"^precision is 'fp4'"):
        cpu.switch(whole_model("mamba2", CPU), precision="fp4")
