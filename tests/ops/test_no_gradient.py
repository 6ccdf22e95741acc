"""A gradient is given or refused, and never dropped, whatever observes the call."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from tests.support.public_calls import calls

on_device = pytest.mark.on_device
STATES = {"state_update": "state", "conv_update": "conv_state"}


def under_a_mode(function, *example):
    def observed(*inputs):
        with FlopCounterMode(display=False):
            return function(*inputs)

    return observed


def compiled(function, *example, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


WAYS = {
    "eager": lambda function, *example: function,
    "mode": under_a_mode,
    "dynamo": lambda function, *example: compiled(function, backend="eager"),
    "compiled": compiled,
    "replayed": lambda function, *example: make_fx(function)(*example),  # traced with no need of a gradient
}


def update_of(k, device, name, way):
    """A function of x and the state that returns x + out and an unrelated 2·x, and its two inputs."""
    function, given = calls(k, device)[name]
    x, state = given.pop("x"), given.pop(STATES[name])

    def step(x, state):
        return x + function(x=x, **{STATES[name]: state}, **given), 2 * x

    step(x, state.clone())  # a call that is remembered must not hide the next from an observer
    return WAYS[way](step, x, state.clone()), x, state


@on_device
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", STATES)
def test_an_update_works_and_refuses_a_backward_pass_through_its_result_or_its_state(k, device, name, way):
    step, x, state = update_of(k, device, name, way)
    after = state.clone()
    expected, _ = update_of(k, device, name, "eager")[0](x, after)
    for through in ("out", "state", "neither"):
        leaf, own = x.clone().requires_grad_(), state.clone()
        out, unrelated = step(leaf, own)
        assert torch.equal(out, expected) and torch.equal(own, after)
        if through == "neither":
            assert torch.equal(torch.autograd.grad(unrelated.sum(), leaf)[0], torch.full_like(x, 2))
            continue
        with pytest.raises(NotImplementedError, match="has no gradient"):
            torch.autograd.grad((out if through == "out" else own).sum() + leaf.sum(), leaf)


@on_device
@pytest.mark.parametrize("way", ("eager", "mode", "compiled"))
@pytest.mark.parametrize("name", STATES)
def test_a_states_own_history_does_not_pass_an_update(k, device, name, way):
    step, x, state = update_of(k, device, name, way)
    weight = torch.ones((), device=device, requires_grad=True)
    earlier = (weight * state).sum()
    step(x, state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()
    pool = weight * torch.stack((state, state))
    step(x, pool[1])
    with pytest.raises(NotImplementedError, match="has no gradient"):
        pool.sum().backward()


@on_device
@pytest.mark.parametrize("way", ("eager", "compiled"))
@pytest.mark.parametrize("name", STATES)
def test_a_write_that_autograd_cannot_record_is_done_with_a_warning(k, device, name, way):
    step, x, state = update_of(k, device, name, way)
    after = state.clone()
    step(x, after)
    leaf, view = state.clone().requires_grad_(), torch.stack((state, state)).unbind()[1]
    for own in (leaf, view) if way == "eager" else (leaf,):  # a compiled graph refuses the view, as it does for add_
        with pytest.warns(UserWarning, match="cannot record the write"):
            out, _ = step(x.clone().requires_grad_(), own)
        assert torch.equal(own, after)
        with pytest.raises(NotImplementedError, match="has no gradient"):
            out.sum().backward()


@on_device
@pytest.mark.parametrize("name", STATES)
def test_explain_passes_an_update_that_requires_a_gradient(k, device, name):
    function, given = calls(k, device)[name]
    given["x"].requires_grad_()
    assert len(k.explain(function, **given)) == 1 and not given[STATES[name]].requires_grad


@on_device
@pytest.mark.parametrize("name", (*STATES, "cache.scan", "cache.conv", "gemm_into"))
def test_a_transform_is_refused(k, device, name):
    function, given = calls(k, device)[name]
    first = "a" if name == "gemm_into" else "x"
    x = given.pop(first)

    def total(x):
        own = {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in given.items()}
        return x.sum() + function(**{first: x * 1}, **own).sum()

    def inside_another(x):
        return torch.func.grad(lambda scale: scale * total(x))(x.new_ones(()))

    for transformed in (
        lambda: torch.func.grad(total)(x),
        lambda: torch.func.grad(inside_another)(x),
        lambda: torch.func.jvp(total, (x,), (x,)),
        lambda: torch.vmap(total)(x[None].requires_grad_()).sum().backward(),
    ):
        with pytest.raises((RuntimeError, ValueError)):
            transformed()


@on_device
@pytest.mark.parametrize(("name", "argument"), (("cache.scan", "x"), ("gemm_into", "a")))
def test_a_traced_graph_refuses_what_the_function_refuses(k, device, name, argument):
    function, given = calls(k, device)[name]
    graph = make_fx(lambda tensor: function(**{**given, argument: tensor}))(given[argument])
    with pytest.raises(ValueError, match="requires a gradient"):
        graph(given[argument].requires_grad_()).sum().backward()


@on_device
@pytest.mark.parametrize("name", ("scan", "conv", "rmsnorm", "linear", *STATES))
def test_a_traced_graph_refuses_a_tangent(k, device, name):
    function, given = calls(k, device)[name]
    graph = make_fx(lambda x: function(**{**given, "x": x}))(given["x"])
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        graph(forward_ad.make_dual(given["x"], given["x"].clone()))


def test_a_caches_state_refuses_a_backward_pass(cpu):
    function, given = calls(cpu, "cpu")["cache.state"]
    total = function(**{**given, "A": given["A"].requires_grad_()}).sum() + given["A"].sum()
    with pytest.raises(NotImplementedError, match="has no gradient"):
        total.backward()


def test_a_limit_that_requires_a_gradient_is_refused(cpu):
    function, given = calls(cpu, "cpu")["scan"]
    for grad in (False, True):
        refusal = pytest.raises(ValueError, match=r"^dt_limit") if grad else contextlib.nullcontext()
        with refusal:
            function(**{**given, "dt_limit": (0.0, torch.ones((), requires_grad=grad))})


def test_the_context_parallel_scan_refuses_a_second_derivative(cpu):
    given = calls(cpu, "cpu")["scan"][1]
    x, others = given["x"].requires_grad_(), [given[name] for name in ("dt", "A", "B", "C")]
    dt = others[0].requires_grad_()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        (d_dt,) = torch.autograd.grad(cpu.context_parallel_scan(x, *others, 64).sum(), dt, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(d_dt.sum() + x.sum(), x)
    finally:
        torch.distributed.destroy_process_group()
