"""The row-wise functions: their edges and refusals. The harness holds the kernels to float64, and here the CPU path."""

import math

import pytest
import torch

from ssd_qualify.checks import Case
from ssd_qualify.checks.gemm_backward.subject import RandomGroups
from ssd_qualify.checks.public import promises
from ssd_qualify.checks.rowwise.random_calls import RandomRowwise
from ssd_qualify.checks.rowwise.subject import Rowwise
from ssd_qualify.checks.trial import Failure, Trial
from tests.support.gemm_cases import assert_same_bits, normal

CPU = torch.device("cpu")


def new_trial(bundle):
    return Trial(bundle, Case("case", None, "rowwise.public", {}), CPU)


@pytest.mark.parametrize("dtype", ("fp32", "bf16", "fp16"))
def test_the_cpu_path_is_accurate_and_keeps_its_bits(cpu, dtype):
    seeds = [*(f"tiny-{index}" for index in range(40)), *(f"usual-{index}" for index in range(12))]
    promises.eager(RandomRowwise, new_trial(cpu), "rowwise_backward", {"dtype": dtype}, seeds)


def test_the_cpu_has_accurate_gradients_of_grouped_weights(cpu):
    promises.eager(RandomGroups, new_trial(cpu), "gemm_backward", {"dtype": "bf16"}, [f"tiny-{n}" for n in range(12)])


def test_compiled_calls_have_eagers_bits(cpu):
    seeds = [f"tiny-{index}" for index in range(8)]
    promises.compiled(RandomRowwise, new_trial(cpu), "rowwise_backward", {"dtype": "bf16"}, seeds, "aot_eager")


@pytest.mark.parametrize(
    "function",
    ("gated_activation", "row_sum", "row_mean", "softmax", "log_softmax", "token_logprobs", "combine_experts"),
)
def test_the_harness_sees_an_error_of_one_in_ten_thousand(cpu, function):
    spec = {"function": function, "dtype": "fp32", "backward": True, "rows": 4, "width": 40, "other": "fp32"}
    results = Rowwise.draw(new_trial(cpu), spec).invoke()
    for name, tensor in results.items():
        call = Rowwise.draw(new_trial(cpu), spec)
        call.judge({**results, name: tensor * 1.0001})
        with pytest.raises(Failure, match=f"{name} is outside"):
            call.trial.settle()


def logprobs_agree(k, device):
    logits, tokens = normal(1, 2, 3, 601, device=device).bfloat16(), torch.tensor([[0, 600, 7]] * 2, device=device)
    found = k.token_logprobs(logits, tokens, temperature=0.7)
    assert_same_bits(k.token_logprobs(logits.float(), tokens.int(), temperature=0.7), found)
    rows = k.log_softmax(logits, temperature=0.7, dtype=torch.float32)
    assert_same_bits(rows.gather(2, tokens[..., None])[..., 0], found)


def stray_indices(k, device):
    logits = torch.zeros(3, 4, device=device, requires_grad=True)
    found = k.token_logprobs(logits, torch.tensor([-100, 4, 1], device=device))
    found.sum().backward()
    assert found[0] == 0 and found[1].isnan() and found[2].item() == pytest.approx(-math.log(4))
    assert not logits.grad[0].any() and logits.grad[1].isnan().all()
    assert logits.grad[2].tolist() == pytest.approx([-0.25, 0.75, -0.25, -0.25])

    outputs = torch.tensor([[1.0], [math.nan], [4.0]], device=device, requires_grad=True)
    weights = torch.tensor([[2, math.nan], [3, 5], [1, 1]], device=device, requires_grad=True)
    found = k.combine_experts(outputs, torch.tensor([[0, -1], [2, 0], [2**40, -5]], device=device), weights)
    found.sum().backward()
    assert found[:2].tolist() == [[2], [17]] and found[2].isnan()
    assert outputs.grad.tolist() == [[7], [0], [3]] and weights.grad.tolist() == [[1, 0], [4, 1], [0, 0]]


def order_of_experts(k, device):
    outputs, rows = torch.tensor([[2.0**25], [1], [-(2.0**25)]], device=device), torch.tensor([[0, 1, 2], [0, 2, 1]])
    assert k.combine_experts(outputs, rows.to(device)).tolist() == [[0], [1]]


def unusual_rows(k, device):
    x = torch.tensor(
        [[0, -math.inf], [-math.inf, -math.inf], [math.inf, 0], [math.nan, 0], [3e38, -3e38]], device=device
    )
    torch.testing.assert_close(k.softmax(x), x.softmax(1), equal_nan=True)
    torch.testing.assert_close(k.log_softmax(x), x.log_softmax(1), equal_nan=True)
    for activation in ("silu", "gelu", "gelu_tanh", "relu", "sigmoid"):
        u = torch.tensor([-1e30, 1e30, math.nan], device=device, requires_grad=True)
        found = k.gated_activation(u, activation=activation)
        found.sum().backward()
        assert found[0] == 0 and found[1] == (1 if activation == "sigmoid" else u[1]) and found[2].isnan()
        assert u.grad[:2].tolist() == [0, activation != "sigmoid"], activation


def empty_tensors(k, device):
    for shape in ((0, 3), (2, 0), (2, 0, 3)):
        x = torch.ones(shape, device=device, requires_grad=True)
        for ours, torchs in ((k.row_sum, torch.sum), (k.row_mean, torch.mean), (k.softmax, torch.softmax)):
            torch.testing.assert_close(ours(x), torchs(x, -1), equal_nan=True)
            assert torch.autograd.grad(ours(x).sum(), x)[0].shape == shape
        assert torch.autograd.grad(k.gated_activation(x, x).sum(), x)[0].shape == shape
    for count, tokens, ranks in ((0, 2, 1), (3, 0, 2), (3, 2, 0)):
        outputs = torch.ones(count, 5, device=device, requires_grad=True)
        found = k.combine_experts(outputs, torch.full((tokens, ranks), -1, device=device))
        assert found.shape == (tokens, 5) and not found.any() and not torch.autograd.grad(found.sum(), outputs)[0].any()
    assert k.row_sum(torch.ones(3, device=device)).shape == ()


EDGES = (logprobs_agree, stray_indices, order_of_experts, unusual_rows, empty_tensors)


@pytest.mark.on_device
@pytest.mark.parametrize("check", EDGES)
def test_edges_in_the_kernels(k, device, check):
    check(k, device)


@pytest.mark.parametrize("check", EDGES)
def test_edges_on_a_cpu(cpu, check):
    check(cpu, CPU)


@pytest.mark.gpu
def test_log_probabilities_copy_no_logits(k, device):
    logits = torch.randn(512, 50277, dtype=torch.bfloat16, device=device, requires_grad=True)
    tokens, before = torch.zeros(512, dtype=torch.long, device=device), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    k.token_logprobs(logits, tokens).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes  # the gradient


REFUSALS = {
    "^value has shape": lambda k, x, rows: k.gated_activation(x, x[:1]),
    "^value is torch.float16": lambda k, x, rows: k.gated_activation(x, x.half()),
    "^activation is 'tanh'": lambda k, x, rows: k.gated_activation(x, x, "tanh"),
    r"^x has shape \(\)": lambda k, x, rows: k.row_sum(x[0, 0]),
    "^x is torch.float64": lambda k, x, rows: k.row_mean(x.double()),
    "at most 1073741824 wide": lambda k, x, rows: k.row_sum(x[0, :1].expand(2**30 + 1)),
    "^dtype is torch.int32": lambda k, x, rows: k.softmax(x, dtype=torch.int32),
    "^temperature is 0": lambda k, x, rows: k.softmax(x, temperature=0),
    "^temperature is nan": lambda k, x, rows: k.token_logprobs(x, rows[:, 0], temperature=math.nan),
    "^tokens has shape": lambda k, x, rows: k.token_logprobs(x, rows),
    "^tokens is torch.float32": lambda k, x, rows: k.token_logprobs(x, x[:, 0]),
    "must not be empty": lambda k, x, rows: k.token_logprobs(x[:, :0], rows[:, 0]),
    "^outputs has shape": lambda k, x, rows: k.combine_experts(x[None], rows),
    "^rows has no axes": lambda k, x, rows: k.combine_experts(x, rows[0, 0]),
    "^weights has shape": lambda k, x, rows: k.combine_experts(x, rows, x),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_named(cpu, message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message](cpu, torch.ones(2, 4), torch.zeros(2, 1, dtype=torch.long))
