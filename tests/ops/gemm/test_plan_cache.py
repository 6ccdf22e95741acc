"""A remembered call is the call that it replaces, and never outlives what it was planned for."""

import contextlib
import functools
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.gemm_calls import HOST_CALLS
from tests.stand_ins.libcuda import CONTEXT, Arena
from tests.support.gemm_cases import assert_same_bits, normal

on_device = pytest.mark.on_device
CPU = torch.device("cpu")


def long_way(k):
    return k.force_route("gemm_copy")


def assert_repeats(k, call):
    with long_way(k):
        expected = call()
    for _ in range(2):
        assert_same_bits(call(), expected)


@on_device
def test_each_tensor_may_lose_its_alignment(k, device):
    for moved in (None, "a", "b", "bias", "residual", "out", None):

        def call(moved=moved):
            shapes = {"a": (4, 8), "b": (8, 8), "bias": (8,), "residual": (4, 8), "out": (4, 8)}
            frames = {name: normal(len(name), 80, dtype=torch.float16, device=device) for name in shapes}
            views = {
                name: frames[name][int(name == moved) :][: torch.Size(shape).numel()].view(shape)
                for name, shape in shapes.items()
            }
            return k.gemm(**views, beta=0.5)

        assert_repeats(k, call)


@on_device
def test_a_copy_is_made_exactly_when_out_overlaps_an_input(k, device):
    b, values = normal(1, 8, 8, dtype=torch.float16, device=device), normal(2, 12, 8, device=device)
    for start in (0, 4, 1, 7, 8, 7, 0):
        memory = values.half()
        expected = k.gemm(memory[4:8].clone(), b)
        with k.record_launches() as launches:
            assert_same_bits(k.gemm(memory[4:8], b, out=memory[start : start + 4]), expected)
        assert len(launches) == 1 + (0 < start < 8), (start, launches)


@on_device
def test_a_known_call_follows_overrides_explain_and_autocast(k, device):
    a, b = normal(1, 8, 8, device=device), normal(2, 8, 8, device=device)
    known = k.gemm(a, b, op="tn")
    with k.override_route("gemm.product", lambda stock, **call: -stock(**call)):
        assert_same_bits(k.gemm(a, b, op="tn"), -known)
    with k.record_launches() as launches:
        assert k.explain(k.gemm, a, b, op="tn")[0].slot == "gemm.product" and not launches
    with torch.autocast(device.type, torch.float16):
        assert_same_bits(k.gemm(a, b, op="tn"), k.gemm(a.half(), b.half(), op="tn"))
    assert_same_bits(k.gemm(torch._neg_view(a), b, op="tn"), -known)
    assert_same_bits(k.gemm(a, b, op="tn"), known)


@on_device
def test_a_known_call_still_answers_to_autograd(k, device):
    a, b, out = (normal(seed, 8, 8, dtype=torch.float16, device=device) for seed in range(3))
    counts = torch.tensor([8], device=device)
    for _ in range(2):
        version = out._version
        k.gemm(a, b, out=out), k.grouped_gemm(a, b[None], counts)
        assert out._version > version and not k.gemm(a, b).requires_grad
    b.requires_grad_()
    assert k.gemm(a, b).requires_grad
    with pytest.raises(ValueError, match="out is given"):
        k.gemm(a, b, out=out)
    assert k.grouped_gemm(a, b[None], counts).requires_grad


@on_device
@pytest.mark.parametrize("layout", ["vector", "dense", "sliced", "gathered", "empty"])
def test_linear_has_the_operators_gradients(k, device, layout):
    like = {"dtype": torch.float16, "device": device}
    x = normal(1, 2, 3, 16, **like)
    x = {"vector": x[0, 0], "dense": x, "sliced": x[..., 8:], "gathered": x[:, :2], "empty": x[:, :0]}[layout]
    leaves = [each.requires_grad_() for each in (x, normal(2, 8, x.shape[-1], **like), normal(3, 8, **like))]

    def step():
        y = k.linear(*leaves).mul_(0.5)
        first = torch.autograd.grad(y, leaves, y, create_graph=True)
        (second,) = torch.autograd.grad(first[0].sum(), leaves[1])
        assert y.shape == (*x.shape[:-1], 8) and not y._is_view()
        return torch.cat([each.flatten() for each in (y, *first, second)])

    assert_repeats(k, step)


@on_device
@pytest.mark.parametrize("steered", ["forward", "backward"])
def test_checkpointing_may_recompute_a_call_another_way(k, device, steered):
    like = {"dtype": torch.float16, "device": device}
    leaves = normal(1, 2, 3, 8, **like).requires_grad_(), normal(2, 8, 8, **like).requires_grad_()

    def gradients(y):
        first = torch.autograd.grad(y, leaves, y, create_graph=True)
        return torch.cat([each.flatten() for each in (*first, *torch.autograd.grad(first[1].sum(), leaves[0]))])

    with long_way(k) if steered == "forward" else contextlib.nullcontext():
        y = checkpoint(k.linear, *leaves, use_reentrant=False)
    with long_way(k) if steered == "backward" else contextlib.nullcontext():
        found = gradients(y)
    assert_same_bits(found, gradients(k.linear(*leaves)))


@on_device
def test_row_counts_are_read_anew_at_any_stride(k, device):
    like = {"dtype": torch.float16, "device": device}
    a, b = normal(1, 9, 8, **like), normal(2, 3, 8, 8, **like)
    memory = torch.zeros(3, 2, dtype=torch.int32, device=device)
    for counts in ([2, 3, 4], [5, 0, 4]):
        memory[:, 1] = torch.tensor(counts)
        expected = torch.cat([k.gemm(rows, matrix) for rows, matrix in zip(a.split(counts), b, strict=True)])
        assert_same_bits(k.grouped_gemm(a, b, memory[:, 1]), expected)


@on_device
def test_no_tensor_is_kept_alive(k, device):
    a = normal(1, 3, 3, device=device).requires_grad_()
    references = weakref.ref(a), weakref.ref(k.gemm(a, a))
    del a
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("kind", HOST_CALLS, ids=lambda kind: kind.name)
def test_the_driver_gets_the_same_launches_without_planning(k, driver, kind):
    call, arena = kind.calls(k, CPU)[0], Arena()

    def launches(start):
        arena.rewind(start)
        with mock.patch("torch.empty", arena), k.record_launches() as records:
            return [bytes(seen) for seen in driver.launches_of(call)], records

    with long_way(k):
        expected = {start: launches(start) for start in (0, 4096)}
    assert expected[0][0] != expected[4096][0] or kind.feature == "out"
    assert launches(0) == expected[0] and 1 <= len(expected[0][0]) <= 3
    with mock.patch.object(sys.modules[f"{k.__name__}.gemm.api"], "plan_of", None):
        for start in (0, 4096, 0):
            assert launches(start) == expected[start]


def test_a_known_call_follows_the_stream_and_enters_the_context_in_any_thread(k, driver):
    a, out = torch.ones(8, 7), torch.ones(8, 8)
    for driver.stream in (0, 0x7F00C0000000, 0):
        with ThreadPoolExecutor(1) as pool:
            seen = driver.launches_of(lambda: pool.submit(k.gemm, a, a, op="nt", out=out).result())
        assert [(launch.stream, launch.context) for launch in seen] == [(driver.stream, CONTEXT)] * 2


def test_a_call_that_overtakes_another_leaves_its_parameters_alone(k, driver):
    a, outs = torch.ones(8, 8, dtype=torch.float16), torch.ones(2, 8, 8, dtype=torch.float16)
    first, second = (functools.partial(k.gemm, a, a, out=out) for out in outs)
    expected = [bytes(seen) for call in (second, first) for seen in driver.launches_of(call)]
    launch = driver.library.cuLaunchKernel

    def overtaken(*arguments):
        driver.library.cuLaunchKernel = launch
        with ThreadPoolExecutor(1) as pool:
            pool.submit(second).result()
        return launch(*arguments)

    with mock.patch.object(driver.library, "cuLaunchKernel", overtaken):
        assert [bytes(seen) for seen in driver.launches_of(first)] == expected and expected[0] != expected[1]


def test_a_driver_error_is_raised_and_not_recorded(k, driver):
    a = torch.ones(8, 8)
    k.linear(a, a)
    driver.variable("launch_status").value = 719
    try:
        with k.record_launches() as records, pytest.raises(RuntimeError, match="CUDA error 719: launch failure"):
            k.linear(a, a)
    finally:
        driver.variable("launch_status").value = 0
    assert not records


@pytest.mark.parametrize("kind", HOST_CALLS, ids=lambda kind: kind.name)
def test_each_timed_call_does_the_work_of_its_peer(cpu, kind):
    ours, peer = kind.calls(cpu, CPU)
    torch.testing.assert_close(ours().clone(), peer(), rtol=0.02, atol=0.25)
