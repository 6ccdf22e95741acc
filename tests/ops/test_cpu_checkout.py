"""The package as a checkout or a wheel has it: with a route table, and plain PyTorch for CPU tensors."""

import importlib.util
import sys
from functools import partial

import pytest
import torch

from tests.support.paths import ROOT
from tests.support.public_calls import calls

PACKAGE = ROOT / "torch-ext" / "ssd_kernels"


@pytest.fixture(scope="module")
def checkout():
    spec = importlib.util.spec_from_file_location("ssd_kernels_checkout", PACKAGE / "__init__.py")
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        spec.loader.exec_module(package)
    return package


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


def scan(k):
    x, *others = ones((1, 2, 1, 4), (1, 2, 1), 1, (1, 2, 1, 4), (1, 2, 1, 4))
    return k.mamba_chunk_scan_combined(x.requires_grad_(), *others, 64)


def grouped(k):
    a, b = ones((2, 4), (1, 4, 4))
    return k.grouped_gemm(a, b.requires_grad_(), torch.tensor([2])).sum().backward()


def stream(k):
    cache = k.StreamCache(1, 1, 4, 1, 4, dtype=torch.float32, device="cpu")
    return cache.scan(*ones((1, 2, 1, 4), (1, 2, 1), 1, (1, 2, 1, 4), (1, 2, 1, 4)), [0])


def public(name, k):
    function, given = calls(k, "cpu")[name]
    return function(**given)


CALLS = {
    "scan": scan,
    "scan_backward": lambda k: scan(k).sum().backward(),
    "stream": stream,
    "gemm": lambda k: k.linear(*ones((2, 4), (3, 4))),
    "gemm_backward": grouped,
    "rowwise": lambda k: k.softmax(torch.ones(2, 4)),
    "rowwise_backward": lambda k: k.softmax(torch.ones(2, 4, requires_grad=True)).sum().backward(),
    "conv": lambda k: k.causal_conv1d_fn(*ones((1, 4, 2), (4, 2))),
    "conv_update": lambda k: k.causal_conv1d_update(*ones((1, 4), (1, 4, 1), (4, 2))),
    "norm": lambda k: k.rmsnorm_fn(*ones((2, 4), 4, 4)),
    "state_update": lambda k: k.selective_state_update(*ones((1, 2, 4), (1, 2), (1, 2), (2, 4), (1, 4), (1, 4))),
}
CALLS["attention"] = lambda k: k.attention(*[torch.ones(1, 2, 1, 4, requires_grad=True)] * 3)
CALLS["attention_backward"] = lambda k: CALLS["attention"](k).sum().backward()
CALLS["conv2d"] = CALLS["conv2d_backward"] = partial(public, "conv2d")
CALLS.update(conv_backward=CALLS["conv"], norm_backward=CALLS["norm"])
CALLS["residual_norm"] = CALLS["residual_norm_backward"] = lambda k: k.rms_norm_fn(*ones((2, 4), 4, 4, (2, 4)))
CALLS["varlen_states"] = CALLS["varlen_states_backward"] = lambda k: k.causal_conv1d_varlen_states(
    torch.ones(2, 4), torch.tensor([0, 2]), 3
)
CALLS.update({name: partial(public, name) for name in ("paged_conv", "paged_decode", "paged_prefill")})
CALLS.update({name: partial(public, name) for name in ("quantize", "quantized_rmsnorm", "scaled_gemm")})


def a_route_of(k, operation):
    """One that serves no other operation, if there is one."""
    own = {route["name"]: [slot.startswith(f"{operation}.") for slot in route["slots"]] for route in k.routes()}
    return max(own, key=lambda name: (all(own[name]), any(own[name])))


def test_every_operation_is_tried(checkout):
    assert {slot.partition(".")[0] for route in checkout.routes() for slot in route["slots"]} == set(CALLS)


@pytest.mark.parametrize("operation", CALLS)
def test_a_forced_route_refuses_cpu_tensors_in_its_own_operation_alone(checkout, operation):
    name = a_route_of(checkout, operation)
    CALLS[operation](checkout)
    with checkout.force_route(name):
        with pytest.raises(ValueError, match=f"the forced route {name} cannot serve this call: .* on the CPU"):
            CALLS[operation](checkout)
        CALLS["norm" if operation == "gemm" else "gemm"](checkout)


@pytest.mark.parametrize("operation", ("gemm", "conv", "conv_update", "norm", "state_update"))
def test_a_graph_that_was_compiled_whole_notices_a_forced_route(checkout, operation):
    name, compiled = a_route_of(checkout, operation), torch.compile(CALLS[operation], fullgraph=True, backend="eager")
    expected = CALLS[operation](checkout)
    assert torch.equal(compiled(checkout), expected)
    # The compiler wraps an error that it meets while tracing. A graph that raises in `no_grad` never leaves it.
    with (
        torch.enable_grad(),
        checkout.force_route(name),
        pytest.raises((ValueError, RuntimeError), match="forced route"),
    ):
        compiled(checkout)
    with checkout.force_route(a_route_of(checkout, "stream")):
        assert torch.equal(compiled(checkout), expected)
