"""Every public function takes numbers of any kind, symbolic ones too, and names an argument that it cannot take."""

import inspect
from collections import UserString
from decimal import Decimal

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.public_calls import OPERATIONS, calls

CPU = torch.device("cpu")
EVERY = (*OPERATIONS, "cache.reset", "cache.copy", "cache.rewind", "cache.state")
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def nested(layout=torch.strided):
    return torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=layout)


def compiles_with_symbols(k, device, name):
    torch.compiler.reset()
    (function, given), (twin, same) = calls(k, device)[name], calls(k, device)[name]
    assert_same(torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(**given), twin(**same))


@pytest.mark.parametrize("name", (*OPERATIONS, "cache.reset", "cache.copy"))
def test_every_number_may_be_symbolic_on_a_cpu(cpu, name):
    compiles_with_symbols(cpu, CPU, name)


@pytest.mark.on_device
@pytest.mark.parametrize("name", ("mixer", "conv", "layernorm"))  # those that a CPU does not run as an operator
@pytest.mark.slow
def test_every_number_may_be_symbolic_in_the_kernels(k, device, name):
    compiles_with_symbols(k, device, name)


CHANGING = {
    "chunk_size": ("scan", lambda length: {"chunk_size": min(256, length)}),
    "max_seqlen": ("cache.scan", lambda length: {"max_seqlen": length + 1, "cu_seqlens": torch.tensor([0, 1, length])}),
    "slots and offsets": ("cache.scan", lambda length: {"slots": [length, length + 1], "cu_seqlens": [0, 2, length]}),
}


@pytest.mark.parametrize("case", CHANGING)
def test_an_integer_that_changes_needs_no_new_graph(cpu, case):
    torch.compiler.reset()
    name, change = CHANGING[case]
    counter, function, twin = CompileCounterWithBackend("aot_eager"), *(calls(cpu, CPU)[name][0] for _ in range(2))
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    graphs = set()
    for length in (5, 7, 9):
        given = {**calls(cpu, CPU, length)[name][1], **change(length)}
        assert_same(compiled(**given), twin(**given))
        graphs.add(counter.frame_count)  # the first call may be traced twice, to settle its floats
    assert len(graphs) == 1


def test_a_module_compiles_with_symbolic_sizes(cpu):
    torch.compiler.reset()
    module, x = cpu.RMSNorm(8, eps=0.125, group_size=4), torch.rand(3, 8)
    assert_same(torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")(x), module(x))


def misfits(value):
    several = torch.tensor([1, 2, 3])
    if isinstance(value, torch.Tensor):
        return nested(), nested(torch.jagged), 4
    if isinstance(value, bool):
        return several, nested()
    if isinstance(value, int):
        return 4.0, torch.tensor(4.0), several[None], nested(), torch.tensor(4, device="meta"), "4"
    if isinstance(value, float):
        return several, nested(), 2 + 0j
    if isinstance(value, tuple):
        return (value[0], several), (nested(), value[1]), nested(), (value[0], 10**400)
    return [4.0], [several], torch.tensor([4.0]), nested()


def assert_names_each(function, given):
    function(**given)
    for argument, value in given.items():
        for misfit in misfits(value):
            with pytest.raises((TypeError, ValueError), match=rf"^{argument}\b"):
                function(**{**given, argument: misfit})


@pytest.mark.parametrize("name", EVERY)
def test_a_misfit_is_named(cpu, name):
    assert_names_each(*calls(cpu, CPU)[name])


@pytest.mark.on_device
@pytest.mark.parametrize("name", ("gemm", "gemm_into", "linear", "state_update", "scan"))
def test_a_misfit_is_named_after_a_call_that_is_remembered(k, device, name):
    assert_names_each(*calls(k, device)[name])


def test_a_constructor_names_a_misfit(cpu):
    sizes = {"slots": 2, "heads": 2, "headdim": 4, "groups": 1, "dstate": 4, "conv_width": 2, "conv_channels": 8}
    assert_names_each(lambda **given: cpu.StreamCache(**given, dtype=torch.float32, device=CPU), {**sizes, "window": 2})
    for module in (cpu.RMSNorm, cpu.LayerNorm):
        assert_names_each(module, {"hidden_size": 4})
    with pytest.raises(ValueError, match=r"^dtype is \[\]"):
        cpu.StreamCache(**sizes, dtype=[], device=CPU)


@pytest.mark.parametrize("layer", ("causal_conv1d_fn", "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"))
def test_a_layer_names_a_nested_input(cpu, layer):
    forward = getattr(cpu.layers, layer)().forward
    first, *others = (p for p in inspect.signature(forward).parameters.values() if p.kind is not p.VAR_KEYWORD)
    with pytest.raises(ValueError, match=f"^{first.name} is a nested tensor"):
        forward(nested(), *(None for p in others if p.default is p.empty))


def test_steering_names_a_misfit(k):
    for call, message in (
        (lambda: k.force_route([]), r"no route named \[\]"),
        (lambda: k.override_route([], print), "^slot is"),
        (lambda: k.override_route("gemm.product", print, targets=90), "^targets has"),
        (lambda: k.override_torch(strict=torch.ones(2)), "^strict is"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", ("scan", "mixer", "conv", "layernorm", "cache.scan"))
def test_an_integer_may_be_numpys_or_a_tensor_of_one_element(cpu, name):
    numpy = pytest.importorskip("numpy")
    function, given = calls(cpu, CPU)[name]
    expected = function(**given)
    for spell in (numpy.int64, torch.tensor):
        function, given = calls(cpu, CPU)[name]
        spelled = {key: spell(value) if isinstance(value, int) else value for key, value in given.items()}
        assert_same(function(**spelled), expected)


def test_a_norms_size_may_be_a_shape_or_any_integer(cpu):
    for size in ((4,), [4], torch.Size([4]), torch.tensor(4)):
        assert cpu.LayerNorm(size).weight.shape == (4,)


@pytest.mark.on_device
def test_a_remembered_product_admits_no_option_that_is_only_equal(k, device):
    a = torch.ones(8, 8, device=device)
    given = {"alpha": 2.0, "beta": 1.0, "clamp": (1.0, 2.0), "activation": "relu", "out": torch.ones_like(a)}
    k.gemm(a, a, **given)
    for argument, equal in (
        *(("alpha", 2 + 0j), ("alpha", Decimal(2)), ("beta", 1 + 0j), ("clamp", (1 + 0j, 2.0))),
        *(("clamp", (1.0, 2 + 0j)), ("activation", UserString("relu")), ("residual_op", UserString("add"))),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^{argument}"):
            k.gemm(a, a, **{**given, argument: equal})


def test_the_layer_takes_a_state_dtype_after_its_other_arguments(cpu):
    function, given = calls(cpu, CPU)["mixer"]
    given["return_final_states"] = True
    assert list(inspect.signature(function).parameters)[-3:] == ["norm_before_gate", "state_dtype", "mask"]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        torch.testing.assert_close(function(**given, state_dtype=dtype), function(**given), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"^state_dtype is torch\.int32"):
        function(**given, state_dtype=torch.int32)
