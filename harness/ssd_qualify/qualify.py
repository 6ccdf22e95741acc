"""One qualification, from a proven bundle to the evidence that its documents record."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from . import host
from .bundle import INTERPRETER, Json, Variant, provenance, read_variants
from .case import Case
from .errors import Refusal
from .evidence.findings import Evidence
from .interrupts import uninterrupted
from .run import abi_proof, sanitizer, tasks
from .run.progress import Progress
from .run.results import Result, held_to_manifest
from .run.runner import Runner
from .run.selection import Request, Selection, select
from .run.worker import Fault

_TIMEOUTS = {"quick": 90.0, "full": 120.0, "sanitizer": 600.0, "interpreter": 600.0, "emulator": 600.0}


def qualify(request: Request, record: provenance.Record, progress: Progress) -> Evidence:
    """`record` is the proven entry that `request.bundle` stands for."""
    began = time.monotonic()
    progress.say(f"{record.store_path} has its recorded NAR hash ({record.basis})")
    variants = read_variants(Path(record.store_path))
    selection = select(request, variants)
    sanitized, gpu = selection.suite == "sanitizer", selection.gpu
    if sanitized:
        sanitizer.find_program()
    jobs = max(1, min(request.jobs or host.default_jobs(gpu), sum(not case.exclusive for case in selection.cases)))
    timeout = request.timeout or _TIMEOUTS[selection.suite]
    threads = max(1, host.cores() // jobs)
    if gpu:  # `kernels` picks the variant, as it does for a user
        setup = tasks.Setup({gpu.backend: Path(record.store_path)}, "cuda:0", threads)
    elif selection.suite == "emulator":
        setup = tasks.Setup({"rocm": variants["rocm"].path}, "cpu", threads, selection.target)
    else:
        setup = tasks.Setup({backend: variant.path for backend, variant in variants.items()}, "cpu", threads)
    where = f"{gpu.name} ({selection.target})" if gpu else setup.emulated or "the CPU"
    progress.say(f"{selection.suite} suite on {where}: {len(selection.routes)} routes, {jobs} workers")

    with Runner(setup, 1 if sanitized else jobs, timeout) as runner:
        started = runner.start()
        for backend, module in started["modules"].items():
            provenance.check_module(variants[backend], module)
            _check_table(variants[backend], module["table"])
        evidence = Evidence(request, record, variants, selection, started, jobs)
        evidence.abi = _prove_abi(runner, selection, variants)
        if not sanitized:
            evidence.results = _run_cases(runner, selection, variants, progress, "cases")
    if sanitized:
        _sanitize(evidence, setup, timeout, progress)
    provenance.check_unchanged(record)
    evidence.seconds = time.monotonic() - began
    return evidence


def _check_table(variant: Variant, table: list[Json]) -> None:
    """The manifest decides what is qualified, so it must hold all that the loaded module can select."""
    declared = {
        (route["name"], target)
        for route in table
        for target in (*route["targets"], *route["twin_on"])
        if target in variant.targets
    }
    built = {(name, target) for name, route in variant.routes.items() for target in route["objects"]}
    if declared != built:
        name, target = min(declared ^ built)
        raise Refusal(f"the route table and the manifest of {variant.path} disagree about {name} on {target}")


def _prove_abi(runner: Runner, selection: Selection, variants: dict[str, Variant]) -> list[Json]:
    if selection.gpu is None:
        return [
            abi_proof.prove_route(variant, route, target, None)
            for variant in variants.values()
            for name, route in variant.routes.items()
            if name in selection.routes
            for target in route["objects"]
            if selection.target in (target, INTERPRETER)
        ]
    entries, variant = [], variants[selection.gpu.backend]
    for name, route in selection.routes.items():
        try:
            live = runner.call(tasks.inspect, variant.backend, name)
        except Fault as fault:
            live = {"error": str(fault)}
        entries.append(abi_proof.prove_route(variant, route, selection.target, live))
    return entries


def _run_cases(
    runner: Runner, selection: Selection, variants: dict[str, Variant], progress: Progress, label: str
) -> dict[str, Result]:
    results: dict[str, Result] = {}
    routes = {backend: variant.routes for backend, variant in variants.items()}

    def report(case: Case, result: Result) -> None:
        results[case.id] = held_to_manifest(
            result, case.route, routes[selection.backends[case.route]], selection.target
        )
        progress.advance(case, results[case.id])

    with progress.counting(label, len(selection.cases)):
        runner.run(selection.cases, selection.backends, report)
    return results


def _sanitize(evidence: Evidence, setup: tasks.Setup, timeout: float, progress: Progress) -> None:
    """A case passes only if it does under every tool that takes it, with the same bits."""
    selection, target = evidence.selection, evidence.selection.target
    entries = sorted({route["objects"][target]["entry"] for route in evidence.variants["cuda"].routes_on(target)})
    for tool in sanitizer.TOOLS:
        taken = replace(selection, cases=sanitizer.cases_for(tool, selection.cases))
        runner = sanitizer.SanitizedRunner(setup, evidence.jobs, timeout, tool, entries)
        with ThreadPoolExecutor(1) as beside:
            with uninterrupted():
                control = beside.submit(runner.control)
            try:
                with runner:
                    runner.start()
                    results = _run_cases(runner, taken, evidence.variants, progress, tool)
            except Refusal as refusal:  # the artifact is still written, with the tool's logs
                progress.say(f"{tool}: {refusal}")
                results = {case.id: Result("not-run", f"no worker started under {tool}") for case in taken.cases}
            evidence.sanitizer[tool] = {**runner.verdict(control.result()), "cases": len(taken.cases)}
        progress.say(f"{tool}: {evidence.sanitizer[tool]['verdict']}")
        for name, result in results.items():
            evidence.results[name] = _merged(evidence.results.get(name, result), result)


def _merged(first: Result, second: Result) -> Result:
    if first.status == second.status == "pass" and first.digest != second.digest:
        return first.failed("its bits differ from one sanitizer tool to the next")
    worst = max(first, second, key=lambda result: ("pass", "skip", "not-run", "fail").index(result.status))
    return replace(worst, microseconds=None)  # an instrumented kernel's time means nothing
