"""Turns what the user asked for into the cases to run, or refuses before anything starts."""

import fnmatch
from dataclasses import dataclass
from pathlib import Path

from .. import host
from ..bundle import INTERPRETER, Json, Variant
from ..case import Case
from ..emulator.disassembler import find_objdump
from ..errors import Refusal, require_known

SUITES = ("quick", "full", "sanitizer", "interpreter", "emulator")
FULL_REPEAT = 100
_USUALLY_EMULATED = "gfx1030"


@dataclass(frozen=True)
class Request:
    """The options of `ssd-qualify run`. None leaves a choice to the harness."""

    bundle: Path
    suite: str | None = None
    ops: tuple[str, ...] | None = None
    precision: tuple[str, ...] | None = None
    k_cases: tuple[int, ...] | None = None
    tail_cases: tuple[int, ...] | None = None
    routes: tuple[str, ...] | None = None
    case: tuple[str, ...] | None = None
    repeat: int | None = None
    exact_cc: str | None = None
    target: str | None = None
    nar_hash: str | None = None
    expected_routes: int | None = None
    jobs: int | None = None
    timeout: float | None = None
    program: tuple[str, ...] = ("ssd-qualify",)

    @property
    def narrowing(self) -> Json:
        names = ("ops", "precision", "k_cases", "tail_cases", "routes", "case")
        return {name: list(getattr(self, name)) for name in names if getattr(self, name) is not None}

    @property
    def partial(self) -> bool:
        return bool(self.narrowing) or (self.repeat is not None and self.repeat < FULL_REPEAT)


@dataclass(frozen=True)
class Selection:
    gpu: host.Gpu | None
    target: str
    suite: str
    routes: dict[str, Json]  # those that must run, in table order
    backends: dict[str, str]  # the variant that runs each of them
    cases: list[Case]
    checks: dict[str, str]


def select(request: Request, variants: dict[str, Variant]) -> Selection:
    from .. import checks

    require_known("--ops", request.ops, checks.OPS)
    require_known("--precision", request.precision, checks.PRECISIONS)
    if request.suite == "emulator":
        gpu, target, suite = None, _emulated_target(request, variants), "emulator"
    else:
        gpu = None if request.suite == "interpreter" else _find_gpu()
        target = host.target_of(gpu, variants) if gpu else INTERPRETER
        _require_device(request, gpu, target, variants)
        suite = (request.suite or "full") if gpu else "interpreter"
    routes: dict[str, Json] = {}
    backends: dict[str, str] = {}
    for variant in variants.values():
        for route in variant.routes_on(target):
            routes.setdefault(route["name"], route)
            backends.setdefault(route["name"], variant.backend)
    options = checks.Options(
        suite=suite,
        ops=request.ops,
        precisions=request.precision,
        k_cases=request.k_cases,
        tail_cases=request.tail_cases,
        repeat=request.repeat,
    )
    try:
        cases = _narrowed(checks.plan(list(routes.values()), target, options), request, suite, target)
    except ValueError as error:
        raise Refusal(str(error)) from error
    if not cases:
        raise Refusal(f"these options select no case on {target}; `ssd-qualify routes` lists the table")
    if request.narrowing:  # otherwise a route that got no case stays expected, and fails the count
        planned = {case.route for case in cases}
        routes = {name: route for name, route in routes.items() if name in planned}
    if request.expected_routes not in (None, len(routes)):
        raise Refusal(f"--expected-routes is {request.expected_routes}, but this run has {len(routes)} on {target}")
    return Selection(gpu, target, suite, routes, backends, cases, dict(checks.CHECKS))


def _find_gpu() -> host.Gpu | None:
    try:
        return host.find_gpu()
    except Refusal as refusal:  # it may be a laptop's built-in one, which nobody means to use
        raise Refusal(f"{refusal}. `--suite interpreter` runs without it") from refusal


def _emulated_target(request: Request, variants: dict[str, Variant]) -> str:
    if request.exact_cc:
        raise Refusal("--exact-cc names an NVIDIA GPU, and only AMD targets are emulated; use --target")
    built = list(variants["rocm"].targets) if "rocm" in variants else []
    if not built:
        raise Refusal("only AMD targets are emulated, and this bundle has none")
    wanted = (
        request.target if request.target is not None else _USUALLY_EMULATED if _USUALLY_EMULATED in built else built[0]
    )
    for target in built:
        if wanted in variants["rocm"].spellings(target):
            find_objdump()
            return target
    raise Refusal(f"--target is {wanted!r}, but this bundle's AMD targets are {', '.join(built)}; `.#all` has more")


def _require_device(request: Request, gpu: host.Gpu | None, target: str, variants: dict[str, Variant]) -> None:
    if request.suite == "sanitizer" and (gpu is None or gpu.backend != "cuda"):
        raise Refusal("--suite sanitizer needs an NVIDIA GPU")
    if gpu is None:
        if request.exact_cc or request.target is not None:
            raise Refusal(f"{request.exact_cc or request.target!r} was asked for, but this run has no GPU")
        host.require_interpreter()
        return
    if request.target not in (None, *variants[gpu.backend].spellings(target)):
        raise Refusal(f"--target is {request.target}, but {gpu.name} runs {target}")
    if request.exact_cc not in (None, gpu.architecture):
        raise Refusal(f"--exact-cc is {request.exact_cc}, but {gpu.name} is {gpu.architecture}")
    if gpu.backend == "cuda":
        host.require_driver(target, variants["cuda"].targets[target])


def _narrowed(cases: list[Case], request: Request, suite: str, target: str) -> list[Case]:
    if request.routes:
        names, kept = {case.route for case in cases}, set()
        for pattern in request.routes:
            matches = fnmatch.filter(names, pattern)
            if not matches:
                raise Refusal(f"--routes {pattern!r} matches no selected route on {target}; see `ssd-qualify routes`")
            kept.update(matches)
        cases = [case for case in cases if case.route in kept]
    if request.case:
        unknown = set(request.case) - {case.id for case in cases}
        if unknown:
            raise Refusal(f"the {suite} suite on {target} has no case {min(unknown)!r} under these options")
        cases = [case for case in cases if case.id in request.case]
    return cases
