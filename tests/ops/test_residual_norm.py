"""The residual norms, on the device and in the torch-cpu variant, against torch's own steps in float64."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

from tests.support.gemm_cases import assert_same_bits

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def inputs(device, shape=(3, 24), dtype=torch.bfloat16, stream=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    forms = {"x": (shape, dtype), "weight": (shape[-1:], dtype), "bias": (shape[-1:], stream)}
    forms["residual"] = shape, stream
    return {name: torch.randn(size, generator=generator).to(device, kind) for name, (size, kind) in forms.items()}


def expected(x, weight, bias, residual=None, x1=None, weight1=None, bias1=None, rowscale=None, **options):
    total = x if rowscale is None else x * rowscale[..., None]
    total = total + (0 if x1 is None else x1) + (0 if residual is None else residual)
    norm = functional.rms_norm if options.get("is_rms_norm") else functional.layer_norm
    n = norm(total, x.shape[-1:], eps=1e-6)
    return n * weight + bias, *([] if weight1 is None else [n * weight1 + bias1]), total


def step(function, given, convert=torch.Tensor.detach, **options):
    """The results and every gradient. The results' own gradients are exact in every dtype."""
    leaves = {name: convert(tensor).detach().requires_grad_() for name, tensor in given.items()}
    results = function(**leaves, prenorm=True, **options)
    counts = [torch.arange(result.numel(), device=result.device).view(result.shape) for result in results]
    upstream = [(count % (7 - place) - 2).to(results[place].dtype) for place, count in enumerate(counts)]
    return *(result.detach() for result in results), *torch.autograd.grad(results, list(leaves.values()), upstream)


def assert_right(k, given, stream, **options):
    found, exact = step(k.layer_norm_fn, given, **options), step(expected, given, torch.Tensor.double, **options)
    dtypes = [*[given["x"].dtype] * (1 + ("weight1" in given)), stream, *(tensor.dtype for tensor in given.values())]
    for got, wanted, dtype in zip(found, exact, dtypes, strict=True):
        roundoff = max(torch.finfo(dtype).eps / 2 + 1.5 * torch.finfo(stream).eps, 1e-5)  # up to three in the stream
        assert (got.dtype, got.shape) == (dtype, wanted.shape)
        assert (got - wanted).norm() <= roundoff * wanted.norm(), (given, options)


def assert_all_same(found, wanted):
    for got, each in zip(found, wanted, strict=True):
        assert_same_bits(got, each)


def every_pair_of_dtypes(k, device):
    choose = random.Random(0).choice
    for seed, (dtype, stream) in enumerate(itertools.product(DTYPES, repeat=2)):
        given = inputs(device, choose(((24,), (2, 1, 3, 12), (5, 24), (2, 15))), dtype, stream, seed)
        assert_right(k, given, stream, is_rms_norm=bool(seed % 2), residual_in_fp32=choose((True, False)))
    given = inputs(device)
    assert_same_bits(k.rms_norm_fn(**given), k.layer_norm_fn(**given, is_rms_norm=True))


def no_residual(k, device):
    given = inputs(device)
    del given["residual"]
    assert_same_bits(k.rms_norm_fn(**given), k.rmsnorm_fn(**given))
    assert k.rms_norm_fn(**given, prenorm=True)[1] is given["x"]
    assert_right(k, given, torch.float32, residual_in_fp32=True)


def a_second_input_a_second_output_and_a_row_scale(k, device):
    given, more = inputs(device), inputs(device, seed=1)
    assert_right(k, {**given, "rowscale": more["x"][:, 0]}, torch.float32)
    given.update(x1=more["x"], weight1=more["weight"], bias1=more["bias"])
    assert_right(k, given, torch.float32, is_rms_norm=True)
    del given["residual"]
    assert_right(k, given, torch.float32, residual_in_fp32=True)


def dropout(k, device):
    x, weight, bias, residual = inputs(device, (8, 128), torch.float32).values()
    options = {"dropout_p": 0.25, "prenorm": True, "return_dropout_mask": True}
    torch.manual_seed(0)
    out, total, kept, kept1 = k.rms_norm_fn(x, weight, bias, residual, x.cos(), **options)
    torch.testing.assert_close(total, (x * kept + x.cos() * kept1) / 0.75 + residual)
    assert_same_bits(out, k.rms_norm_fn(total, weight, bias))
    assert 0.68 < kept.float().mean() < 0.82 and not torch.equal(kept, kept1)
    torch.manual_seed(0)
    again = k.rms_norm_fn(x, weight, bias, residual, **options)
    assert torch.equal(again[2], kept) and again[3] is None
    assert k.rms_norm_fn(x, weight, bias, residual, return_dropout_mask=True)[1:] == (None, None)


def a_loss_of_one_result(k, device):
    x, weight, bias, residual = (tensor.requires_grad_() for tensor in inputs(device).values())
    out, total = k.layer_norm_fn(x, weight, bias, residual, prenorm=True)
    found = torch.autograd.grad(total.sum(), (x, residual, weight), retain_graph=True, allow_unused=True)
    assert (found[0] == 1).all() and (found[1] == 1).all() and found[2] is None
    alone = k.layer_norm_fn(x, weight, bias, residual)
    assert_all_same(*(torch.autograd.grad(each.square().sum(), (x, residual)) for each in (out, alone)))


def empty_inputs(k, device):
    for shape in ((0, 8), (2, 0, 8), (3, 0)):
        out, total, dx, d_weight, d_bias, d_residual = step(k.layer_norm_fn, inputs(device, shape))
        assert out.shape == total.shape == dx.shape == d_residual.shape == shape
        assert d_weight.tolist() == d_bias.tolist() == [0] * shape[-1]


def the_module(k, device):
    x, weight, _, residual = inputs(device).values()
    module = k.ResidualRMSNorm(24, dropout_p=0.5, device=device, dtype=torch.bfloat16)
    assert list(module.state_dict()) == ["weight"] and module.bias is None and (module.weight == 1).all()
    module.load_state_dict({"weight": weight})
    wanted = k.rms_norm_fn(x, weight, None, residual, eps=1e-5, prenorm=True)
    assert not torch.equal(module(x, residual), wanted[0])
    assert_all_same(module.eval()(x, residual, prenorm=True), wanted)
    module.reset_parameters()
    assert (module.weight == 1).all()


def with_a_linear_layer(k, device):
    x, weight, bias, residual = inputs(device, dtype=torch.float16).values()
    out, total = k.layer_norm_fn(x, weight, bias, residual, prenorm=True)
    found = k.layer_norm_linear_fn(x, weight, bias, residual, bias[:3], residual, prenorm=True)
    assert_all_same(found, (k.linear(out, residual.half(), bias[:3].half()), total))
    with torch.autocast(device.type, torch.bfloat16):
        assert k.layer_norm_linear_fn(x, weight, bias, residual, None).dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"^linear_weight has shape \(24, 3\)"):
        k.layer_norm_linear_fn(x, weight, bias, residual.T, None)


def compilation(k, device):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(k.rms_norm_fn, fullgraph=True, backend=backend)
    for rows, stance in ((2, "default"), (3, "default"), (5, "fail_on_recompile")):
        given = inputs(device, (rows, 24), stream=torch.bfloat16)
        with torch.compiler.set_stance(stance):
            results = step(compiled, given)
        assert_all_same(results, step(k.rms_norm_fn, given))


EVERYWHERE = (
    *(every_pair_of_dtypes, no_residual, a_second_input_a_second_output_and_a_row_scale, dropout),
    *(a_loss_of_one_result, empty_inputs, the_module, with_a_linear_layer, compilation),
)


@pytest.mark.on_device
@pytest.mark.parametrize("behaviour", EVERYWHERE)
def test_on_the_device(k, device, behaviour):
    behaviour(k, device)


@pytest.mark.parametrize("behaviour", EVERYWHERE)
def test_in_plain_pytorch(cpu, behaviour):
    behaviour(cpu, torch.device("cpu"))


@pytest.mark.on_device
def test_a_replayed_call_reads_its_own_tensors_in_any_layout(k, device):
    for view in (torch.Tensor.detach, lambda tensor: functional.pad(tensor, (1, 3))[..., 1:-3]):
        for seed in range(3):
            given = inputs(device, (2, 8), seed=seed)
            with k.force_route("residual_norm.forward.narrow.bf16"):  # which bypasses the plan cache
                wanted = step(k.rms_norm_fn, given)
            assert_all_same(step(k.rms_norm_fn, given, view), wanted)


@pytest.mark.on_device
def test_one_kernel_serves_what_fits_a_tile_and_the_gated_norm_the_rest(k, device):
    for width, stream, operation in (
        (8192, torch.float32, "residual_norm"),
        (4, torch.bfloat16, "residual_norm"),
        (8196, torch.float32, "norm"),
        (6, torch.float32, "norm"),
        (4, torch.float16, "norm"),
    ):
        choices = k.explain(k.rms_norm_fn, **inputs(device, (1, width), stream=stream))
        assert choices[0].slot == f"{operation}.forward"


@pytest.mark.on_device
def test_only_the_sum_and_the_parameters_are_saved(k, device):
    given, saved = {name: tensor.requires_grad_() for name, tensor in inputs(device).items()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        _, total = k.layer_norm_fn(**given, prenorm=True)
    assert saved == [tensor.data_ptr() for tensor in (total, given["weight"], given["bias"])]


@pytest.mark.on_device
def test_opcheck(k, device):
    x, weight, _, residual = inputs(device, (2, 8)).values()
    operators = getattr(torch.ops, k.__name__)
    torch.library.opcheck(operators.residual_norm_backward.default, (x, residual, None, weight, None, 1e-5, True))
    arguments = x.requires_grad_(), residual.requires_grad_(), weight, None, 1e-5, True
    torch.library.opcheck(operators.residual_norm.default, (*arguments, True))
    with pytest.raises(ValueError, match="traced with gradients off"):
        operators.residual_norm(*arguments, False)


@pytest.mark.on_device
def test_a_second_derivative_is_refused(k, device):
    x = inputs(device)["x"].requires_grad_()
    (dx,) = torch.autograd.grad(k.rms_norm_fn(x, None, None, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"residual": torch.ones(24)}, r"residual has shape \(24,\), but must be that of x"),
        ({"residual": torch.ones(3, 24, dtype=torch.float64)}, "residual is torch.float64"),
        ({"residual": torch.ones(3, 24, device="meta")}, "residual is on meta"),
        ({"x1": torch.ones(24)}, "x1 has shape"),
        ({"weight1": torch.ones(3)}, "weight1 has shape"),
        ({"bias1": torch.ones(24)}, "bias1 is given without weight1"),
        ({"rowscale": torch.ones(24)}, "rowscale has shape"),
        ({"rowscale": torch.ones(3), "x1": torch.ones(3, 24)}, "rowscale is given together with x1"),
        *(({"dropout_p": chance}, f"dropout_p is {chance!r}") for chance in (-0.1, 1.0, float("nan"), None)),
    ],
)
def test_bad_input_is_named(cpu, change, message):
    with pytest.raises(ValueError, match=message):
        cpu.rms_norm_fn(**{**inputs("cpu"), **change})
