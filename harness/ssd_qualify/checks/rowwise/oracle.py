"""The row-wise functions in float64, and how far float32 arithmetic may stray from each result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ..subject import with_gradients
from ..trial import Tensors

U = 2.0**-24
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda u: functional.relu(u).square(),
    "sigmoid": torch.sigmoid,
}
Expectations = tuple[Tensors, Tensors]  # each result, and its error before the last rounding


def differentiated(function: Callable[..., torch.Tensor], given: Tensors) -> Tensors:
    """`out`, and if `given` has "dy", the gradient of each of its other floating-point tensors."""
    leaves = {name: t.detach().requires_grad_("dy" in given) for name, t in given.items() if t.is_floating_point()}
    incoming = {"out": leaves.pop("dy").detach()} if "dy" in given else {}
    indices = {name: tensor for name, tensor in given.items() if not tensor.is_floating_point()}
    return with_gradients({"out": function(**leaves, **indices)}, leaves, incoming)


def _depth(width: int) -> float:
    """The additions that a term of a row's sum goes through, at most."""
    return 16 + width / 1024


def activation(given: Tensors, name: str) -> Expectations:
    """A step between 0 and 1 has an absolute error of a few U, which each factor of x magnifies."""
    exact = differentiated(lambda x, value=1.0: ACTIVATIONS[name](x) * value, given)
    x, value, dy = (given[key].abs() if key in given else given["x"].new_ones(()) for key in ("x", "value", "dy"))
    of_f = 8 * U * x ** {"sigmoid": 0, "relu2": 2}.get(name, 1)
    of_slope = 16 * U * (1 + x + (x**3 / 4 if name == "gelu_tanh" else 0))
    return exact, {"out": of_f * value, "dx": of_slope * value * dy, "dvalue": of_f * dy}


def total(given: Tensors, is_mean: bool) -> Expectations:
    function = (lambda x: x.mean(-1)) if is_mean else (lambda x: x.sum(-1))
    sizes = differentiated(function, {name: tensor.abs() for name, tensor in given.items()})
    depth = _depth(given["x"].shape[-1])
    return differentiated(function, given), {name: (depth if name == "out" else 3) * U * t for name, t in sizes.items()}


def softmax(given: Tensors, kind: str, temperature: float) -> Expectations:
    """exp(s) inherits the rounding of s, and the total that of its terms, additions and rescalings."""

    def function(x: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        rows = torch.softmax(x / temperature, -1) if kind == "softmax" else torch.log_softmax(x / temperature, -1)
        return rows if tokens is None else torch.where(tokens < 0, 0.0, at(rows, tokens))

    def at(rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return rows.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]

    s = (given["x"] - given["x"].amax(1, keepdim=True)) / temperature
    p, relative = s.softmax(1), U * (4 * s.abs().nan_to_num(posinf=0) + 4 * _depth(s.shape[1]) + 32)
    of_p, dy = p * relative + 2.0**-125, given["dy"].abs() if "dy" in given else s.new_zeros(len(s), 1)
    if kind == "softmax":
        mean = (p * dy).sum(1, keepdim=True)
        errors = of_p, of_p * (dy + mean) + 2 * p * (of_p * dy).sum(1, keepdim=True)
    elif kind == "log_softmax":
        errors = relative, 4 * U * dy + 2 * of_p * dy.sum(1, keepdim=True)
    else:
        is_chosen = torch.arange(s.shape[1], device=s.device) == given["tokens"][:, None]
        errors = at(relative, given["tokens"]), dy.view(-1, 1) * (4 * U * is_chosen + of_p)
    return differentiated(function, given), {"out": errors[0], "dx": errors[1] / temperature}


def combination(given: Tensors) -> Expectations:
    def function(outputs: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor | float = 1.0) -> torch.Tensor:
        return (outputs[rows.clamp(min=0).long()] * (weights * (rows >= 0))[..., None]).sum(1)

    rows, outputs = given["rows"], given["outputs"]
    sizes = differentiated(function, {name: t.abs() if t.is_floating_point() else t for name, t in given.items()})
    uses = outputs.new_ones(len(outputs) + 1).index_add_(0, rows.flatten() + 1, outputs.new_ones(rows.numel()))
    depths: dict[str, Any] = {
        "out": rows.shape[1] + 1,
        "doutputs": uses[1:, None],
        "dweights": _depth(outputs.shape[1]),
    }
    return differentiated(function, given), {name: depths[name] * U * size for name, size in sizes.items()}
