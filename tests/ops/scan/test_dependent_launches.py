"""A dependent launch may overlap the kernel before it, so nothing may be allocated or copied between the two."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.scan_cases import inputs

WRITERS = {"empty", "contiguous", "clone", "copy_", "fill_", "zero_", "to", "float", "__setitem__"}


class Writes(TorchFunctionMode):
    """Notes how many launches came before each torch call that makes or fills a tensor."""

    def __init__(self, launches):
        super().__init__()
        self.launches, self.after = launches, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_unchanged = function.__name__ in ("contiguous", "to", "float") and result is args[0]
        if function.__name__ in WRITERS and not is_unchanged:
            self.after.add(len(self.launches))
        return result


@pytest.mark.parametrize("dtype", (torch.bfloat16, torch.float16))
@pytest.mark.parametrize(("headdim", "dstate"), ((64, 128), (20, 13)))
def test_a_dependent_launch_directly_follows_its_partner(k, driver, dtype, headdim, dstate):
    given = inputs(
        torch.device("cpu"), batch=2, length=300, heads=4, headdim=headdim, groups=2, dstate=dstate, dtype=dtype
    )
    strided = given["initial_states"].mT.contiguous().mT
    call = k.scan.call.Call(
        *(given[name] for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias")), strided, None, None,
        True, 0.0, float("inf"), True, None,
    )  # fmt: skip
    count = driver.variable("dependent_count")
    count.value = 0
    with k.record_launches() as launches, Writes(launches) as writes:
        k.scan.backward.backward(call, given["x"], strided.float())

    steps = [launch.route.split(".")[1] for launch in launches]
    assert count.value == 4 and writes.after
    for partner, dependent in (("reverse", "states"), ("pairs", "projections")):
        place = steps.index(dependent)
        assert steps[place - 1] == partner and place not in writes.after
