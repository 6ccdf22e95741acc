"""Applies the checks to a route table, and runs one case."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..case import Case, Outcome
from . import emulated
from .cases import PRECISIONS, SUITES, Check, Options, Route, Scope
from .formats import FLOATS
from .trial import Failure, Skipped, Trial

_PLANS: tuple[str, ...] = ("scan", "gemm", "conv", "norm", "state_update", "stream")  # folders with a plan.py
_PLANS += ("residual_norm", "varlen_states", "attention")
_PLANS += ("rowwise", "gemm_backward")
_PLANS += ("paged",)
_PLANS += ("fp8",)
_PLANS += ("conv2d",)

_BY_OPERATION: dict[str, Sequence[Check]] = {
    operation: checks
    for folder in _PLANS
    for operation, checks in importlib.import_module(f".{folder}.plan", __package__).CHECKS.items()
}
OPS = tuple(_BY_OPERATION)
_BY_NAME: dict[str, Check] = {f"{op}.{check.name}": check for op in OPS for check in _BY_OPERATION[op]}

CHECKS = {name: check.description for name, check in _BY_NAME.items()}


def plan(routes: Sequence[Route], target: str, options: Options) -> list[Case]:
    """The cases for `routes`, which are the manifest's entries that can run on `target`."""
    if options.suite not in SUITES:
        raise ValueError(f"there is no suite named {options.suite!r}; choose from {', '.join(SUITES)}")
    if options.suite == "emulator":
        return emulated.plan(lambda suite: _named(routes, target, replace(options, suite=suite)))
    return _named(routes, target, options)


def _named(routes: Sequence[Route], target: str, options: Options) -> list[Case]:
    """The cases of the checks that name the suite."""
    cases = []
    for scope in _scopes(routes, target, options):
        for check in _BY_OPERATION[scope.operation]:
            name, route = f"{scope.operation}.{check.name}", scope.route["name"]
            for label, params in check.cases(scope) if check.applies(scope) else ():
                if options.suite == "sanitizer":
                    params = {**params, "sanitized": True}
                if scope.is_twin and scope.route.get("agrees_with"):
                    params = {**params, "forced_too": scope.route["agrees_with"]}
                identity = ":".join(filter(None, (route, name, scope.precision, label)))
                cases.append(Case(identity, route, name, params, check.exclusive))
    return cases


def _scopes(routes: Sequence[Route], target: str, options: Options) -> Iterator[Scope]:
    seen = set()
    for route in routes:
        for operation in dict.fromkeys(slot.partition(".")[0] for slot in route["slots"]):
            if operation not in OPS:
                raise ValueError(f"route {route['name']} serves {operation!r}, for which the harness has no checks")
            if operation not in (options.ops or OPS):
                continue
            for precision in _precisions(route, operation, options):
                kind = route["slots"][0] if operation == "gemm" else operation  # a transposition is no product
                yield Scope(route, operation, precision, routes, target, options, first=kind not in seen)
                seen.add(kind)


def _precisions(route: Route, operation: str, options: Options) -> list[str]:
    admits = route["admits"]
    served = [dtype for dtype in FLOATS if admits.get("dtype", dtype) == dtype]
    if operation == "gemm":
        tf32 = ["tf32"] if "fp32" in served and admits.get("precision", "tf32") == "tf32" else []
        served = tf32 if admits.get("precision") == "tf32" else served + tf32
    chosen = [precision for precision in served if precision in (options.precisions or PRECISIONS)]
    # A scan route that names no dtype never reads x. float32 holds it to the tightest bounds.
    return chosen if operation == "gemm" else chosen[:1]


def run_case(bundle: Any, case: Case, device: torch.device) -> Outcome:
    """Run `case` with its route forced. A device fault is raised, since the process cannot go on after one."""
    if device.type != "cuda":
        return _run(bundle, case, device)
    with torch.cuda.device(device):
        outcome = _run(bundle, case, device)
        if case.exclusive:
            torch.cuda.empty_cache()
    return outcome


def _run(bundle: Any, case: Case, device: torch.device) -> Outcome:
    params = dict(case.params)
    trial = Trial(bundle, case, device, sanitized=params.pop("sanitized", False))
    status, message, coordinate = "pass", "", None
    partner = params.pop("forced_too", None)
    with bundle.record_launches() as launches, bundle.force_route(partner) if partner else contextlib.nullcontext():
        try:
            _BY_NAME[case.check].run(trial, **params)
            trial.settle()
            for launch in launches:
                if launch.origin == "override":
                    raise Failure(f"the override {launch.route} served a call; only the bundle's own code counts")
            if all(launch.route != case.route for launch in launches):
                raise Failure(f"{case.route} was forced, but never launched")
        except Failure as failure:
            status, message, coordinate = "fail", str(failure), failure.coordinate
        except Skipped as reason:
            status, message = "skip", str(reason)
        except (ValueError, TypeError, NotImplementedError) as refusal:
            status, message = "fail", f"{trial.subject}: a valid call raised {type(refusal).__name__}: {refusal}"
        except (torch.OutOfMemoryError, MemoryError):
            if not case.exclusive:
                raise
            status, message = "skip", "the device has too little free memory for this case"
    digest = trial.digest() if status == "pass" else None
    return Outcome(
        status, message, coordinate, trial.error, trial.bound_ratio, digest, _distinct(launches), trial.microseconds
    )


def _distinct(launches: Sequence[Any]) -> tuple[dict[str, Any], ...]:
    """One record for each code object, with the largest grid that it ran on."""
    by_size = sorted(launches, key=lambda launch: launch.grid[0] * launch.grid[1] * launch.grid[2])
    largest = {launch._replace(grid=None): launch.grid for launch in by_size}
    order = dict.fromkeys(launch._replace(grid=None) for launch in launches)
    return tuple({**launch._asdict(), "grid": list(largest[launch])} for launch in order)
