"""`switch(model, exact=True)` and `graphs=True`: generation has the bits of the training pass."""

import copy
import pickle
import sys
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version
from torch.utils._pytree import tree_map

from tests.support.exact_cases import MODES, gap, generate, padded, prompts, train_logits, whole_model
from tests.support.gemm_cases import assert_same_bits
from tests.support.scan_cases import assert_near
from tests.support.transformers_models import FAMILIES, generated, mixers, trained

CPU = torch.device("cpu")
each_family, each_mode = pytest.mark.parametrize("family", FAMILIES), pytest.mark.parametrize("mode", MODES)


def exact(k, family="bamba", device=CPU, dtype=torch.float32, graphs=False, **changes):
    return k.switch(whole_model(family, device, dtype, **changes), exact=True, graphs=graphs)


def cache_of(output):
    return next(value for value in output.values() if hasattr(value, "get_seq_length"))


def continued(model, tokens, cache, **keywords):
    name = "cache" if "cache" in model(tokens[:, :1], use_cache=True) else "past_key_values"
    return model(tokens, **{name: cache}, **keywords).logits


@each_family
@each_mode
def test_the_gap_is_zero_on_a_cpu(cpu, family, mode):
    assert MODES[mode](exact(cpu, family)) == 0


@pytest.mark.gpu
@each_family
@each_mode
@pytest.mark.parametrize(("dtype", "graphs"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)])
def test_the_gap_is_zero_on_a_gpu(k, device, family, mode, dtype, graphs):
    assert MODES[mode](exact(k, family, device, dtype, graphs)) == 0


@each_family
def test_a_model_that_is_not_exact_has_a_gap(cpu, family):
    assert MODES["alone"](cpu.switch(whole_model(family, CPU))) > 0


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mamba2", {"dtype": torch.bfloat16}),
        ("mamba2", {"dtype": torch.bfloat16, "residual_in_fp32": False, "use_conv_bias": False, "conv_kernel": 2}),
        ("granitemoehybrid", {"dtype": torch.bfloat16, "position_embedding_type": None}),
        ("falcon_h1", {"dtype": torch.float16, "mamba_rms_norm": True, "mamba_norm_before_gate": True}),
    ],
)
def test_the_gap_is_zero_in_other_configurations(cpu, family, changes):
    assert padded(exact(cpu, family, **changes)) == 0


@pytest.mark.parametrize("family", ("mamba2", "nemotron_h", "falcon_h1"))
def test_the_gap_is_zero_under_autocast(cpu, family):
    with torch.autocast("cpu", torch.bfloat16):
        assert padded(exact(cpu, family)) == 0


def assert_follows_the_plain_path(k, device, family, **changes):
    plain, (tokens, mask) = whole_model(family, device, **changes), prompts(device, (70, 70))
    model = k.switch(copy.deepcopy(plain), exact=True)
    # transformers 5.17's own decoding mixes up the rows of a FalconH1 whose norm comes before its gate.
    for run in (trained,) if changes else (trained, generated):
        found, wanted = run(model, tokens, mask), run(plain, tokens, mask)
        assert found.keys() == wanted.keys()
        for name in wanted:
            assert (found[name] - wanted[name]).norm() <= 3e-4 * wanted[name].norm(), name
    first, second = (trained(model, tokens, mask) for _ in range(2))
    for name in first:
        assert_same_bits(first[name], second[name])


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in FAMILIES), ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": True})],
)
def test_logits_and_gradients_follow_the_plain_path_on_a_cpu(cpu, family, changes):
    assert_follows_the_plain_path(cpu, CPU, family, **changes)


@pytest.mark.gpu
@each_family
def test_logits_and_gradients_follow_the_plain_path_on_a_gpu(k, device, family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_follows_the_plain_path(k, device, family)


def test_tied_experts_go_to_the_lower_index(cpu):
    router = exact(cpu, "granitemoehybrid").model.layers[0].block_sparse_moe.router
    torch.nn.init.ones_(router.weight)
    (chosen,) = (each for each in router(torch.ones(40, router.weight.shape[1])) if not each.is_floating_point())
    assert chosen.tolist() == [[0, 1]] * 40


@pytest.mark.parametrize("family", ("mamba2", "granitemoehybrid"))
def test_padding_may_lie_anywhere_and_every_output_keeps_its_shape(cpu, family):
    plain, (tokens, _) = whole_model(family, CPU).train(), prompts(CPU, (12, 12, 12))
    model, real = cpu.switch(copy.deepcopy(plain), exact=True), tokens % 3 != 0
    real[2] = False
    keywords = {"output_hidden_states": True, "output_router_logits": family != "mamba2"}
    found, wanted = (each(tokens, attention_mask=real, use_cache=False, **keywords) for each in (model, plain))
    shapes = [tree_map(lambda each: getattr(each, "shape", ()), dict(output)) for output in (found, wanted)]
    assert shapes[0] == shapes[1] and found.logits.isfinite().all()
    for row in range(2):
        assert gap(found.logits[row, real[row]].detach(), train_logits(model, tokens[row, real[row]][None])[0]) == 0
    assert isinstance(model(tokens, return_dict=False), tuple)


@pytest.mark.parametrize("family", ("mamba2", "zamba2"))
@pytest.mark.parametrize("reentrant", (False, True))
def test_checkpointing_changes_no_bit(cpu, family, reentrant):
    model, batch = exact(cpu, family), prompts(CPU, (12, 5))
    wanted = trained(model, *batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = trained(model, *batch)
    assert_same_bits(found["logits"], wanted["logits"])
    torch.testing.assert_close(found, wanted)


@torch.no_grad()
def test_a_cache_can_be_brought_copied_and_continued_past_its_capacity(cpu):
    from transformers import DynamicCache

    model, (tokens, _) = exact(cpu).eval(), prompts(CPU, (270,))
    whole, cache = model(tokens, use_cache=False).logits, DynamicCache(config=model.config)
    assert gap(continued(model, tokens[:, :250], cache), whole[:, :250]) == 0
    for other in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert gap(continued(model, tokens[:, 250:], other), whole[:, 250:]) == 0
    name = "cache" if "cache" in model(tokens[:, :1]) else "past_key_values"
    result = generate(model, tokens, torch.ones_like(tokens), max_new_tokens=1, **{name: cache})
    assert gap(result.logits[0], whole[:, -1]) == 0 and cache.get_seq_length() == 270
    cache.reset()
    assert gap(continued(model, tokens[:, :9], cache), whole[:, :9]) == 0


def test_single_padded_tokens_and_an_assistant_keep_the_gap_at_zero(cpu):
    model, (tokens, mask) = exact(cpu), prompts(CPU, (5, 2))
    assert gap(*(torch.stack(generate(model, tokens, mask, prefill_chunk_size=n).logits) for n in (1, None))) == 0
    drafted = generate(model, tokens[:1], mask[:1], assistant_model=exact(cpu, "nemotron_h").eval())
    assert gap(torch.stack(drafted.logits), torch.stack(generate(model, tokens[:1], mask[:1]).logits)) == 0


@pytest.mark.parametrize("family", ("mamba2", "bamba"))
def test_a_second_turn_is_exact_or_refused(cpu, family, monkeypatch):
    model, (tokens, mask) = exact(cpu, family), prompts(CPU, (9,))
    wanted = torch.stack(generate(model, tokens, mask).logits)

    def second_turn(name="past_key_values", **options):
        first = generate(model, tokens[:, :5], mask[:, :5], max_new_tokens=1, prompt_lookup_num_tokens=2)
        return torch.stack(generate(model, tokens, mask, **{name: cache_of(first)}, **options).logits)

    assert gap(second_turn(), wanted) == 0
    if family == "mamba2":
        assert gap(second_turn("cache_params"), wanted) == 0
    with pytest.raises(ValueError, match="cannot continue a filled cache with prompt lookup"):
        second_turn(prompt_lookup_num_tokens=2)
    if Version(sys.modules["transformers"].__version__) >= Version("5.27"):
        assert gap(second_turn(prefill_chunk_size=3), wanted) == 0
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(ValueError, match="cannot continue a filled cache with prefill_chunk_size"):
        second_turn(prefill_chunk_size=3)


@pytest.mark.parametrize(("name", "value"), [("is_causal", False), ("output_attentions", True)])
def test_an_option_that_attention_would_ignore_is_refused(cpu, name, value):
    model, (tokens, _) = exact(cpu), prompts(CPU, (4,))
    with pytest.raises(ValueError, match=f"^{name} is"):
        model(tokens, **{name: value})
    setattr(model.config, name, value)
    with pytest.raises(ValueError, match=f"^{name} is"):
        model(tokens)
    assert model(tokens, **{name: not value}).logits.isfinite().all()


def test_a_cache_that_cannot_be_right_is_refused(cpu):
    model, (tokens, _) = exact(cpu).eval(), prompts(CPU, (4, 4))
    filled = model(tokens, use_cache=True)
    with pytest.raises(NotImplementedError, match="fills a cache has no gradient"):
        filled.logits.sum().backward()
    packed = {"seq_idx": torch.tensor([[0, 0, 1, 1]] * 2)}
    for message, call in {
        "recorded gradients": lambda: continued(model, tokens, cache_of(model(tokens))),
        "gradients; use": lambda: continued(model, tokens, cache_of(exact(cpu).train()(tokens, use_cache=True))),
        "had packed sequences": lambda: continued(model, tokens, cache_of(model(tokens, use_cache=True, **packed))),
        "holds several sequences": lambda: continued(model, tokens, cache_of(filled), **packed),
        "not exact": lambda: continued(model, tokens, cache_of(whole_model("bamba", CPU).eval()(tokens))),
        "has 2 rows": lambda: continued(model, tokens[:1], cache_of(filled)),
        "can drop 0 tokens": lambda: cache_of(filled).crop(-1),
        "without room": lambda: cache_of(filled).activate_past_recording(),
        "^beam_idx": lambda: cache_of(filled).reorder_cache(torch.tensor([0, 2])),
        "^attention_mask has shape": lambda: model(tokens, attention_mask=torch.ones(2, 1, 4, 4)),
        "^cache_implementation is 'static'": lambda: model.generate(tokens, cache_implementation="static"),
        "^prompt_lookup_num_tokens": lambda: model.generate(tokens[:1], prompt_lookup_num_tokens=65),
        "only through that": lambda: mixers(model)[0](torch.ones(1, 1, model.config.hidden_size)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert cache_of(filled).get_seq_length() == 4
    model.model.layers[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.generate(tokens, past_key_values=cache_of(filled), attention_mask=torch.ones(2, 8), max_new_tokens=1)
    with pytest.raises(ValueError, match="changed only some layers"):
        cache_of(filled).reorder_cache(torch.tensor([0, 1]))


class Adapter(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(-1)


SPOILERS = {
    r"model\.lm_head is a Adapter .* forward": lambda model: setattr(model, "lm_head", Adapter(2, 2)),
    r"layers\.1\.feed_forward\.act_fn is a Mish": lambda model: setattr(
        last(model).feed_forward, "act_fn", torch.nn.Mish()
    ),
    r"layers\.1\.self_attn .* attention_dropout": lambda model: setattr(
        last(model).self_attn, "attention_dropout", 0.1
    ),
    r"rotary_emb .* 'dynamic'": lambda model: setattr(model.model.rotary_emb, "rope_type", "dynamic"),
    r"o_proj .* torch\.float64": lambda model: last(model).self_attn.o_proj.double(),
    r"q_proj .* on meta": lambda model: last(model).self_attn.q_proj.to("meta"),
    r"conv1d .* hooks": lambda model: mixers(model)[0].conv1d.register_forward_hook(print),
    r"mamba .* ssm_state_size is 512": lambda model: setattr(mixers(model)[0], "ssm_state_size", 512),
    r"final_layernorm has had its forward replaced": lambda model: setattr(
        model.model.final_layernorm, "forward", print
    ),
}


def last(model):
    return model.model.layers[-1]


@pytest.mark.parametrize("message", SPOILERS)
def test_a_module_that_cannot_be_exact_is_named_and_nothing_changes(cpu, message):
    model = cpu.switch(whole_model("bamba", CPU))
    SPOILERS[message](model)
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        cpu.switch(model, exact=True)
    assert [type(module) for module in model.modules()] == classes


def test_generation_warns_of_a_module_that_came_later(cpu):
    model, batch = exact(cpu), prompts(CPU, (4,))
    model.lm_head = torch.nn.Linear(*model.lm_head.weight.shape[::-1])
    with pytest.warns(UserWarning, match=r"model\.lm_head was added after"):
        generate(model, *batch)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* was added after")
        assert MODES["alone"](cpu.switch(model, exact=True)) == 0


def test_only_a_whole_model_can_be_exact(cpu):
    with pytest.raises(ValueError, match="only a whole model"):
        cpu.switch(whole_model("bamba", CPU).model.layers[0], exact=True)


def test_it_lasts_through_copies_and_is_undone(cpu):
    plain, (tokens, _) = whole_model("nemotron_h", CPU), prompts(CPU, (9,))
    model = cpu.switch(cpu.switch(copy.deepcopy(plain)), exact=True)
    wanted = train_logits(model, tokens)
    assert list(model.state_dict()) == list(plain.state_dict())
    assert not any(
        hasattr(type(module), "kernel_layer_name") for module in model.modules() if "Norm" in str(type(module))
    )
    if hasattr(model, "reset_kernels"):  # this kernelizes with an empty mapping
        model.reset_kernels()
    for other in (model, copy.deepcopy(model)):
        assert_same_bits(train_logits(other, tokens), wanted)
        assert MODES["alone"](other) == 0
    assert_same_bits(train_logits(pickle.loads(pickle.dumps(exact(cpu, "nemotron_h"))), tokens), wanted)
    assert type(cpu.switch(model).lm_head) is torch.nn.Linear
    assert list(map(type, cpu.switch_back(model).modules())) == list(map(type, plain.modules()))
    assert_near(train_logits(model, tokens), wanted, 2e-4)


@pytest.mark.parametrize("mode", ("padded", "beams", "prompt_lookup"))
def test_steps_go_through_a_graphs_own_inputs(cpu, mode, monkeypatch):
    """The stand-in for a graph runs the captured call again at each replay."""
    replays = []

    def capture(call, device, pool):
        def replay():
            replays.append(call)
            results[:] = call()

        results = []
        return SimpleNamespace(replay=replay, pool=lambda: None), results

    monkeypatch.setattr(cpu.integrations.exact.graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(cpu.integrations.exact.graphs, "capture", capture)
    assert MODES[mode](exact(cpu, graphs=True)) == 0 and len(replays) > len(set(replays)) > 0


def test_with_graphs_a_model_keeps_its_last_memory_until_it_trains(cpu):
    model, batch = exact(cpu, graphs=True), prompts(CPU, (5, 3))
    with pytest.warns(UserWarning, match="graphs=True needs a GPU"):
        first = generate(model, *batch)
        second = generate(model, *batch)
        kept = weakref.ref(cache_of(second).contents.memory)
        assert kept() is not cache_of(first).contents.memory
        del second
        third = generate(model, *batch)
    assert (
        cache_of(third).contents.memory is kept() and gap(*(torch.stack(each.logits) for each in (first, third))) == 0
    )
    del third
    model.train()
    assert kept() is None


@pytest.mark.gpu
@pytest.mark.parametrize("family", ("mamba2", "granitemoehybrid"))
def test_a_graph_is_replayed_and_follows_new_weights_and_a_longer_cache(k, device, family):
    model, batch = exact(k, family, device, torch.bfloat16, graphs=True), prompts(device, (250, 100))
    generate(model, *batch, max_new_tokens=12)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.03)
    with k.record_launches() as one:
        generate(model, *batch, max_new_tokens=1)
    with k.record_launches() as many:
        result = generate(model, *batch, max_new_tokens=12)
    assert len(many) == len(one) + 11  # the head's
    real = torch.nn.functional.pad(batch[1], (0, 11), value=1)
    wanted = train_logits(model, result.sequences[:, :-1], attention_mask=real)[:, -12:]
    assert gap(torch.stack(result.logits, 1), wanted) == 0
