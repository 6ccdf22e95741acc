"""What one declaration gives an operation, and what the declarations must keep from the release."""

import pickle

import pytest
import torch

from tests.support.paths import TESTS
from tests.support.public_calls import OPERATIONS, calls

RELEASED = (TESTS / "data" / "operator_schemas.txt").read_text().splitlines()


def test_every_released_operator_keeps_its_schema(cpu):
    declared = {str(each.operator._schema).partition("::")[2] for each in cpu.runtime.operation.OPERATIONS.values()}
    assert len(RELEASED) == 13 and declared >= set(RELEASED)


class Operators(torch.utils._python_dispatch.TorchDispatchMode):
    """Collects the arguments with which the bundle's operators are called."""

    def __init__(self, k):
        super().__init__()
        self.operations, self.seen = k.runtime.operation.OPERATIONS, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator._schema.name in self.operations:
            self.seen.append((self.operations[operator._schema.name], args, result))
        return result


@pytest.mark.on_device
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_fake_has_the_form_of_the_results_and_a_call_survives_flattening(k, device, name):
    function, given = calls(k, device)[name]
    first = next(iter(given.values()))
    trains = name in ("scan", "mixer", "conv", "layernorm", "linear", "residual_norm", "varlen_states", "attention")
    trains |= name == "conv2d"
    first.requires_grad_(trains)
    with Operators(k) as operators:
        results = function(**given)
        if trains:
            (results[0] if isinstance(results, tuple) else results).sum().backward()
    assert len(operators.seen) >= 1 + trains
    for operation, arguments, result in operators.seen:
        call, *leading = operation.signature.gather(arguments)
        assert all(a is b for a, b in zip(operation.signature.flatten(call, leading), arguments, strict=True))
        forms = [
            [(each.shape, each.dtype, each.is_contiguous()) for each in (found if isinstance(found, list) else [found])]
            for found in (operation.fake(call, *leading), call.out if result is None else result)
        ]
        assert forms[0] == forms[1], operation.name


def test_stock_takes_its_arguments_by_position_too(cpu):
    a = torch.ones(2, 2)
    with cpu.override_route("gemm.product", lambda stock, **call: 2 * stock(*call.values())):
        assert torch.equal(cpu.gemm(a, a), 4 * a)


@pytest.mark.on_device
def test_a_tensor_that_is_given_twice_is_planned_once_and_hides_no_other(k, device):
    a, cache = torch.ones(24, 24, device=device), k.runtime.plan_cache._known
    k.gemm(a, a)
    plans = sum(map(len, cache.values()))
    k.gemm(a, a)
    assert sum(map(len, cache.values())) == plans > 0
    with pytest.raises(ValueError, match=r"^b is torch\.float16"):
        k.gemm(a, a.half())


@pytest.mark.parametrize("name", ["_blank", "switch", "switch_back"])
def test_a_pickle_finds_switching_under_its_released_name(cpu, name):
    found = pickle.loads(f"c{cpu.__name__}.switching\n{name}\n.".encode())
    assert found is getattr(cpu.integrations.transformers, name)
