"""A bad convolution is refused by name, before any launch."""

import pytest
import torch


def ones(*shape, dtype=torch.bfloat16):
    """It takes no memory."""
    return torch.ones((), dtype=dtype).expand(shape)


BAD = {
    r"input has shape \(6, 5\)": {"input": ones(6, 5)},
    "input is torch.float64": {"input": ones(2, 6, 5, 5, dtype=torch.float64)},
    "input has 4 channels": {"input": ones(2, 4, 5, 5)},
    "input has an empty axis": {"input": ones(2, 6, 0, 5), "padding": 2},
    "input has a side of 16777218": {"input": ones(1, 6, 3, 2**24), "padding": 1},
    "input or its result has 2147483648 pixels": {"input": ones(2**11, 6, 2**10, 2**10)},
    r"input or its result has \d+ pixels": {"padding": 2**15},
    r"weight has shape \(4, 3, 3\)": {"weight": ones(4, 3, 3)},
    "weight is torch.float16": {"weight": ones(4, 3, 3, 3, dtype=torch.float16)},
    "weight is on meta": {"weight": ones(4, 3, 3, 3).to("meta")},
    "weight has an empty axis": {"weight": ones(4, 3, 0, 3)},
    r"weight has a \(3, 3\) kernel": {"dilation": (1, 3)},
    r"weight has \d+ elements": {"weight": ones(2**26, 3, 3, 3), "bias": None},
    r"bias has shape \(2,\)": {"bias": ones(2)},
    "bias is torch.float32": {"bias": ones(4, dtype=torch.float32)},
    "groups is 0": {"groups": 0},
    "groups is 3, but must divide": {"groups": 3},
    r"stride is \(1, 8192\), but times": {"stride": (1, 8192), "dilation": (1, 4096), "padding": 4096},
    "stride is 0": {"stride": 0},
    r"stride is \(1, 1, 1\)": {"stride": (1, 1, 1)},
    r"stride is \(1, 2\), but must be 1": {"stride": (1, 2), "padding": "same"},
    r"padding is \(0, -1\)": {"padding": (0, -1)},
    "padding is 'full'": {"padding": "full"},
    "dilation is 1.0": {"dilation": 1.0},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_call_is_named_even_after_a_good_one(k, driver, message):
    good = {"input": ones(2, 6, 5, 5), "weight": ones(4, 3, 3, 3), "bias": ones(4), "groups": 2}
    k.conv2d(**good)
    with k.record_launches() as launches, pytest.raises(ValueError, match=f"^{message}"):
        k.conv2d(**good | BAD[message])
    assert launches == []


def test_a_second_derivative_is_refused(cpu):
    x = torch.ones(1, 2, 3, 3, requires_grad=True)
    (dx,) = torch.autograd.grad(cpu.conv2d(x, torch.ones(2, 2, 2, 2)).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="conv2d has no second derivative"):
        dx.sum().backward()
