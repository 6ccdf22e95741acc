"""Calls the scan, and in a backward check differentiates it too."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from . import scan_bounds
from .memory import NAN_POISON, Guard
from .scan_problem import DIFFERENTIABLE, Problem, Spec, draw
from .trial import Failure, Tensors, Trial

Described = dict[str, Any]  # a Spec's fields, as a case holds them


def make(trial: Trial, described: Described) -> Problem:
    problem = draw(Spec(**described), trial.device, trial.backward)
    trial.subject = str(problem.spec)
    return problem


def call(trial: Trial, problem: Problem) -> Tensors:
    """The outputs by name, and if the problem has upstream gradients, each input's under a name such as "dx"."""
    names = [name for name in DIFFERENTIABLE if problem.upstream and name in problem.tensors]
    leaves = {name: problem.tensors[name].detach().requires_grad_() for name in names}
    with trial.forced(), torch.enable_grad():
        returned = trial.bundle.mamba_chunk_scan_combined(**{**problem.tensors, **leaves}, **problem.keywords())
        outputs = returned if isinstance(returned, tuple) else (returned,)
        if len(outputs) != len(problem.outputs()) or (len(outputs) == 1) == isinstance(returned, tuple):
            raise Failure(f"{trial.subject}: the call did not return {', '.join(problem.outputs())}")
        results = dict(zip(problem.outputs(), outputs, strict=True))
        if leaves:
            flowing, upstream = [results[name] for name in problem.upstream], list(problem.upstream.values())
            gradients = torch.autograd.grad(flowing, list(leaves.values()), upstream, materialize_grads=True)
            results.update((f"d{name}", gradient) for name, gradient in zip(names, gradients, strict=True))
    return {name: tensor.detach() for name, tensor in results.items()}


def run(
    trial: Trial, problem: Problem, layout: str | None = "dense", poison: int = NAN_POISON, note: str = ""
) -> Tensors:
    """One guarded call, which enters the digest. With no layout the tensors are passed as they lie."""
    trial.subject = " ".join(filter(None, (str(problem.spec), layout and f"layout={layout}", note)))
    guard = Guard(trial, poison)
    tensors = _projection(guard, problem.tensors) if layout == "projection" else {}
    layout = "dense" if layout == "projection" else layout
    tensors.update({name: guard.place(name, t, layout) for name, t in problem.tensors.items() if name not in tensors})
    upstream = {name: guard.place(f"d{name}", tensor, layout) for name, tensor in problem.upstream.items()}
    with guard.watching():
        results = call(trial, replace(problem, tensors=tensors, upstream=upstream))
    trial.record(results)
    return results


def verified(trial: Trial, problem: Problem, layout: str = "dense") -> Tensors:
    results = run(trial, problem, layout)
    if trial.sanitized:  # there the oracle's hundreds of launches and allocations would take longer than the kernels
        problem = Problem(problem.spec, _on_host(problem.tensors), _on_host(problem.upstream))
    scan_bounds.judge(trial, problem, _on_host(results) if trial.sanitized else results)
    return results


def _on_host(tensors: Tensors) -> Tensors:
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _projection(guard: Guard, tensors: Tensors) -> Tensors:
    """Slices of one tensor, in the order z, x, B, C, dt that a Mamba-2 layer splits its projection into."""
    names = [name for name in ("z", "x", "B", "C", "dt") if name in tensors]
    parts = [tensors[name].flatten(2) for name in names]
    whole = guard.place("projection", torch.cat(parts, 2), "aligned")
    slices = whole.split([part.shape[2] for part in parts], 2)
    return {name: part.view(tensors[name].shape) for name, part in zip(names, slices, strict=True)}
