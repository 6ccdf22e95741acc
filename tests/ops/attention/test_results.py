"""Attention's results and bits, on a CPU and in the kernels. The harness holds each route to its bounds."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ssd_qualify.checks import Case
from ssd_qualify.checks.attention import oracle
from ssd_qualify.checks.attention.random_calls import RandomAttention
from ssd_qualify.checks.public import promises
from ssd_qualify.checks.trial import Trial

CPU = torch.device("cpu")


def draw(queries, keys, heads=4, key_heads=2, headdim=8, batch=1, device=CPU):
    generator = torch.Generator().manual_seed(0)
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [torch.randn((batch, *shape, headdim), generator=generator).to(device) for shape in shapes]


def with_gradients(function, tensors, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves, **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, out.detach())]


@pytest.mark.parametrize("causal", [False, True])
def test_the_oracle_agrees_with_torch(causal):
    def torchs(*tensors):
        heads_first = (tensor.transpose(1, 2) for tensor in tensors)
        return scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)

    tensors = draw(37, 37)
    expected = [each[0] for each in with_gradients(torchs, [tensor.double() for tensor in tensors])]
    given = {name: tensor[0] for name, tensor in zip("qkv", tensors, strict=True)}
    exact, bounds = oracle.expectations({**given, "dy": expected[0]}, oracle.Settings(causal, None, None))
    torch.testing.assert_close(list(exact.values()), expected)
    assert max(bound.max() for bound in bounds.values()) < 1e-2


def test_equal_scores_give_the_mean_of_the_values_that_a_query_sees(cpu):
    q, values = torch.zeros(1, 4, 1, 1), torch.tensor([8.0, 2.0, 4.0, 6.0, 100.0]).view(1, 5, 1, 1)
    options = {"key_starts": torch.tensor([1]), "key_ends": torch.tensor([4])}
    assert cpu.attention(q, values, values, **options).flatten().tolist() == [4, 4, 4, 4]
    assert cpu.attention(q, values, values, causal=True, **options).flatten().tolist() == [0, 2, 3, 4]
    assert cpu.attention(q, values, values, causal=True, window=2, **options).flatten().tolist() == [0, 2, 3, 5]
    assert cpu.attention(q, values, values, window=2, **options).flatten().tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("operation", ["attention", "attention_backward"])
def test_random_calls_keep_the_promises_on_a_cpu(cpu, operation, dtype):
    trial = Trial(cpu, Case("case", "route", f"{operation}.public", {}), CPU)
    seeds = [f"{size}-{index}" for size, count in (("tiny", 12), ("usual", 3)) for index in range(count)]
    promises.eager(RandomAttention, trial, operation, {"dtype": dtype}, seeds)
    assert 0 < trial.bound_ratio <= 1


@pytest.mark.parametrize("seed", range(6))
def test_any_run_of_queries_has_the_bits_of_a_prefill_on_a_cpu(cpu, seed):
    rng = random.Random(seed)
    q, keys, values = draw(300, 300, 3 * rng.choice((1, 2)), rng.choice((1, 3)), rng.choice((5, 8, 64)))
    values[0, rng.randrange(300), 0, 0], keys[0, rng.randrange(250, 300), 0, 0] = torch.inf, torch.nan
    options = {"causal": True, "window": rng.choice((None, 7, 150))}
    whole = cpu.attention(q, keys, values, **options)
    assert whole.isnan().any() and not whole.isnan().all()
    for _ in range(12):
        end = rng.randint(1, 300)
        start = rng.choice((end - 1, rng.randrange(end)))
        part = cpu.attention(q[:, start:end], keys, values, key_ends=torch.tensor([end]), **options)
        assert torch.equal(part.view(torch.int32), whole[:, start:end].view(torch.int32))


def assert_padding_changes_no_bit(k, device):
    tensors = draw(45, 45, 2, 1, device=device)
    expected = with_gradients(k.attention, tensors, causal=True)
    padded = [torch.nn.functional.pad(tensor, (0, 0, 0, 0, 11, 0), value=torch.nan) for tensor in tensors]
    found = with_gradients(k.attention, padded, causal=True, key_starts=torch.tensor([11], device=device))
    for got, alone in zip(found, expected, strict=True):
        assert torch.equal(got[:, 11:], alone) and not got[:, :11].any()


def test_left_padding_changes_no_bit_of_a_result_or_gradient_on_a_cpu(cpu):
    assert_padding_changes_no_bit(cpu, CPU)


@pytest.mark.on_device
def test_left_padding_changes_no_bit_of_a_result_or_gradient(k, device):
    assert_padding_changes_no_bit(k, device)


@pytest.mark.on_device
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}, {"heads": 0}], ids=str)
def test_an_empty_call_gives_zeros(k, device, sizes):
    tensors = draw(**{"queries": 3, "keys": 2, **sizes}, device=device)
    for got, like in zip(with_gradients(k.attention, tensors), (tensors[0], *tensors), strict=True):
        assert torch.equal(got, torch.zeros_like(like))


@pytest.mark.on_device
def test_the_prefill_and_the_steps_of_the_decode_check_take_different_paths(k, device):
    def joins(queries):
        with k.record_launches() as launches:
            k.attention(*draw(queries, 1030, 8, 8, device=device), causal=True, window=2)
        return any(launch.route.startswith("attention.combine") for launch in launches)

    assert joins(1) and not joins(1030 if device.type == "cuda" else 40)


@pytest.mark.on_device
@pytest.mark.parametrize("place", range(3), ids="qkv")
def test_out_may_be_an_input(k, device, place):
    """The head is wide enough for several programs to share its channels."""
    tensors = draw(5, 5, 1, 1, headdim=136, device=device)
    expected = k.attention(*tensors)
    assert k.attention(*tensors, out=tensors[place]) is tensors[place]
    assert torch.equal(tensors[place], expected)


def test_compiled_training_has_eagers_bits(cpu):
    torch.compiler.reset()
    compiled = torch.compile(cpu.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 9):
        options = {"causal": True, "cu_seqlens": torch.tensor([0, 2, length])}
        found, expected = (with_gradients(each, draw(length, length), **options) for each in (compiled, cpu.attention))
        assert all(map(torch.equal, found, expected))


@pytest.mark.gpu
def test_a_graph_follows_the_lengths_on_the_device(k, device):
    q, keys, values = (tensor.bfloat16() for tensor in draw(2100, 2100, headdim=64, device=device))
    prefill, ends = k.attention(q, keys, values, causal=True), torch.ones(1, dtype=torch.int64, device=device)
    graph = torch.cuda.CUDAGraph()
    k.attention(q[:, ends - 1], keys, values, causal=True, key_ends=ends)
    with torch.cuda.graph(graph):
        step = k.attention(q[:, ends - 1], keys, values, causal=True, key_ends=ends)
    for end in (1, 1024, 1025, 2100):
        ends.fill_(end)
        graph.replay()
        assert torch.equal(step[:, 0], prefill[:, end - 1])
