"""The norms, on the device and in the torch-cpu variant, against torch's own in float64."""

import importlib
import itertools
import math
import random

import pytest
import torch
from torch.nn import functional

from tests.support.gemm_cases import assert_same_bits

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def inputs(device, shape=(3, 24), dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"x": shape, "weight": shape[-1:], "bias": shape[-1:], "z": shape}
    return {name: torch.randn(size, generator=generator).to(device, dtype) for name, size in shapes.items()}


def expected(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True, is_rms_norm=False):
    gate = 1 if z is None else functional.silu(z)
    size, norm = group_size or x.shape[-1], functional.rms_norm if is_rms_norm else functional.layer_norm
    y = norm((x if norm_before_gate else x * gate).unflatten(-1, (-1, size)), (size,), eps=eps).flatten(-2)
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y * gate if norm_before_gate else y


def step(function, given, convert=torch.Tensor.detach, **options):
    """The output and every gradient. The output's own gradient is exact in every dtype."""
    leaves = {name: convert(tensor).detach().requires_grad_() for name, tensor in given.items() if tensor is not None}
    out = function(**{**given, **leaves}, **options)
    upstream = (torch.arange(out.numel(), device=out.device) % 7 - 2).view(out.shape).to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, list(leaves.values()), upstream)


def assert_right(function, given, **options):
    dtypes = [tensor.dtype for tensor in (given["x"], *given.values()) if tensor is not None]
    exact = step(expected, given, torch.Tensor.double, **options)
    for got, wanted, dtype in zip(step(function, given, **options), exact, dtypes, strict=True):
        assert (got.dtype, got.shape) == (dtype, wanted.shape)
        assert (got - wanted).norm() <= max(torch.finfo(dtype).eps / 2, 1e-5) * wanted.norm(), options


def every_option(k, device):
    choose = random.Random(0).choice
    for seed, (gated, before, rms) in enumerate(itertools.product((True, False), repeat=3)):
        shape, size = choose((((24,), None), ((2, 1, 3, 14), 7), ((5, 24), 12)))
        given = inputs(device, shape, DTYPES[seed % 3], seed)
        for name in ("weight", "bias"):
            given[name] = choose((None, *(given[name].to(dtype) for dtype in DTYPES)))
        given["z"] = given["z"].to(choose((given["x"].dtype, torch.float32))) if gated else None
        assert_right(k.layernorm_fn, given, eps=0.01, group_size=size, norm_before_gate=before, is_rms_norm=rms)
    given = inputs(device)
    assert_same_bits(k.rmsnorm_fn(**given), k.layernorm_fn(**given, is_rms_norm=True))


def a_large_mean(k, device):
    for width in (96, 97):
        x = inputs(device, (2, width))["x"] + 1e6
        assert_right(k.layernorm_fn, {"x": x, "weight": None, "bias": None})
        assert k.layernorm_fn(torch.full_like(x, 1000.1), None, None).abs().max() < 1e-6


def empty_inputs(k, device):
    for shape, function in itertools.product(((0, 8), (2, 0, 8), (3, 0)), (k.rmsnorm_fn, k.layernorm_fn)):
        out, dx, d_weight, d_bias, dz = step(function, inputs(device, shape))
        assert out.shape == dx.shape == dz.shape == shape
        assert d_weight.tolist() == d_bias.tolist() == [0] * shape[-1]


def modules(k, device):
    given, options = inputs(device), {"eps": 1e-5, "group_size": 8, "norm_before_gate": False}
    for kind, function, names in (
        (k.RMSNorm, k.rmsnorm_fn, ["weight"]),
        (k.LayerNorm, k.layernorm_fn, ["weight", "bias"]),
    ):
        module = kind(24, group_size=8, norm_before_gate=False, device=device)
        fresh = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        assert list(fresh) == names
        assert (fresh["weight"] == 1).all() and not fresh.get("bias", torch.zeros(1)).any()
        module.load_state_dict({name: given[name] for name in names})
        wanted = function(given["x"], module.weight, module.bias, given["z"], **options)
        assert_same_bits(module(given["x"], given["z"]), wanted)
        module.reset_parameters()
        torch.testing.assert_close(dict(module.state_dict()), fresh)
        assert kind(8, dtype=torch.float16).weight.dtype == torch.float16


def compilation(k, device):
    torch.compiler.reset()
    compiled = torch.compile(k.rmsnorm_fn, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for rows, stance in ((2, "default"), (3, "default"), (5, "fail_on_recompile")):
        given = inputs(device, (rows, 24))
        with torch.compiler.set_stance(stance):
            results = step(compiled, given)
        for got, wanted in zip(results, step(k.rmsnorm_fn, given), strict=True):
            assert_same_bits(got, wanted)


def autocast(k, device):
    given = {**inputs(device, dtype=torch.float16), "weight": inputs(device)["weight"]}
    with torch.autocast(device.type, torch.bfloat16):
        out = k.layernorm_fn(**given)
    assert_same_bits(out, k.layernorm_fn(**given))


EVERYWHERE = (every_option, a_large_mean, empty_inputs, modules, compilation, autocast)


@pytest.mark.on_device
@pytest.mark.parametrize("behaviour", EVERYWHERE)
def test_on_the_device(k, device, behaviour):
    behaviour(k, device)


@pytest.mark.parametrize("behaviour", EVERYWHERE)
def test_in_plain_pytorch(cpu, behaviour):
    with cpu.record_launches() as launches:
        behaviour(cpu, torch.device("cpu"))
    assert launches == []


@pytest.mark.on_device
def test_any_view_gives_the_bits_of_a_dense_tensor(k, device):
    given = inputs(device, (2, 3, 24), torch.bfloat16)
    dense = step(k.layernorm_fn, given)
    for view in (
        lambda tensor: functional.pad(tensor, (8, 4))[..., 8:-4],
        lambda tensor: functional.pad(tensor, (1, 3))[..., 1:-3],
        lambda tensor: functional.pad(tensor, (0, 0, 0, 1))[:, :3] if tensor.dim() > 1 else tensor,
        lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
        lambda tensor: torch._neg_view(-tensor),
    ):
        for got, wanted in zip(step(k.layernorm_fn, given, view), dense, strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.on_device
@pytest.mark.parametrize("size", (13, 600, 900, 3076, 8196))
def test_the_backward_pass_fills_views_and_recomputes_the_output(k, device, size):
    passes, rows = importlib.import_module(f"{k.__name__}.norm.passes"), 300 if device.type == "cuda" else 2
    for gate_last, rms in ((False, True), (True, False)):
        x, weight, bias, z = inputs(device, (rows, size)).values()
        call = (x, None if size > 2048 and device.type == "cpu" else weight, None if size > 600 else bias, z)
        call = passes.Call(*call, 1e-5, size, gate_last, rms)
        buffer = torch.full((rows, 3, size + 4), 7.0, device=device)
        out, again, dz = buffer[..., :size].unbind(1)
        assert passes.forward(call, out=out) is out
        assert passes.backward(call, x.cos(), dz=dz, out=again)[3] is dz
        assert_same_bits(out, passes.forward(call))
        assert_same_bits(again, out)
        assert_same_bits(dz, passes.backward(call, x.cos())[3])
        assert (buffer[..., size:] == 7).all()


@pytest.mark.on_device
def test_a_lane_that_walks_many_rows_adds_them_all(k, device):
    """With its real breadth, the backward pass would need a million elements for that."""
    layout = importlib.import_module(f"{k.__name__}.norm.layout")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_BREADTH", 1)
        assert layout.tiling_of((11, 28), 28).strips == 4
        assert_right(k.layernorm_fn, inputs(device, (11, 28)), eps=0.0)
    layout.tiling_of.cache_clear()


def test_a_group_takes_the_tile_that_pads_it_least(cpu):
    layout = importlib.import_module(f"{cpu.__name__}.norm.layout")
    sizes = {
        "narrow": (1, 512, 641, 1024, 1281, 2048),
        "medium": (513, 640, 1025, 1280, 2049, 2560, 4097, 5120),
        "wide": (2561, 4096, 5121, 8192, 10240),
    }
    for span, taken in sizes.items():
        assert {layout.tiling_of((rows, size), size).span for size in taken for rows in (1, 9999)} == {span}


@pytest.mark.on_device
def test_opcheck(k, device):
    x, weight, _, z = inputs(device, dtype=torch.bfloat16).values()
    operators, options = getattr(torch.ops, k.__name__), (1e-5, 12, False, True)
    torch.library.opcheck(operators.norm_backward.default, (x.cos(), x, weight, None, z, *options))
    torch.library.opcheck(operators.norm.default, (x.requires_grad_(), weight.requires_grad_(), None, z, *options))


@pytest.mark.on_device
def test_explain_names_the_launches_that_a_step_makes(k, device):
    for size, steps in ((12, ["forward", "rows", "totals"]), (3, ["forward", "moments", "rows", "moments", "totals"])):
        given = {name: tensor.requires_grad_() for name, tensor in inputs(device, (1, 12)).items()}
        with k.record_launches() as launches:
            choices = k.explain(k.layernorm_fn, **given, group_size=size)
            assert launches == []
            k.layernorm_fn(**given, group_size=size).sum().backward()
        assert [choice.slot.partition(".")[2] for choice in choices] == steps
        assert sorted(choice.route for choice in choices) == sorted(launch.route for launch in launches)


@pytest.mark.on_device
def test_a_second_derivative_is_refused(k, device):
    x = inputs(device)["x"].requires_grad_()
    (dx,) = torch.autograd.grad(k.rmsnorm_fn(x, None, None).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.sum().backward()


def _repeated(*shape):
    return {"x": torch.zeros(()).expand(shape), "weight": None, "bias": None, "z": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "x is a list"),
        ({"x": torch.ones(())}, r"x has shape \(\)"),
        ({"x": torch.ones(3, 24, dtype=torch.float64)}, "x is torch.float64"),
        ({"weight": torch.ones(8)}, r"weight has shape \(8,\), but must be \(width,\): \(24,\)"),
        ({"weight": torch.ones(24, device="meta")}, "weight is on meta"),
        ({"bias": torch.ones(24, dtype=torch.int32)}, "bias is torch.int32"),
        ({"z": torch.ones(24)}, "z has shape"),
        *(({"eps": eps}, f"eps is {eps!r}") for eps in (-1.0, math.nan, math.inf, None)),
        *(({"group_size": size}, f"group_size is {size!r}.* 24") for size in (0, -8, 5, 48, 8.0)),
        (_repeated(2**24 + 1), "group_size must be at most"),
        ({**_repeated(2**16), "group_size": 1}, "65536 groups"),
        (_repeated(2**30 + 1, 1), "rows must each be at most"),
    ],
)
def test_bad_input_is_named(cpu, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cpu.rmsnorm_fn(**{**inputs("cpu"), **change})


def test_a_gpu_variant_refuses_cpu_tensors(k):
    with pytest.raises(ValueError, match="x is on cpu"):
        k.rmsnorm_fn(**inputs("cpu"))
