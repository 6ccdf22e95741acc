"""Epilogues, batches, groups and `linear`, through the built bundle."""

import random

import pytest
import torch
from torch.nn import functional

from tests.support.gemm_cases import DTYPES, OPS, assert_same_bits, framed, normal, runnable_routes, stored

pytestmark = pytest.mark.on_device

ACTIVATIONS = [None, "relu", "gelu", "silu"]


def unfused(value, activation, clamp, residual, residual_op):
    value = getattr(functional, activation)(value) if activation else value
    value = value.clamp(*clamp) if clamp else value
    return value + residual if residual_op == "add" else value * residual


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_epilogue_is_float32_arithmetic_on_the_sums(k, device, dtype, activation):
    like = {"dtype": dtype, "device": device}
    a, b, bias = normal(1, 9, 5, **like), normal(2, 5, 11, **like), normal(3, 11, **like)
    a[2, 0] = torch.nan
    sums = k.gemm(a, b, bias=bias, out_dtype=torch.float32)
    assert_same_bits(sums.to(dtype), k.gemm(a, b, bias=bias))
    for out_dtype, clamp, residual_op in ((dtype, (-0.1, None), "add"), (torch.float32, (-1, 0.5), "mul")):
        residual = framed(normal(4, 9, 11, dtype=out_dtype, device=device), 1)[0]
        epilogue = {"activation": activation, "clamp": clamp, "residual": residual, "residual_op": residual_op}
        result, expected = k.gemm(a, b, bias=bias, out_dtype=out_dtype, **epilogue), unfused(sums, **epilogue)
        if activation in ("gelu", "silu"):
            torch.testing.assert_close(result, expected.to(out_dtype), equal_nan=True)
        else:
            assert_same_bits(result, expected.to(out_dtype))


@pytest.mark.parametrize("n", [5, 12, 16])
def test_half_products_accumulate_in_float32(k, device, n):
    like = {"dtype": torch.bfloat16, "device": device}
    a, b, before = normal(1, 16, 7, **like), normal(2, 16, n, **like), normal(3, 7, n, device=device)
    out, frame = framed(before, 4)
    k.gemm(a, b, op="tn", beta=1, out=out, out_dtype=torch.float32)
    assert_same_bits(frame, framed(k.gemm(a, b, op="tn", out_dtype=torch.float32) + before, 4)[1])


def test_out_may_be_the_residual(k, device):
    a, out = normal(1, 8, 8, device=device), normal(2, 8, 8, device=device)
    expected = k.gemm(a, a) + out
    assert_same_bits(k.gemm(a, a, residual=out, out=out), expected)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_a_batch_has_the_bits_of_single_calls(k, device, dtype, op):
    like = {"dtype": dtype, "device": device}
    for m, n, terms in ((8, 16, 8), (3, 5, 7)):
        a, b = stored(normal(1, 3, m, terms, **like), normal(2, 3, terms, n, **like), op)
        bias, residual = normal(3, 3, n, **like), normal(4, m, n, **like)
        for left, right in ((a, b), (a[:1].expand_as(a), b.transpose(0, 1).contiguous().transpose(0, 1))):
            out = torch.empty(m, 3, n, **like).transpose(0, 1)
            k.batched_gemm(left, right, op=op, bias=bias, residual=residual.expand(3, m, n), out=out)
            for i in range(3):
                assert_same_bits(out[i], k.gemm(left[i], right[i], op=op, bias=bias[i], residual=residual))


@pytest.mark.parametrize("seed", range(8))
def test_groups_have_the_bits_of_single_calls_whatever_the_counts(k, device, seed):
    pick, op = random.Random(seed), ("nn", "nt")[seed % 2]
    like = {"dtype": list(DTYPES.values())[seed % 3], "device": device}
    m, groups = pick.choice([1, 130, 300]), pick.randint(1, 6)
    counts = [pick.choice([-5, 0, 1, 63, 64, 129, 2**31 - 1 if seed % 2 else 2**63 - 1]) for _ in range(groups)]
    a, b = stored(normal(1, m, 8, **like), normal(2, groups, 8, 8, **like), op)
    bias, (out, frame) = normal(3, groups, 8, **like), framed(torch.empty(m, 8, **like), 8)
    given = torch.tensor(counts, dtype=torch.int32 if seed % 2 else torch.int64, device=device)
    k.grouped_gemm(a, b, given, op=op, bias=bias, out=out)
    start, parts = 0, []
    for group, count in enumerate(counts):
        end = m if group == groups - 1 else min(start + max(count, 0), m)
        parts.append(k.gemm(a[start:end], b[group], op=op, bias=bias[group]))
        start = end
    assert_same_bits(frame, framed(torch.cat(parts), 8)[1])


@pytest.mark.gpu
def test_the_routes_of_a_target_agree_bit_for_bit(k, device):
    with k.record_launches() as launches:
        k.gemm(torch.ones(1, 1, device=device), torch.ones(1, 1, device=device))
    first = {}
    for route, op in runnable_routes(k, device):
        dtype, precision = route["admits"]["dtype"], route["admits"]["precision"]
        if launches[-1].target in route["targets"]:
            like = {"dtype": DTYPES[dtype], "device": device}
            factors = stored(normal(1, 301, 333, **like), normal(2, 333, 523, **like), op)
            with k.force_route(route["name"]):
                sums = k.gemm(*factors, op=op, precision=precision, out_dtype=torch.float32)
            assert_same_bits(sums, first.setdefault((dtype, precision, op), sums))


def assert_same_gradients(ours, theirs, *inputs):
    for tensor in inputs:
        tensor.requires_grad_()
    result, expected = ours(*inputs), theirs(*inputs)
    grad = normal(9, *expected.shape, device=expected.device)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, inputs, grad) for value in (result, expected)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual_op", ["add", "mul"])
def test_gradients_pass_through_a_batched_epilogue(k, device, activation, residual_op):
    epilogue = {"activation": activation, "clamp": (-0.1, 1.5) if activation else None, "residual_op": residual_op}
    shapes = (2, 3, 4), (2, 4, 5), (2, 5) if activation else (5,), (2, 3, 5)
    assert_same_gradients(
        lambda a, b, bias, residual: k.batched_gemm(a, b, bias=bias, residual=residual, **epilogue),
        lambda a, b, bias, residual: unfused(a @ b + bias.unsqueeze(-2), residual=residual, **epilogue),
        *(normal(seed, *shape, device=device) for seed, shape in enumerate(shapes)),
    )


def test_relu_stops_an_infinite_gradient(k, device):
    a, b = normal(1, 4, 4, device=device), normal(2, 4, 4, device=device)
    assert_same_gradients(lambda a: k.gemm(a, b, activation="relu").sqrt(), lambda a: (a @ b).relu().sqrt(), a)


def test_the_gradient_of_a_float32_result_may_exceed_fp16(k, device):
    a = torch.ones(2, 2, dtype=torch.float16, device=device, requires_grad=True)
    (k.gemm(a, a.detach(), alpha=2**-10, out_dtype=torch.float32) * 2**20).sum().backward()
    assert_same_bits(a.grad, torch.full_like(a, 2**11))


@pytest.mark.parametrize("op", ("nn", "nt"))
def test_grouped_products_have_first_and_second_derivatives(k, device, op):
    counts, groups = torch.tensor([2, 0, 3], device=device), [0, 0, 2, 2, 2]

    def with_its_gradient(product):
        def function(a, b, bias):
            out = product(a, b, bias)
            return out + torch.autograd.grad(out.square().sum(), b, create_graph=True)[0].sum()

        return function

    assert_same_gradients(
        with_its_gradient(lambda a, b, bias: k.grouped_gemm(a, b.mT if op == "nt" else b, counts, op=op, bias=bias)),
        with_its_gradient(lambda a, b, bias: torch.einsum("mk,mkn->mn", a, b[groups]) + bias[groups]),
        *(normal(seed, *shape, device=device) for seed, shape in enumerate(((5, 4), (3, 4, 3), (3, 3)))),
    )


@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 0)])
def test_linear_is_torchs(k, device, leading):
    shapes = (*leading, 4), (5, 4), (5,)
    inputs = (normal(seed, *shape, device=device) for seed, shape in enumerate(shapes))
    assert_same_gradients(k.linear, functional.linear, *inputs)


REFUSALS = {
    "must be 3-D": lambda k, x, counts: k.batched_gemm(x[0], x),
    "to share one, use expand": lambda k, x, counts: k.batched_gemm(x, x[:1]),
    "out has strides": lambda k, x, counts: k.batched_gemm(x, x, out=x[:1].clone().expand_as(x)),
    "elements share memory": lambda k, x, counts: k.batched_gemm(x[:, :2], x, out=x.as_strided((2, 2, 4), (12, 10, 1))),
    "op is 'tn'": lambda k, x, counts: k.grouped_gemm(x[0], x, counts, op="tn"),
    "int32 or int64": lambda k, x, counts: k.grouped_gemm(x[0], x, counts.float()),
    "b has 2 matrices": lambda k, x, counts: k.grouped_gemm(x[0], x, counts[:1]),
    "at least one group": lambda k, x, counts: k.grouped_gemm(x[0], x[:0], counts[:0]),
    "and weight is": lambda k, x, counts: k.linear(x, x[0, :, :3]),
    "weight is torch.float16": lambda k, x, counts: k.linear(x, x[0].half()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_refused_before_any_launch(k, device, message):
    with k.record_launches() as launches, pytest.raises(ValueError, match=message):
        REFUSALS[message](k, torch.ones(2, 4, 4, device=device), torch.tensor([1, 3], device=device))
    assert not launches, launches
