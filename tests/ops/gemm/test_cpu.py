"""The products of the torch-cpu variant, against float64."""

import random

import pytest
import torch
from torch.nn import functional

from tests.support.gemm_cases import DTYPES, OPS, assert_same_bits, assert_within_bound, framed, normal, stored


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("m", "n", "terms"), [(9, 7, 300), (1, 1, 1), (3, 5, 0), (0, 5, 3)])
def test_the_documented_bound_holds_and_nothing_is_launched(cpu, dtype, op, m, n, terms):
    shapes = (m, terms), (terms, n), (m, n), (n,)
    a, b, before, bias = (normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes))
    out, frame = framed(before, 1)
    with cpu.record_launches() as launches:
        assert cpu.gemm(*stored(a, b, op), op=op, bias=bias, alpha=-1.5, beta=0.25, out=out) is out
    assert_within_bound(out, a, b, -1.5, 0.25, before, bias)
    assert frame.isnan().sum() == frame.numel() - m * n and not launches
    assert_within_bound(cpu.gemm(*stored(a, b, op), op=op, out=out.fill_(torch.nan), precision="tf32"), a, b)


@pytest.mark.parametrize("seed", range(24))
def test_every_form_and_epilogue_with_its_gradients(cpu, seed):
    pick, form = random.Random(seed).choice, ("gemm", "batched_gemm", "grouped_gemm")[seed % 3]
    op, grouped = pick(["nn", "nt"] if form == "grouped_gemm" else OPS), form == "grouped_gemm"
    lead, matrices = (3,) * (form == "batched_gemm"), (3,) * (form != "gemm")
    shapes = (*lead, 6, 5), (*matrices, 5, 4), pick([(4,), (*matrices, 4)]), (*lead, 6, 4)
    a, b, bias, residual = tensors = [normal(seed + index, *shape) for index, shape in enumerate(shapes)]
    leaves = [tensor.requires_grad_() for tensor in tensors]
    activation, clamp = pick([None, "relu", "gelu", "silu"]), pick([None, (-0.5, 1.0)])
    residual_op = pick(["add", "mul"])

    counts, groups = pick([([2, -1, 1], [0, 0, 2, 2, 2, 2]), ([1, 2**62, 2**62], [0, 1, 1, 1, 1, 1])])
    if grouped:
        sums = torch.einsum("mk,mkn->mn", a.double(), b[groups].double())
        value = 0.5 * sums + (bias[groups] if bias.ndim == 2 else bias)
    else:
        value = 0.5 * a.double() @ b.double() + bias[..., None, :]
    value = getattr(functional, activation)(value) if activation else value
    expected = getattr(torch, residual_op)(value.clamp(*clamp) if clamp else value, residual).float()

    options = {"activation": activation, "clamp": clamp, "residual": residual, "residual_op": residual_op}
    arguments = *stored(a, b, op), *[torch.tensor(counts)] * grouped
    result, upstream = getattr(cpu, form)(*arguments, op=op, bias=bias, alpha=0.5, **options), normal(9, *shapes[3])
    found, wanted = ((each, *torch.autograd.grad(each, leaves, upstream)) for each in (result, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)


def test_half_inputs_are_rounded_once_even_under_autocast(cpu):
    x, weight, bias = normal(1, 2, 3, 40), normal(2, 7, 40), normal(3, 7)
    halves = [tensor.bfloat16() for tensor in (x[0], weight, bias)]
    wide = cpu.gemm(*halves[:2], op="nt", bias=halves[2], out_dtype=torch.float32)
    assert_within_bound(wide, halves[0], halves[1].t(), bias=halves[2])
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(cpu.linear(x[:1], weight, bias)[0], wide.bfloat16())


def test_out_may_be_an_input_but_may_not_overlap_itself(cpu):
    a = normal(1, 5, 5)
    expected = cpu.gemm(a, a, residual=a, beta=2.0, out=a.clone())
    assert_same_bits(cpu.gemm(a, a, residual=a, beta=2.0, out=a), expected)
    with pytest.raises(ValueError, match="out has strides"):
        cpu.gemm(a, a, out=a.as_strided((5, 5), (1, 1)))


def test_a_stray_tensor_is_not_sent_to_a_gpu(cpu):
    with pytest.raises(ValueError, match="b is on meta, but must be on the device of the other inputs, cpu"):
        cpu.gemm(torch.ones(2, 2), torch.ones(2, 2, device="meta"))


def test_it_compiles_whole_and_explains_no_route(cpu):
    x, weight = normal(1, 2, 3, 4), normal(2, 5, 4).requires_grad_()
    compiled = torch.compile(cpu.linear, fullgraph=True, backend="aot_eager")
    found, wanted = (torch.autograd.grad(each(x, weight).sin().sum(), weight)[0] for each in (compiled, cpu.linear))
    assert_same_bits(found, wanted)
    assert not cpu.explain(cpu.grouped_gemm, x[0], weight.detach()[None], torch.tensor([3]), op="nt")
