"""Reads every code object of a bundle, and holds it to its route and its target."""

import contextlib
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from ..bundle import Json, Variant, read_variants
from ..errors import Refusal
from ..text import table
from . import amdgcn, read_code_object, rules, sass
from .code_object import CodeObject, Instructions

_BATCH = 32  # code objects for one run of nvdisasm
_COLUMNS = {
    "target": "target",
    "route": "route",
    "registers": "regs",
    "spills": "spills",
    "local_bytes": "local",
    "shared": "shared",
    "parameters": "params",
    "total": "instructions",
    "matrix": "matrix",
    "float_atomic": "fp atomics",
    "status": "status",
}


def audit(bundle: Path, nvdisasm: str | None = None) -> Json:
    variants = read_variants(bundle)
    program = nvdisasm or (sass.find_nvdisasm() if "cuda" in variants else "")
    work = [
        (variant, routes[first : first + _BATCH], target, program)
        for variant in variants.values()
        for target in variant.targets
        for routes in [variant.routes_on(target)]
        for first in range(0, len(routes), _BATCH)
    ]
    if not work:
        raise Refusal(f"{bundle} holds no code object")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:  # most of the time is nvdisasm's
        objects = [entry for batch in threads.map(lambda item: _audit_batch(*item), work) for entry in batch]
    problems = [f"{entry['route']} on {entry['target']}: {text}" for entry in objects for text in entry["problems"]]
    problems += [text for variant in variants.values() for text in _inventory_problems(variant)]
    return {"status": "fail" if problems else "pass", "objects": objects, "problems": problems}


def _inventory_problems(variant: Variant) -> list[str]:
    listed = {variant.path / code["file"] for route in variant.routes.values() for code in route["objects"].values()}
    present = {file for suffix in ("cubin", "hsaco") for file in variant.path.rglob(f"*.{suffix}")}
    return [f"{file} is in no route of the manifest" for file in sorted(present - listed)] + [
        f"{name} has no code object for {target}"
        for name, route in variant.routes.items()
        for target in (*route["targets"], *route["twin_on"])
        if target in variant.targets and target not in route["objects"]
    ]


def _read(variant: Variant, code: Json) -> CodeObject:
    file = variant.path / code["file"]
    if not file.is_file() or hashlib.sha256(image := variant.read_code(code)).hexdigest() != code["sha256"]:
        raise ValueError("it is missing, or does not have the SHA-256 in the manifest")
    return read_code_object(image, code["entry"])


def _audit_batch(variant: Variant, routes: list[Json], target: str, nvdisasm: str) -> list[Json]:
    counted: list[tuple[CodeObject, Instructions] | None] = [None] * len(routes)
    if variant.backend == "cuda":
        with contextlib.suppress(ValueError):  # each is then read alone, which names the one at fault
            cubins = [_read(variant, route["objects"][target]) for route in routes]
            counted = list(zip(cubins, sass.count_together(cubins, nvdisasm), strict=True))
    return [
        _audit_object(variant, route, target, nvdisasm, known) for route, known in zip(routes, counted, strict=True)
    ]


def _count_alone(variant: Variant, code: Json, nvdisasm: str) -> tuple[CodeObject, Instructions]:
    read = _read(variant, code)
    if read.abi_version is None:
        return read, amdgcn.count(read.code, read.target)
    return read, sass.count(sass.disassemble(variant.path / code["file"], nvdisasm))


def _audit_object(
    variant: Variant, route: Json, target: str, nvdisasm: str, known: tuple[CodeObject, Instructions] | None
) -> Json:
    code = route["objects"][target]
    entry = {"route": route["name"], "target": target, "twin": code["twin"], "sha256": code["sha256"]}
    try:
        read, counts = known or _count_alone(variant, code, nvdisasm)
    except ValueError as error:
        return {**entry, "status": "fail", "problems": [f"{code['file']} cannot be read: {error}"]}
    problems = rules.problems(route, code, variant.targets[target], read, counts)
    return {
        **entry,
        "status": "fail" if problems else "pass",
        **{key: getattr(read, key) for key in ("registers", "spills", "scalar_spills", "local_bytes", "abi_version")},
        "shared": code["shared"] + read.static_shared,
        "shared_limit": variant.targets[target]["shared_limit"],
        "parameters": len(read.parameters),
        **asdict(counts),
        "problems": problems,
    }


def describe(report: Json) -> str:
    objects = report["objects"]
    shown = [{**entry, "route": entry["route"] + " (twin)" * entry["twin"]} for entry in objects]
    lines = [table(list(_COLUMNS.values()), ([entry.get(key) for key in _COLUMNS] for entry in shown)), ""]
    lines += [f"PROBLEM {problem}" for problem in report["problems"]]
    verdict = "FAILED" if report["problems"] else "PASSED"
    targets = len({entry["target"] for entry in objects})
    return "\n".join([*lines, f"{verdict}: {len(objects)} code objects for {targets} targets were read; none was run"])
