"""The layers and `switch` in transformers' six Mamba-2 families, against its plain PyTorch path."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch

from tests.support.gemm_cases import assert_same_bits
from tests.support.scan_cases import assert_near, inputs
from tests.support.transformers_models import FAMILIES, generated, mixers, modeling, padded_batch, small_model, trained

CPU = torch.device("cpu")
# Each layer, and the function that it replaces.
FUNCTIONS = {
    "causal_conv1d_fn": "causal_conv1d_fn",
    "causal_conv1d_update": "causal_conv1d_update",
    "mamba_chunk_scan_combined": "mamba2_chunk_scan",
    "mamba_split_conv1d_scan_combined": "mamba2_split_conv1d_scan_combined",
    "selective_state_update": "mamba2_selective_state_update",
}


def error_of(found, wanted):
    return float((found.double() - wanted).norm() / wanted.double().norm())


def assert_agree(found, wanted, bound=2e-4):
    assert found.keys() == wanted.keys()
    errors = {name: error_of(found[name], wanted[name]) for name in wanted}
    assert all(error <= bound for error in errors.values()), errors


def operations(k, launches):
    """A route can serve several operations, so this leaves out those that others imply."""
    names = {launch.route for launch in launches}
    served = {slot.split(".")[0] for route in k.routes() if route["name"] in names for slot in route["slots"]}
    return served & {"conv", "conv_update", "scan", "state_update", "norm", "gemm"}


def batch_for(device):
    return padded_batch(device, 150 if device.type == "cuda" else 8)


def with_twin(k, model):
    """The model, and a switched copy."""
    return model, k.switch(copy.deepcopy(model))


@pytest.fixture(autouse=True)
def float32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_have_the_signatures_of_the_installed_transformers(k, family):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name: (each.kind, each.default) for each in parameters if each.name != "self"}

    assert sorted(k.layers.__all__) == sorted(FUNCTIONS)
    for layer, name in FUNCTIONS.items():
        function = getattr(modeling(family), name)
        ours, theirs = described(getattr(k.layers, layer).forward), described(getattr(function, "forward", function))
        if "dilation" not in theirs:  # as in 5.17, which does not accept this `kernels` anyway
            ours.pop("dilation", None)
        assert list(ours.items()) == list(theirs.items())


@pytest.mark.on_device
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_training_follows_the_plain_path(k, device, family):
    (plain, model), batch = with_twin(k, small_model(family, device)), batch_for(device)
    with k.record_launches() as launches:
        wanted = trained(plain, *batch)
        assert not launches
        assert_agree(trained(model, *batch), wanted)
    assert operations(k, launches) == {"conv", "scan", "gemm", *["norm"] * (family != "falcon_h1")}
    assert {launch.origin for launch in launches} == {"prebuilt" if device.type == "cuda" else "interpreted"}


@pytest.mark.on_device
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_cached_generation_follows_the_plain_path(k, device, family):
    (plain, model), batch = with_twin(k, small_model(family, device, groups=2)), batch_for(device)
    with k.record_launches() as launches:
        wanted = generated(plain, *batch)
        assert not launches
        assert_agree(generated(model, *batch), wanted)
    assert operations(k, launches) == {"conv", "conv_update", "scan", "state_update"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_accurate_as_the_plain_path(k, device, family):
    """Both paths round, so each is held against float32 on the same weights."""
    rounded, batch = small_model(family, device, groups=2).bfloat16(), batch_for(device)
    models = (copy.deepcopy(rounded).float(), *with_twin(k, rounded))
    for run in (trained, generated):
        wanted, plain, ours = (run(model, *batch) for model in models)
        # A head's parameters are too few for an error of their own to be steady, so they get only the loose bound.
        names = [name for name in wanted if wanted[name].numel() > 4]
        for name in names:
            assert error_of(ours[name], wanted[name]) <= 2 * error_of(plain[name], wanted[name]) + 2**-6, name
        assert_agree(ours, wanted, 0.5)


@pytest.mark.on_device
@pytest.mark.slow
def test_float32_weights_under_autocast(k, device):
    (plain, model), batch = with_twin(k, small_model("mamba2", device)), batch_for(device)
    for run in (trained, generated):
        wanted = run(plain, *batch)
        with torch.autocast(device.type, torch.bfloat16):
            found = run(model, *batch)
        assert_agree(
            *({name: each[name] for name in wanted if each[name].numel() > 4} for each in (found, wanted)), 0.1
        )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {"groups": 2}) for family in FAMILIES),
        ("falcon_h1", {"groups": 2, "mamba_rms_norm": True, "mamba_norm_before_gate": True}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
        ("mamba2", {"use_conv_bias": False, "conv_kernel": 2, "time_step_limit": (0.2, 0.4)}),
    ],
)
def test_the_cpu_variant_follows_the_plain_path_in_other_configurations(cpu, family, changes):
    (plain, model), batch = with_twin(cpu, small_model(family, CPU, **changes)), padded_batch(CPU, 70)
    assert_agree(trained(model, *batch), trained(plain, *batch))


@pytest.mark.parametrize("training", (False, True))
@pytest.mark.parametrize("keyword", ("seq_idx", "cu_seqlens", "cu_seq_lens_q"))
def test_packed_sequences_are_kept_apart(cpu, keyword, training):
    (plain, model), (tokens, _) = with_twin(cpu, small_model("mamba2", CPU).base_model), padded_batch(CPU, 8)
    marks = torch.tensor([[0] * 3 + [1] * 5] if keyword == "seq_idx" else [0, 3, 8], dtype=torch.int32)
    wanted = torch.cat([plain.eval()(part)[0] for part in tokens[:1].split([3, 5], 1)], 1)
    assert_near(model.train(training)(tokens[:1], use_cache=not training, **{keyword: marks})[0], wanted)


@pytest.mark.parametrize("keyword", ("seq_idx", "cu_seqlens", "cu_seq_lens_q"))
def test_layers_honour_packing_and_pass_over_other_keywords(cpu, keyword):
    labels = torch.tensor([[0, 0, 0, 1, 1], [2, 3, 3, 3, 3]])
    keywords = {keyword: labels if keyword == "seq_idx" else torch.tensor([0, 3, 5, 6, 10]), "use_cache": True}
    given = inputs(CPU, length=5)
    x, wanted = given.pop("x"), cpu.mamba_chunk_scan_combined
    found = cpu.layers.mamba_chunk_scan_combined()(x, **given, chunk_size=8, **keywords)
    assert_same_bits(found, wanted(x, **given, chunk_size=8, seq_idx=labels))
    # A cache puts its tokens before those that the marks cover.
    x, weight = torch.randn(2, 3, 2 + 5), torch.randn(3, 3)
    found = cpu.layers.causal_conv1d_fn()(x, weight, dilation=2, **keywords)
    assert_same_bits(found, cpu.causal_conv1d_fn(x, weight, None, labels[:, [0, 0, 0, 1, 2, 3, 4]], dilation=2))


@pytest.mark.on_device
def test_layers_take_sequence_major_strides_and_no_tokens(k, device):
    given, scan = inputs(device), k.layers.mamba_chunk_scan_combined()
    moved = {name: given[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in ("x", "dt", "B", "C", "z")}

    def run(changes):
        arguments = {**given, **changes}
        return scan(arguments.pop("x"), **arguments, chunk_size=8, return_final_states=True)

    assert_same_bits(run(moved)[0], run({})[0])
    out, final = run({name: tensor[:, :0] for name, tensor in moved.items()})
    assert out.shape[1] == 0 and torch.equal(final, given["initial_states"])
    empty = k.layers.causal_conv1d_fn()(torch.ones(2, 3, 0, device=device), torch.ones(3, 4, device=device))
    assert empty.shape == (2, 3, 0)


@pytest.mark.on_device
def test_a_cache_continues_by_one_token_or_several_without_no_grad(k, device):
    (plain, model), (tokens, _) = with_twin(k, small_model("nemotron_h", device).eval()), padded_batch(device, 6)
    cache, parts = None, []
    for part in tokens.split([2, 3, 1], 1):
        result = model(part, past_key_values=cache, use_cache=True)
        cache, parts = result.past_key_values, [*parts, result.logits]
    assert_near(torch.cat(parts, 1), plain(tokens).logits, 2e-4)


@pytest.mark.on_device
def test_a_switch_lasts_through_modes_and_copies_until_it_is_undone(k, device):
    model, (tokens, _) = small_model("mamba2", device).eval(), padded_batch(device, 3)
    stock, keys, before = type(mixers(model)[0]), list(model.state_dict()), model(tokens).logits

    def uses_ours(model):
        with k.record_launches() as launches:
            model(tokens[:1], use_cache=False)
        return bool(launches)

    assert k.switch(k.switch(model)) is model and list(model.state_dict()) == keys
    assert uses_ours(model.train()) and uses_ours(model.eval())
    assert uses_ours(copy.deepcopy(model)) and uses_ours(pickle.loads(pickle.dumps(model)))
    assert not uses_ours(small_model("mamba2", device))
    if hasattr(model, "reset_kernels"):  # this kernelizes with an empty mapping
        model.reset_kernels()
        assert uses_ours(model)
    assert k.switch_back(model) is model and type(mixers(model)[0]) is stock and not uses_ours(model)
    assert_same_bits(model(tokens).logits, before)


@pytest.mark.on_device
def test_a_subclass_and_a_wrapped_forward_are_switched(k, device):
    (mixer,) = mixers(small_model("mamba2", device).eval())
    hidden = torch.randn(1, 3, mixer.hidden_size, device=device)

    class Doubled(type(mixer)):
        def forward(self, hidden_states):
            return 2 * super().forward(hidden_states)

    wanted = 2 * mixer(hidden)
    mixer.__class__ = Doubled
    # As accelerate's hooks do it.
    mixer._old_forward, mixer.forward = mixer.forward, lambda *arguments: mixer._old_forward(*arguments)
    with k.record_launches() as launches:
        assert_near(k.switch(mixer)(hidden), wanted, 2e-4)
    assert launches and type(k.switch_back(mixer)) is Doubled


class Halved(torch.Tensor):
    """A weight that is stored at half its value, as a quantiser's is scaled."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(args[0], 2 * args[1], *args[2:])


def hook(linear):
    linear.register_forward_hook(lambda module, given, result: 2 * result)


def patch(linear):
    linear.forward = lambda hidden: 2 * type(linear).forward(linear, hidden)


def quantise(linear):
    linear.weight = torch.nn.Parameter(linear.weight.detach().as_subclass(Halved))


@pytest.mark.parametrize("adapt", (hook, patch, quantise))
def test_training_still_calls_an_adapter_on_the_projection(cpu, adapt):
    (plain, model), batch = with_twin(cpu, small_model("mamba2", CPU)), padded_batch(CPU, 8)
    for each in (plain, model):
        adapt(mixers(each)[0].out_proj)
    assert_agree(trained(model, *batch), trained(plain, *batch))


def test_gradient_checkpointing(cpu):
    (plain, model), batch = with_twin(cpu, small_model("bamba", CPU)), padded_batch(CPU, 8)
    model.gradient_checkpointing_enable()
    assert_agree(trained(model, *batch), trained(plain, *batch))


@pytest.mark.on_device
@pytest.mark.parametrize("training", (False, True))
@pytest.mark.slow
def test_compiled_mixers_keep_their_own_functions(k, device, training):
    torch.compiler.reset()
    plain, ours = with_twin(k, mixers(small_model("mamba2", device))[0].train(training))
    hidden, results = torch.randn(1, 3, plain.hidden_size, device=device), []
    for mixer in (plain, ours):
        with k.record_launches() as launches:
            results.append(torch.compile(mixer, fullgraph=True, backend="eager")(hidden))
        assert bool(launches) == (mixer is ours)
    assert_near(*results, 2e-4)


def test_a_model_that_cannot_be_switched_is_refused_and_left_alone(cpu):
    with pytest.raises(ValueError, match="Linear with no Mamba-2 mixer"):
        cpu.switch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model is a str"):
        cpu.switch("mamba2-130m")
    model = small_model("mamba2", CPU, num_hidden_layers=2)
    first, second = mixers(model)
    second.activation = "gelu"
    with pytest.raises(ValueError, match=r"layers\.1\.mixer cannot be switched: activation is 'gelu'"):
        cpu.switch(model)
    second.activation, second.forward = "silu", print
    with pytest.raises(ValueError, match=r"layers\.1\.mixer has had its forward replaced"):
        cpu.switch(model)
    assert type(first) is modeling("mamba2").Mamba2Mixer
    first.__class__ = type("Sharded", (type(cpu.switch(first)),), {})
    with pytest.raises(ValueError, match="was switched and then made a Sharded"):
        cpu.switch_back(first)


@pytest.mark.on_device
@pytest.mark.slow
def test_kernelize_with_local_layer_repositories(k, device):
    import kernels
    from transformers.utils import is_kernels_available

    if not is_kernels_available():
        pytest.skip("this transformers does not accept the installed kernels, so it has nothing to kernelize")
    plain, (tokens, mask) = small_model("mamba2", device), batch_for(device)
    model, place = copy.deepcopy(plain), "rocm" if torch.version.hip else device.type
    variant = Path(k.__file__).parent
    mapping = {name: {place: kernels.LocalLayerRepository(variant, layer_name=name)} for name in FUNCTIONS}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE)
    with k.record_launches() as launches:
        assert_agree(trained(model, tokens), trained(plain, tokens))
        assert_agree(generated(model, tokens, mask), generated(plain, tokens, mask))
    assert operations(k, launches) == {"conv", "conv_update", "scan", "state_update", "norm", "gemm"}


@pytest.mark.parametrize("made_in_training", [True, False])
def test_a_kernel_config_serves_only_the_mode_that_it_was_made_in(cpu, monkeypatch, made_in_training):
    from transformers.utils import is_kernels_available, kernel_config

    if not is_kernels_available():
        pytest.skip("this transformers does not accept the installed kernels, so it has nothing to kernelize")
    monkeypatch.setattr(kernel_config, "KERNELS_SUPPORTED_DEVICE_TYPES", ["cpu"])
    model, (tokens, _) = small_model("mamba2", CPU).train(made_in_training), batch_for(CPU)
    mapping = {name: f"{Path(cpu.__file__).parent}:{name}" for name in cpu.layers.__all__}
    model.set_use_kernels(True, kernel_config.KernelConfig(mapping, use_local_kernel=True))
    calls, check = [], cpu.layers.sequence_labels

    def calls_the_bundle(training):
        calls.clear()
        model.train(training)(tokens, use_cache=False)
        return bool(calls)

    monkeypatch.setattr(cpu.layers, "sequence_labels", lambda *given, **more: calls.append(1) or check(*given, **more))
    assert [calls_the_bundle(training) for training in (False, True, False)] == [True, made_in_training, True]
