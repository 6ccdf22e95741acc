"""The FP8 functions: their edges and refusals. The harness holds the kernels to float64, and here the CPU path."""

import pytest
import torch

from ssd_qualify.checks import Case
from ssd_qualify.checks.fp8 import oracle, product, quantization
from ssd_qualify.checks.fp8.random_calls import RandomQuantized, RandomScaled
from ssd_qualify.checks.public import promises
from ssd_qualify.checks.trial import Failure, Trial
from tests.support.gemm_cases import assert_same_bits, normal

CPU, E4M3 = torch.device("cpu"), torch.float8_e4m3fn
each_kind = pytest.mark.parametrize("kind", (RandomScaled, RandomQuantized))


def new_trial(bundle, device=CPU):
    return Trial(bundle, Case("case", None, "scaled_gemm.public", {}), device)


@each_kind
def test_the_cpu_path_is_accurate_and_keeps_its_bits(cpu, kind):
    seeds = [*(f"tiny-{index}" for index in range(40)), *(f"usual-{index}" for index in range(6))]
    promises.eager(kind, new_trial(cpu), "fp8", {"dtype": "bf16"}, seeds)


@each_kind
def test_compiled_calls_have_eagers_bits(cpu, kind):
    promises.compiled(kind, new_trial(cpu), "fp8", {"dtype": "bf16"}, [f"tiny-{n}" for n in range(3)], "aot_eager")


@pytest.mark.on_device
@pytest.mark.parametrize("dtype", ("bf16", "fp32"))
def test_linear_and_its_gradients_are_accurate_and_replayed(k, device, dtype):
    promises.eager(RandomQuantized, new_trial(k, device), "fp8", {"dtype": dtype}, ["anchor-0"])


@pytest.mark.parametrize("form", oracle.FORMATS)
def test_the_oracle_reads_and_rounds_as_torch_does(form):
    dtype, codes = oracle.FORMATS[form], torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(oracle.table(form, CPU), codes.view(dtype).double(), rtol=0, atol=0, equal_nan=True)
    halves = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.float16).float()
    halves = halves[halves.abs() <= torch.finfo(dtype).max]
    assert torch.equal(oracle.encoded(halves, form), halves.to(dtype).view(torch.uint8))


@pytest.mark.parametrize("values", ("ties", "special"))
@pytest.mark.parametrize("block", oracle.BLOCKS)
def test_the_cpu_rounds_ties_and_special_values_correctly(cpu, block, values):
    for form in oracle.FORMATS:
        spec = {"dtype": "fp32", "rows": 140, "columns": 260, "block": block, "format": form, "values": values}
        call = quantization.Quantized.draw(new_trial(cpu), spec)
        call.verified()
        call.trial.settle()


@pytest.mark.parametrize("fault", ("one scale", "one block of terms", "sums of 10 bits"))
def test_hoppers_bound_is_tight_enough_to_see_a_fault(cpu, fault):
    call = product.Scaled.draw(new_trial(cpu), {"dtype": "fp32", "sums": "fp8", "m": 40, "k": 1024, "n": 256})
    name = "b_scale" if fault == "one scale" else "a"
    spoiled = call.tensors[name].clone()
    if fault == "one scale":
        spoiled[1, 3] *= 1.05
    elif fault == "one block of terms":
        spoiled[7, 128:256] = 0
    out = call.changed(**{name: spoiled}).invoke()["out"]
    call.judge({"out": (out.view(torch.int32) & -(1 << 15)).view(torch.float32) if "bits" in fault else out})
    with pytest.raises(Failure, match=r"out (is outside|has relative)"):
        call.trial.settle()


def stated_results(k, device):
    x = torch.zeros(3, 130, device=device)
    x[0, 129], x[1, 0], x[1, 129], x[2, 5], x[2, 128] = -7, torch.inf, 1.75, 448, torch.nan
    values, scales = k.quantize(x)
    wanted = torch.tensor([[2.0**-126, 2.0**-6], [torch.nan, 2.0**-8], [1, torch.nan]], device=device)
    torch.testing.assert_close(scales, wanted, rtol=0, atol=0, equal_nan=True)
    assert values.dtype == E4M3 and values.is_contiguous() and scales.stride() == (1, 3)
    assert torch.equal(values.float().isnan(), wanted.isnan().repeat_interleave(128, 1)[:, :130])
    b, b_scale = k.quantize(torch.ones(8, 130, device=device), "tensor")
    assert k.scaled_gemm(values, b, scales, b_scale)[:, 0].nan_to_num(5).tolist() == [-7, 5, 5]


def empty_sides(k, device):
    for m, terms, n in ((0, 16, 8), (3, 0, 8), (3, 16, 0)):
        leaves = [torch.ones(shape, device=device, requires_grad=True) for shape in ((m, terms), (n, terms), (n,))]
        found, wanted = k.linear(*leaves, precision="fp8"), torch.nn.functional.linear(*leaves)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), leaves) for each in (found, wanted)))
    assert k.quantize(torch.ones(2, 0, device=device), "row")[1].tolist() == [[2.0**-126]] * 2


def stored_weights(k, device):
    """A checkpoint may hold its scales in bf16, and a scale for the tensor with no axes."""
    x, weight = normal(1, 2, 3, 160, device=device).requires_grad_(), normal(2, 136, 160, device=device)
    values, scales = k.quantize(weight, (128, 128))
    assert_same_bits(k.linear(x, values, precision="fp8", weight_scale=scales), k.linear(x, weight, precision="fp8"))
    for scale, widened in ((scales.bfloat16(), scales.bfloat16().float()), (scales[0, 0], scales[0, 0].expand(2, 2))):
        found = k.linear(x, values, precision="fp8", weight_scale=scale)
        assert_same_bits(found, k.linear(x, values, precision="fp8", weight_scale=widened))
        exact = oracle.dequantized(values.view(torch.uint8), widened, "squares")[0].sum(0).float()
        torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], exact.expand_as(x), rtol=1e-4, atol=1e-4)


def out_may_overlap(k, device):
    (a, a_scale), (b, b_scale) = (k.quantize(normal(seed, 8, 32, device=device)) for seed in (1, 2))
    total = normal(3, 9, 8, device=device)
    wanted = k.scaled_gemm(a, b, a_scale, b_scale, residual=total[:8], out_dtype=torch.float32)
    assert_same_bits(k.scaled_gemm(a, b, a_scale, b_scale, residual=total[:8], out=total[1:]), wanted)


def a_quantised_norm(k, device):
    """Only the first group size has a kernel of its own, and only on Hopper."""
    for shape, size, dtype in (((2, 3, 256), 128, torch.bfloat16), ((200,), 50, torch.float16), ((0, 128), None, None)):
        x, z = (normal(seed, *shape, device=device).to(dtype) for seed in (1, 2))
        for gate in (z, z.float(), None):
            given = x, normal(3, shape[-1], device=device), None, gate, 1e-5, size, False
            found, wanted = k.quantized_rmsnorm(*given), k.quantize(k.rmsnorm_fn(*given).view(-1, shape[-1]))
            assert [(each.dtype, each.shape) for each in found] == [(each.dtype, each.shape) for each in wanted]
            assert all(torch.equal(ours.float(), theirs.float()) for ours, theirs in zip(found, wanted, strict=True))


EDGES = {e.__name__: e for e in (stated_results, empty_sides, stored_weights, out_may_overlap, a_quantised_norm)}


@pytest.mark.parametrize("edge", EDGES)
def test_an_edge_on_a_cpu(cpu, edge):
    EDGES[edge](cpu, CPU)


@pytest.mark.on_device
@pytest.mark.parametrize("edge", EDGES)
def test_an_edge_in_the_kernels(k, device, edge):
    EDGES[edge](k, device)


def test_autocast_sets_the_result_and_keeps_the_master_weights(cpu):
    leaves = [normal(seed, *shape, device=CPU).requires_grad_() for seed, shape in enumerate(((4, 32), (8, 32), (8,)))]
    with torch.autocast("cpu", torch.bfloat16):
        found = cpu.linear(*leaves, precision="fp8")
    wanted = cpu.linear(*leaves[:2], leaves[2].bfloat16().float(), precision="fp8")
    assert_same_bits(found, wanted.bfloat16())
    assert [each.dtype for each in torch.autograd.grad(found.sum(), leaves)] == [torch.float32] * 3


def test_a_quantised_norm_compiles_and_refuses_a_gradient(cpu):
    x, weight = normal(1, 2, 3, 256, device=CPU), normal(2, 256, device=CPU)
    found = torch.compile(cpu.quantized_rmsnorm, backend="aot_eager", fullgraph=True)(x, weight, None, x)
    for ours, eager in zip(found, cpu.quantized_rmsnorm(x, weight, None, x), strict=True):
        assert ours.stride() == eager.stride() and torch.equal(ours.float(), eager.float())
    with pytest.raises(NotImplementedError, match="quantized_rmsnorm has no gradient"):
        cpu.quantized_rmsnorm(x, weight.requires_grad_(), None)[1].sum().backward()


def test_a_gradient_is_given_or_refused(cpu):
    x, weight = torch.ones(4, 16, requires_grad=True), torch.ones(8, 16, requires_grad=True)
    (a, a_scale), (b, b_scale) = cpu.quantize(x), cpu.quantize(weight.detach())
    with pytest.raises(NotImplementedError, match="scaled_gemm has no gradient"):
        cpu.scaled_gemm(a, b, a_scale, b_scale).sum().backward()
    (dx,) = torch.autograd.grad(cpu.linear(x, weight, precision="fp8").sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        dx.sum().backward()
    with pytest.raises(ValueError, match="FP8 already cannot be trained"):
        cpu.linear(x, b, precision="fp8", weight_scale=b_scale.requires_grad_())


# The start of each message, and how it changes a call that has a (4, 256), b (136, 256) and block scales.
REFUSED = {
    "a is torch.float32": lambda given: {"a": given["a"].float()},
    "b is torch.float8_e4m3fnuz.*gfx942": lambda given: {"b": given["b"].view(torch.float8_e4m3fnuz)},
    r"a has shape \(1, 4, 256\)": lambda given: {"a": given["a"][None]},
    r"a is \(4, 256\) and b is \(256, 136\)": lambda given: {"b": given["b"].T},
    r"a_scale has shape \(2, 4\).* one of \(4, 2\), \(1, 2\), \(4, 8\)": lambda given: {"a_scale": given["a_scale"].T},
    r"b_scale has shape \(1, 2, 2\)": lambda given: {"b_scale": given["b_scale"][None]},
    r"b_scale has shape \(1, 8\)": lambda given: {"b_scale": given["b_scale"].new_ones(1, 8)},
    r"b_scale has shape \(136,\)": lambda given: {"b_scale": given["b_scale"].new_ones(136)},
    "b_scale is torch.uint8.*view MX": lambda given: {"b_scale": given["b_scale"].byte()},
    "bias is torch.float32": lambda given: {"bias": given["b_scale"].new_ones(136)},
    r"residual has shape \(2, 2\)": lambda given: {"residual": given["b_scale"].bfloat16()},
    "out has strides": lambda given: {"out": given["b_scale"].new_ones(136).expand(4, 136)},
    "out_dtype is torch.float8_e4m3fn": lambda given: {"out_dtype": E4M3},
    "beta is 1.0": lambda given: {"beta": 1.0},
    "activation is 'tanh'": lambda given: {"activation": "tanh"},
}


@pytest.mark.on_device
def test_bad_arguments_are_refused_before_any_launch(k, device):
    x, weight = torch.ones(4, 256, device=device), torch.ones(136, 256, device=device)
    (a, a_scale), (b, b_scale) = k.quantize(x), k.quantize(weight, (128, 128))
    given, counts = {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale}, torch.tensor([1, 3], device=device)
    others = {
        r"block is \(1, 64\)": lambda: k.quantize(x, (1, 64)),
        r"block is \(1, 0\)": lambda: k.quantize(x, (1, 0)),
        r"x has shape \(256,\)": lambda: k.quantize(x[0]),
        "x is torch.float8_e4m3fn": lambda: k.quantize(a),
        "dtype is torch.float8_e5m2fnuz": lambda: k.quantize(x, dtype=torch.float8_e5m2fnuz),
        r"b has shape \(136, 256\).*stack": lambda: k.grouped_scaled_gemm(**given, row_counts=counts),
        r"row_counts has shape \(2,\)": lambda: k.grouped_scaled_gemm(**given | {"b": b[None]}, row_counts=counts),
        "weight is torch.float8_e4m3fn, so it needs": lambda: k.linear(x, b, precision="fp8"),
        "weight is torch.float32": lambda: k.linear(x, weight, precision="fp8", weight_scale=b_scale),
        r"weight_scale has shape \(4, 2\)": lambda: k.linear(x, b, precision="fp8", weight_scale=a_scale),
        "weight_scale is given": lambda: k.linear(x, b, weight_scale=b_scale),
        r"bias has shape \(256,\)": lambda: k.linear(x, weight, x[0], precision="fp8"),
        "group_size is 100": lambda: k.quantized_rmsnorm(x, None, None, group_size=100),
        "precision is 'FP8'.*fp8": lambda: k.linear(x, weight, precision="FP8"),
        "precision is 'fp8'": lambda: k.gemm(x, weight, op="nt", precision="fp8"),
    }
    with k.record_launches() as launches:
        for message, change in REFUSED.items():
            with pytest.raises(ValueError, match=f"^{message}"):
                k.scaled_gemm(**given | change(given))
        for message, call in others.items():
            with pytest.raises(ValueError, match=f"^{message}"):
                call()
    assert not launches


@pytest.mark.parametrize("block", ((128, 128), (1, 128), (1, 32), "row"))
def test_on_hopper_every_m_gets_routes_that_agree(k, driver, block):
    """The widening route keeps more bits than the FP8 instructions, so no M may fall to it."""
    b, b_scale = k.quantize(torch.empty(2560, 256), block)
    with k.record_launches() as launches:
        for m in (1, 17, 64, 65, 300, 2048, 9000):
            k.scaled_gemm(torch.empty(m, 256, dtype=E4M3), b, torch.empty(m, 2), b_scale)
    assert len({launch.route.split(".")[1] for launch in launches}) == 1
    assert all("hopper" in launch.route for launch in launches)
