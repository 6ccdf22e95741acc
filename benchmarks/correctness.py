"""Holds a timed call to float64: one scan, forward or with its gradients, or the start of a layer's last row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ssd_qualify.checks.scan.oracle import evaluate
from ssd_qualify.checks.scan.spec import DIFFERENTIABLE, PER_TOKEN, Spec

from .workloads import Inputs, Scan

Results = dict[str, torch.Tensor]
TOLERANCE = 3e-2  # this tells a wrong result from a rounded one; benchmarks.accuracy measures the rounding


def step(scan: Callable[..., Any], inputs: Inputs, chunk_size: int, upstream: torch.Tensor | None) -> Results:
    """The output, and given its gradient `upstream`, the inputs' gradients under names such as "dx"."""
    if upstream is None:
        return {"out": scan(**inputs, chunk_size=chunk_size)}
    # New leaves each time: autograd ties a leaf to the stream of its first use, which would break a capture.
    leaves = {name: inputs[name].detach().requires_grad_() for name in DIFFERENTIABLE if name in inputs}
    out = scan(**{**inputs, **leaves}, chunk_size=chunk_size)
    gradients = torch.autograd.grad(out, list(leaves.values()), upstream)
    return {"out": out.detach(), **{f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}}


def upstream_for(inputs: Inputs, seed: int = 0) -> torch.Tensor:
    x = inputs["x"]
    generator = torch.Generator(x.device).manual_seed(seed + 1000)
    return torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype)


def exact(workload: Scan, inputs: Inputs, upstream: torch.Tensor | None) -> Results:
    batch, length, heads, headdim = inputs["x"].shape
    groups, dstate = inputs["B"].shape[2:]
    labels = [list(enumerate(workload.packed))] if workload.packed else None
    initial = "row" if workload.gated else None
    spec = Spec(
        workload.dtype, length, headdim, dstate, batch, heads, groups, initial=initial, labels=labels, final=False
    )
    tensors = {name: inputs[name] for name in DIFFERENTIABLE if name in inputs}
    return evaluate(spec, tensors if upstream is None else {**tensors, "out": upstream}).values


def relative_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found.double() - wanted).norm() / wanted.norm())


def check_start(
    replay: Callable[[], Results], wanted: Results, per_token: Sequence[str], upstream: torch.Tensor | None, tokens: int
) -> dict[str, float]:
    """Raises unless all is finite, and the last row's first `tokens` give what is `wanted`. Returns the errors."""
    found = replay()
    if spoiled := [name for name, result in found.items() if not result.isfinite().all()]:
        raise AssertionError(f"{', '.join(spoiled)} not finite")
    if upstream is not None:  # a parameter's gradient adds up all tokens, so the others get none for one replay
        whole = upstream.clone()
        upstream.zero_()[-1, :tokens] = whole[-1, :tokens]
        found = replay()
        upstream.copy_(whole)
    errors = {
        name: relative_error(found[name][-1:, :tokens] if name in per_token else found[name], value)
        for name, value in wanted.items()
    }
    if not all(error < TOLERANCE for error in errors.values()):
        raise AssertionError(f"errors against float64 are {errors}")
    return errors


class Sample:
    """Float64 results for the last batch row's last two heads. All of a timed workload would take minutes."""

    def __init__(self, workload: Scan, inputs: Inputs, upstream: torch.Tensor | None) -> None:
        self._upstream = upstream
        part = {name: _part(name, inputs[name]) for name in DIFFERENTIABLE if name in inputs}
        values = exact(workload, part, None if upstream is None else _part("x", upstream))
        # Sums over a few heads can cancel, so A, D and dt_bias have no relative error to hold.
        self._wanted = {name: value for name, value in values.items() if name == "out" or name[1:] in PER_TOKEN}

    def check(self, replay: Callable[[], Results]) -> dict[str, float]:
        """Raises unless every result is finite and the sample is right. Returns the sample's errors."""
        for result in replay().values():
            result.fill_(torch.nan)  # a graph must write all of its results again
        spoiled = [name for name, result in replay().items() if not result.isfinite().all()]
        if spoiled:
            raise AssertionError(f"{', '.join(spoiled)} not finite")
        results = replay() if self._upstream is None else _from_sample_alone(replay, self._upstream)
        errors = {
            name: relative_error(_part("x" if name == "out" else name[1:], results[name]), wanted)
            for name, wanted in self._wanted.items()
        }
        if not all(error < TOLERANCE for error in errors.values()):
            raise AssertionError(f"errors against float64 are {errors}")
        return errors


def _from_sample_alone(replay: Callable[[], Results], upstream: torch.Tensor) -> Results:
    """B's and C's gradients add up a group's heads, so the other heads get no gradient for one replay."""
    whole = upstream.clone()
    _part("x", upstream.zero_()).copy_(_part("x", whole))
    results = replay()
    upstream.copy_(whole)
    return results


def _part(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name in PER_TOKEN:
        return tensor[-1:, :, -1:] if name in ("B", "C") else tensor[-1:, :, -2:]
    return tensor[-1:, -2:] if name == "initial_states" else tensor[-2:]
