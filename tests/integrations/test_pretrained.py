"""With real weights, this attention, these norms and these log-probabilities give transformers' own perplexity."""

import functools

import pytest
import torch

from tests.support.paths import ROOT

TOKENS = 700


def attend(k, module, query, key, value, attention_mask, scaling=None, **_):
    return k.attention(*(each.transpose(1, 2) for each in (query, key, value)), causal=True, scale=scaling), None


def normalise(k, norm, x):
    if isinstance(norm, torch.nn.LayerNorm):
        return k.layer_norm_fn(x, norm.weight, norm.bias, eps=norm.eps)
    return k.rms_norm_fn(x, norm.weight, None, eps=norm.variance_epsilon)


@pytest.mark.slow
@pytest.mark.parametrize("name", ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"))
@torch.no_grad()
def test_the_perplexity_of_a_page_is_transformers_own(name, device, request):
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    k = request.getfixturevalue("k" if device.type == "cuda" else "cpu")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face Hub: {str(error)[:100]}")
    page = " ".join((ROOT / "LICENSE").read_text().split())[4000:9000]
    tokens = tokenizer(page, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids.to(device)
    assert tokens.shape[1] == TOKENS
    theirs = model.to(device)(tokens, labels=tokens)

    calls = []

    def counted(function, *args, **kwargs):
        calls.append(function)
        return function(k, *args, **kwargs)

    AttentionInterface.register("ssd_kernels", functools.partial(counted, attend))
    model.set_attn_implementation("ssd_kernels")
    for module in model.modules():
        if type(module).__name__.endswith("Norm"):
            module.forward = functools.partial(counted, normalise, module)
    ours = k.token_logprobs(model(tokens).logits[:, :-1], tokens[:, 1:])

    layers = model.config.num_hidden_layers
    assert (calls.count(attend), calls.count(normalise)) == (layers, 2 * layers + 1)
    perplexities = float(ours.mean().neg().exp()), float(theirs.loss.exp())
    print(f"{name}: perplexity {perplexities[0]:.6f}, and transformers' own {perplexities[1]:.6f}")
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-4) and perplexities[1] < 100
    wanted = theirs.logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]
    torch.testing.assert_close(ours, wanted, rtol=0, atol=1e-3)
