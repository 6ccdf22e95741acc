"""Every launch fits both vendors' grids, and a grid that is run in slices gives the bits of a whole one."""

import importlib
import math
import sys
from unittest import mock

import pytest
import torch

MAX_BLOCKS = (2**31 - 1, 2**16 - 1, 2**16 - 1)
MAX_THREADS = 2**32 - 1  # along an axis, on HIP


def with_gradients(function, *tensors, **options):
    inputs = [tensor.requires_grad_() for tensor in tensors]
    out = function(*inputs, **options)
    return [out.detach(), *torch.autograd.grad(out, inputs, out.detach())]


def norm(k, new, rows, width, group_size=None):
    tensors = new(rows, width), new(width), new(width)
    return with_gradients(k.layernorm_fn, *tensors, group_size=group_size)


def residual_norm(k, new, rows, width):
    return with_gradients(k.layer_norm_fn, new(rows, width), new(width), new(width), new(rows, width))


def varlen_states(k, new, sequences, dim):
    offsets = (new(sequences + 1) > 0).long() * 5
    return with_gradients(lambda x: k.causal_conv1d_varlen_states(x, offsets, 4), new(5, dim))


def conv(k, new, batch, dim, length):
    labels = (new(batch, length) > 1).int()

    def call(x, weight, initial):
        return k.causal_conv1d_fn(x, weight, None, labels, initial)

    return with_gradients(call, new(batch, dim, length), new(dim, 2), new(batch, dim, 1))


def conv_update(k, new, batch, dim):
    state = new(batch, dim, 3)
    return [k.causal_conv1d_update(new(batch, dim), state, new(dim, 4)), state]


def scan_inputs(new, batch, length, heads, headdim):
    B, C = (new(batch, length, heads, 8) for _ in "BC")
    return new(batch, length, heads, headdim), new(batch, length, heads), -new(heads).abs(), B, C


def scan(k, new, length, heads, headdim):
    def call(x, dt, A, B, C, D):
        return k.mamba_chunk_scan_combined(x, dt, A, B, C, 64, D, dt_softplus=True)

    return with_gradients(call, *scan_inputs(new, 1, length, heads, headdim), new(heads, headdim))


def stream(k, new, heads):
    inputs = scan_inputs(new, 1, 20, heads, 8)
    cache = k.StreamCache(1, heads, 8, heads, 8, conv_width=0, dtype=torch.float32, device=inputs[0].device)
    return [cache.scan(*inputs, [0], dt_softplus=True)]


def state_update(k, new, batch, heads, dim):
    x, dt, B = new(batch, heads, dim), new(batch, heads, dim), new(batch, 1, 1)
    return k.selective_state_update(new(batch, heads, dim, 1), x, dt, new(heads, dim, 1), B, B)


def attention(k, new, batch, queries, keys, heads):
    return with_gradients(k.attention, new(batch, queries, heads, 8), *(new(batch, keys, heads, 8) for _ in "kv"))


def gemm(k, new, batches, m):
    return k.batched_gemm(new(batches, m, 3), new(batches, 3, 5))


def name_of(value):
    return getattr(value, "__name__", str(value))


@pytest.fixture
def launches_of(k, libcuda):
    """The grids of a call on meta tensors, with the routes of a given target. Nothing is allocated or run."""
    runtime = importlib.import_module(f"{k.__name__}.runtime")

    def launches(target, call, sizes):
        target, seen = runtime.targets.TARGETS[target], []
        device = runtime.device.Device(0, target, "prebuilt", target.name, 304)

        def load(route, device):
            threads = getattr(route.source, "threads", None) or route.source.warps * target.warp_size
            kernel = mock.Mock()
            kernel.function.launch = lambda grid, *_: seen.append((route.name, grid, threads))
            return kernel

        def new(*shape):
            return torch.empty(shape, device="meta")

        forget = k.force_route("gemm_ends")  # no call here takes it, and none is remembered while a route is forced
        with libcuda.behind(k, device), mock.patch.object(runtime.launcher, "load", load), forget:
            call(k, new, *sizes)
        return seen

    return launches


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        (norm, (2**26, 64)),
        (norm, (2**30, 3)),
        (norm, (2**23, 8192)),
        (norm, (1, 2**30, 2**24)),
        (norm, (2, 3 * 65535, 3)),
        (residual_norm, (2**30, 4)),
        (residual_norm, (2**23, 8192)),
        (varlen_states, (2**28, 64)),
        (conv, (2**28, 1, 1)),
        (conv, (1, 1, 2**30 - 2)),
        (conv, (1, 2**20, 2**15)),
        (conv_update, (2**30, 64)),
        (scan, (2**31 - 2**16, 1, 8)),
        (scan, (1, 2**25, 8)),
        (scan, (2**22, 1, 2**16)),
        (stream, (2**23 - 256,)),
        (state_update, (1, 1, 2**24)),
        (state_update, (2**17, 2**13, 1)),
        (attention, (2**25, 1, 1, 8)),
        (attention, (1, 2**29, 2**29, 1)),
        (gemm, (2**26, 1)),
        (gemm, (1, 2**33)),
    ],
    ids=name_of,
)
def test_the_largest_calls_fit_the_grid(launches_of, target, call, sizes):
    launches = launches_of(target, call, sizes)
    assert launches
    for name, grid, threads in launches:
        assert all(0 < size <= most for size, most in zip(grid, MAX_BLOCKS, strict=True)), (name, grid)
        assert grid[0] * threads <= MAX_THREADS, (name, grid)


def test_the_slices_of_a_norm_cover_its_rows(launches_of):
    grids = [grid for name, grid, _ in launches_of("gfx942", norm, (2**26, 64)) if name.startswith("norm.forward")]
    assert sum(map(math.prod, grids)) == 2**26 // 4


@pytest.mark.parametrize(("call", "sizes"), [(scan, (1, 2**30, 8)), (gemm, (2**31, 1))], ids=name_of)
def test_more_programs_than_32_bits_can_count_are_refused(launches_of, call, sizes):
    with pytest.raises(ValueError, match=r"above 214\d+; split it"):
        launches_of("sm_80", call, sizes)


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        (norm, (13, 150, 75)),
        (residual_norm, (13, 8)),
        (varlen_states, (3, 8)),
        (conv, (3, 5, 90)),
        (conv_update, (5, 8)),
        (scan, (5, 3, 8)),
        (stream, (2,)),
        (attention, (3, 2, 5, 1)),
    ],
    ids=name_of,
)
def test_slices_give_the_bits_of_one_launch(k, device, call, sizes):
    def results():
        generator = torch.Generator().manual_seed(0)
        with k.record_launches() as launches:
            return call(k, lambda *shape: torch.randn(shape, generator=generator).to(device), *sizes), launches

    with mock.patch.object(sys.modules[f"{k.__name__}.runtime.launcher"], "SLICE_PROGRAMS", 2):
        sliced, many = results()
    whole, few = results()
    assert len(many) > len(few)
    assert all(torch.equal(a, b) for a, b in zip(sliced, whole, strict=True))


@pytest.mark.gpu
def test_a_norm_of_64_million_rows(k, device):
    if torch.cuda.mem_get_info(device)[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    x = torch.randn(2**26, 64, dtype=torch.bfloat16, device=device)
    out = k.rmsnorm_fn(x, None, None)
    for rows, result in zip(x.split(2**22), out.split(2**22), strict=True):
        assert torch.equal(k.rmsnorm_fn(rows, None, None), result)
