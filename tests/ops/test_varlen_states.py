"""causal_conv1d_varlen_states, on the device and in the torch-cpu variant."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

from tests.support.gemm_cases import assert_same_bits


def expected(x, offsets, state_len):
    ends = itertools.accumulate(offsets.clamp(0, len(x)).tolist(), max)
    padded = [functional.pad(x[start:end].T, (state_len, 0)) for start, end in itertools.pairwise(ends)]
    return torch.stack([tokens[:, tokens.shape[1] - state_len :] for tokens in padded])


def step(function, x, offsets, state_len):
    states = function(x := x.detach().requires_grad_(), offsets, state_len)
    upstream = torch.arange(1, states.numel() + 1).view(states.shape).to(states)
    return states.detach(), *torch.autograd.grad(states, x, upstream)


def random_offsets(k, device):
    rng = random.Random(0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16) * 4:
        length, offsets = rng.choice((0, 1, 9, 9)), [rng.randint(-2, 11) for _ in range(rng.randint(2, 4))]
        offsets = torch.tensor(rng.choice((offsets, sorted(offsets))), dtype=rng.choice((torch.int32, torch.int64)))
        given = torch.randn(length, rng.randint(0, 5)).to(device, dtype), offsets.to(device), rng.randint(0, 4)
        for got, wanted in zip(step(k.causal_conv1d_varlen_states, *given), step(expected, *given), strict=True):
            assert_same_bits(got, wanted)
    assert k.causal_conv1d_varlen_states(torch.ones(3, 2, device=device), given[1][:1], 4).shape == (0, 2, 4)


def an_update_continues_each_sequence(k, device):
    x, weight, new = (torch.randn(shape, device=device) for shape in ((7, 4), (4, 4), (2, 4)))
    states = k.causal_conv1d_varlen_states(x, torch.tensor([0, 2, 7], device=device), 4)
    assert states.mT.is_contiguous()
    for tokens, token, out in zip(x.split((2, 5)), new, k.causal_conv1d_update(new, states, weight), strict=True):
        torch.testing.assert_close(out, k.causal_conv1d_fn(torch.cat((tokens, token[None])).T[None], weight)[0, :, -1])


@pytest.mark.on_device
@pytest.mark.parametrize("behaviour", (random_offsets, an_update_continues_each_sequence))
def test_on_the_device(k, device, behaviour):
    behaviour(k, device)


@pytest.mark.parametrize("behaviour", (random_offsets, an_update_continues_each_sequence))
def test_in_plain_pytorch(cpu, behaviour):
    behaviour(cpu, torch.device("cpu"))


@pytest.mark.on_device
def test_opcheck(k, device):
    x, offsets = torch.randn(5, 3, device=device, requires_grad=True), torch.tensor([0, 1, 5], device=device)
    torch.library.opcheck(getattr(torch.ops, k.__name__).varlen_states.default, (x, offsets, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(1, 5, 3)}, r"x has shape \(1, 5, 3\), but must be \(tokens, dim\)"),
        ({"x": torch.ones(()).expand(2**30 + 1, 1)}, "x makes 1073741825 tokens"),
        ({"cu_seqlens": torch.ones(2)}, "cu_seqlens is torch.float32"),
        ({"cu_seqlens": torch.arange(0)}, r"cu_seqlens has shape \(0,\)"),
        ({"state_len": -1}, "state_len is -1"),
        ({"state_len": 2**30}, "cu_seqlens, with state_len, makes"),
    ],
)
def test_bad_input_is_named(cpu, change, message):
    given = {"x": torch.ones(5, 3), "cu_seqlens": torch.tensor([0, 1, 5]), "state_len": 2}
    with pytest.raises(ValueError, match=message):
        cpu.causal_conv1d_varlen_states(**{**given, **change})
