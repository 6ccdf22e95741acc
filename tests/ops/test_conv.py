"""The convolution's meaning and its promises about bits, on the kernels and on the torch-cpu variant."""

import importlib
import itertools
import random

import pytest
import torch
import torch.nn.functional as F

CPU = torch.device("cpu")
FORWARD_VECTOR = "cuda" if torch.version.cuda and torch.cuda.is_available() else "vector"
BACKWARD_VECTOR = "amd" if torch.version.hip and torch.cuda.is_available() else "vector"


def draw(device, batch, dim, length, width=4, dtype=torch.float32):
    """x is a slice of a wider projection, as in a model."""
    torch.manual_seed(dim + length)
    x = torch.randn(batch, length, dim + 8).to(device, dtype)[..., 4 : 4 + dim].mT
    return x, torch.randn(dim, width).to(device), torch.randn(dim).to(device, dtype)


def means_conv1d(k, device, width, dilation, length):
    x, weight, bias = draw(device, 1, 6, length, width)
    halo = (width - 1) * dilation
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias, torch.randn(1, 6, halo).to(device))]
    got = k.causal_conv1d_fn(x, weight, bias, None, leaves[3], True, activation="swish", dilation=dilation)
    joined = F.pad(torch.cat((leaves[3], x), 2).double(), (0, 1))  # conv1d refuses to give no tokens
    sums = F.conv1d(joined, weight.double()[:, None], bias.double(), dilation=dilation, groups=6)[..., :-1]
    wanted = F.silu(sums).float(), joined[..., length:-1].float()
    incoming = [torch.randn_like(tensor) for tensor in wanted]
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(results, leaves, incoming) for results in (got, wanted)))
    assert got[0].mT.is_contiguous()


def packs(k, device, dim):
    x, weight, bias = draw(device, 1, dim, 11)
    labels = torch.tensor([[4, 4, 4, 1, 4, 4, -1, -1, 4, 7, 7]], device=device)
    initial = torch.randn(1, dim, 3).to(device)
    x[..., [3, 6, 7]] = torch.nan
    out, final = k.causal_conv1d_fn(x, weight, bias, labels, initial, True, activation="silu")
    for start, stop in ((0, 3), (4, 6), (8, 9), (9, 11)):
        alone = k.causal_conv1d_fn(
            x[..., start:stop], weight, bias, None, None if start else initial, True, None, "silu"
        )
        assert torch.equal(out[..., start:stop], alone[0])
    assert torch.equal(final, alone[1])
    assert not out[..., 6:8].any()


def streams(k, device, seed, dim, length, dtype):
    """Three sequences advance by random amounts, in changing order, through a linear or a circular pool."""
    chance = random.Random(seed)
    width = chance.choice((2, 4, 4, 5))
    x, weight, bias = draw(device, 3, dim, length, width, dtype)
    whole = k.causal_conv1d_fn(x, weight, bias, activation="silu")
    pool = torch.zeros(4, width - 1 + chance.choice((0, 1, 9)), dim, dtype=dtype, device=device).mT
    done = [0, 0, 0]
    while min(done) < length:
        rows = chance.sample(range(3), 3)
        spans = [slice(done[row], min(done[row] + chance.choice((0, 1, 2, length // 2)), length)) for row in rows]
        tokens, wanted = (
            torch.cat([t[row, :, span] for row, span in zip(rows, spans, strict=True)], 1)[None] for t in (x, whole)
        )
        offsets = torch.tensor([0, *itertools.accumulate(span.stop - span.start for span in spans)], device=device)
        seen = torch.tensor([span.start for span in spans], device=device) if seed % 2 else None
        slots = torch.tensor(rows, device=device)
        assert torch.equal(
            k.causal_conv1d_update(tokens, pool, weight, bias, "silu", seen, slots, cu_seqlens=offsets), wanted
        )
        for row, span in zip(rows, spans, strict=True):
            done[row] = span.stop
    assert torch.equal(pool[:3].roll(-length * (seed % 2), 2), F.pad(x, (pool.shape[2], 0))[..., length:])
    assert not pool[3].any()


def skips_slots(k, device):
    x, weight, bias = draw(device, 3, 8, 1)
    pool = torch.randn(2, 8, 4).to(device)
    before = pool.clone()
    out = k.causal_conv1d_update(x[..., 0], pool, weight, bias, None, None, torch.tensor([-1, 1, 2], device=device))
    assert torch.equal(pool, torch.stack((before[0], torch.cat((before[1, :, 1:], x[1]), 1))))
    torch.testing.assert_close(out[1], (pool[1] * weight).sum(1) + bias)
    assert not out[0].any() and out[2].isnan().all()


def carries_in_place(k, device):
    """One buffer as both states, as a training loop over chunks may use it."""
    x, weight, _ = draw(device, 1, 4, 6)
    weight.requires_grad_()
    state, outs = torch.zeros(1, 4, 3, device=device), []
    for chunk in x.split(4, 2):
        out, final = k.causal_conv1d_fn(chunk, weight, None, None, state, True, state)
        assert final is state
        outs.append(out)
    whole = k.causal_conv1d_fn(x, weight)
    assert torch.equal(torch.cat(outs, 2), whole) and torch.equal(state, x[..., 3:])
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), weight) for out in (torch.cat(outs, 2), whole)))


def compiles(k, device):
    x, weight, bias = draw(device, 1, 4, 3)
    weight.requires_grad_()

    def layer(x, weight, state):
        out, final = k.causal_conv1d_fn(x, weight, bias, return_final_states=True, activation="silu")
        return out, final, k.causal_conv1d_update(x, state, weight, bias).detach()

    results = []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        state = torch.ones(1, 4, 5, device=device)
        with torch.autocast(device.type, torch.bfloat16):
            outs = function(x, weight, state)
        results.append((*outs, state, *torch.autograd.grad(outs[0].sum(), weight)))
    torch.testing.assert_close(*results)
    assert results[0][0].dtype == x.dtype and torch.equal(state[..., 2:], x)


def update_refuses_only_backward(k, device):
    x, weight, _ = draw(device, 1, 4, 1)
    state = torch.zeros(1, 4, 3, device=device)
    scaled = state * torch.ones((), device=device, requires_grad=True)
    out = k.causal_conv1d_update(x, state, weight.requires_grad_())
    assert torch.equal(state[..., 2:], x) and not state.requires_grad
    with pytest.raises(NotImplementedError, match="no gradient"):
        out.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scaled.sum().backward()


BEHAVIOURS = [
    *((means_conv1d, *sizes) for sizes in ((4, 1, 2), (1, 1, 3), (4, 1, 0))),
    (packs, 5),
    (streams, 0, 8, 6, torch.bfloat16),
    (streams, 1, 5, 4, torch.float32),
    (skips_slots,),
    (carries_in_place,),
    (compiles,),
    (update_refuses_only_backward,),
]
LARGER = [
    *((means_conv1d, *sizes) for sizes in ((3, 2, 2), (8, 3, 90))),
    (packs, 20011),
    *((streams, seed, 1531, 70, torch.float32) for seed in range(6)),
]


def name(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])


@pytest.mark.on_device
@pytest.mark.parametrize("case", BEHAVIOURS, ids=name)
def test_the_kernels(k, device, case):
    case[0](k, device, *case[1:])


@pytest.mark.parametrize("case", BEHAVIOURS + LARGER, ids=name)
def test_plain_pytorch(cpu, case):
    with cpu.record_launches() as launches:
        case[0](cpu, CPU, *case[1:])
    assert launches == []


def test_plain_bits_do_not_follow_the_threads(cpu):
    x, weight, bias = draw(CPU, 1, 1531, 300)
    outs, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            outs.append(cpu.causal_conv1d_fn(x, weight, bias, activation="silu"))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*outs)


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("pieces", "form", "packed"), [((260, 4, 8), BACKWARD_VECTOR, False), ((6, 3, 3), "strided", True)]
)
@pytest.mark.slow
def test_a_mask_and_a_gradient_in_pieces_give_the_bits_of_the_plain_steps(k, device, pieces, form, packed):
    passes, length = importlib.import_module(f"{k.__name__}.conv.passes"), 3000 if device.type == "cuda" else 34
    x, weight, bias = leaves = [t.requires_grad_() for t in draw(device, 1, sum(pieces), length, dtype=torch.bfloat16)]
    token = torch.arange(length, device=device)[None]
    mask, labels = token % 41 != 6, token // 23 if packed else None
    wanted = k.causal_conv1d_fn(x, weight, bias, labels, activation="silu").mT.masked_fill(~mask[..., None], 0)
    d_out, call = torch.randn_like(wanted), passes.Call(x.mT, weight, bias, labels, None, True)
    with k.record_launches() as launches:
        assert torch.equal(passes.forward(call, mask)[0], wanted)
        dx, *others, _ = passes.backward(call, [part.contiguous() for part in d_out.split(pieces, 2)], None, mask=mask)
    assert f"conv.backward.{form}.bf16" in [launch.route for launch in launches]
    for found, expected in zip((dx.mT, *others), torch.autograd.grad(wanted, leaves, d_out), strict=True):
        assert torch.equal(found, expected)


@pytest.mark.on_device
def test_routes_follow_layout_and_width(k, device):
    x, weight, bias = draw(device, 1, 8, 20, dtype=torch.bfloat16)
    state = torch.zeros(1, 3, 8, dtype=x.dtype, device=device).mT

    def routes(function, *arguments):
        return [choice.route.removeprefix("conv.") for choice in k.explain(function, *arguments)]

    assert routes(k.causal_conv1d_fn, x.contiguous(), weight) == ["forward.strided.bf16"]
    assert routes(k.causal_conv1d_fn, x, weight.repeat(1, 2)) == ["forward.wide"]
    assert routes(k.causal_conv1d_update, x[..., 0], state.float(), weight) == ["update.wide"]
    assert routes(k.causal_conv1d_update, x, state, weight) == ["update.vector.bf16", f"forward.{FORWARD_VECTOR}.bf16"]
    assert not state.any()
    training = routes(k.causal_conv1d_fn, x, weight, bias.requires_grad_())
    assert training == [f"forward.{FORWARD_VECTOR}.bf16", f"backward.{BACKWARD_VECTOR}.bf16", "finish"]


@pytest.mark.on_device
def test_there_is_no_second_derivative(k, device):
    x, weight, _ = draw(device, 1, 4, 2)
    out = k.causal_conv1d_fn(x.requires_grad_(), weight, activation="silu")
    (dx,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dx.sum().backward()


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(6, 5)}, r"x has shape \(6, 5\)"),
        ({"x": torch.zeros(2, 6, 5).double()}, "x is torch.float64"),
        ({"x": torch.zeros(1).expand(2, 6, 2**30)}, "split it"),
        ({"weight": torch.zeros(6, 1, 4)}, "squeeze"),
        ({"weight": torch.zeros(5, 4)}, "second axis"),
        ({"weight": torch.zeros(6, 9)}, "width 9"),
        ({"weight": torch.zeros(6, 4, device="meta")}, "weight is on meta"),
        ({"bias": torch.zeros(5)}, "bias has shape"),
        ({"seq_idx": torch.zeros(2, 5)}, "seq_idx is torch.float32"),
        ({"seq_idx": integers(1, 5)}, "seq_idx has shape"),
        ({"initial_states": torch.zeros(2, 6, 3), "dilation": 2}, r"initial_states .* \(2, 6, 6\)"),
        ({"final_states_out": torch.zeros(6, 3).expand(2, 6, 3), "return_final_states": True}, "share memory"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"dilation": 0}, "dilation is 0"),
    ],
)
def test_a_bad_convolution_is_refused(cpu, changes, message):
    with pytest.raises(ValueError, match=message):
        cpu.causal_conv1d_fn(**{"x": torch.zeros(2, 6, 5), "weight": torch.zeros(6, 4), **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(6)}, "x has shape"),
        ({"conv_state": torch.zeros(2, 6, 2)}, "at least width - 1 = 3"),
        ({"conv_state": torch.zeros(3, 6, 3)}, "conv_state_indices"),
        ({"conv_state": torch.zeros(6, 3).expand(2, 6, 3)}, "share memory"),
        ({"conv_state_indices": integers(3)}, "conv_state_indices has shape"),
        ({"cache_seqlens": torch.zeros(2)}, "cache_seqlens is torch.float32"),
        ({"cu_seqlens": integers(3)}, r"\(1, dim, tokens\)"),
        ({"cu_seqlens": integers(0)}, r"sequences \+ 1"),
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(cpu, changes, message):
    arguments = {"x": torch.ones(2, 6), "conv_state": torch.zeros(2, 6, 3), "weight": torch.ones(6, 4), **changes}
    with pytest.raises(ValueError, match=message):
        cpu.causal_conv1d_update(**arguments)
    assert not arguments["conv_state"].any()
