"""Builds a bundle quickly outside Nix, with this environment's Triton and a cache. It has no provenance."""

from __future__ import annotations

import argparse
import fnmatch
import json
import multiprocessing
import os
import platform
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import tomlkit

from assemble import assemble
from compile_routes import Compiler
from sources import is_built_for, load
from ssd_qualify.audit import read_code_object
from toolchain import CACHE, download_wheel, pip, read_lock
from unpack_wheels import unpack

ROOT = Path(__file__).resolve().parent.parent
WHEELS = read_lock()["wheels"]
CUDA_WHEELS = [wheel for wheel in WHEELS if wheel["name"].startswith("nvidia-")]
# Triton 3.9 dropped RDNA2, so the lock names an older release for it.
OTHER_TRITON = {
    target: wheel["version"] for wheel in WHEELS if wheel["name"] == "triton" for target in wheel.get("only_for", ())
}


def cuda_tools(target: str = "sm_90a") -> Path:
    """The ptxas and NVRTC that are locked for this target, fetched once."""
    wheels = [wheel for wheel in CUDA_WHEELS if target in wheel.get("only_for", ())]
    wheels = wheels or [wheel for wheel in CUDA_WHEELS if "only_for" not in wheel]
    folder = CACHE / "-".join(["cuda", *(wheel["sha256"][:8] for wheel in wheels)])
    if not folder.exists():
        print(f"Fetching ptxas and NVRTC into {folder}")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as staging:
            unpack([download_wheel(wheel, Path(staging)) for wheel in wheels], Path(staging, "tools"))
            Path(staging, "tools").rename(folder)
    return folder


def triton_release(version: str) -> Path:
    """A folder to import this release from, fetched once."""
    folder = CACHE / f"triton-{version}-{sys.implementation.cache_tag}"
    if not folder.exists():
        print(f"Fetching Triton {version} into {folder}")
        with tempfile.TemporaryDirectory(dir=CACHE) as staging:
            pip("install", "--no-deps", f"--target={staging}/triton", f"triton=={version}")
            Path(staging, "triton").rename(folder)
    return folder


def resources(path: Path, entry: str) -> str:
    """Registers and spills at a glance. `ssd-qualify audit` is the judge of them."""
    read = read_code_object(path.read_bytes(), entry)
    return f"{read.registers:4} registers {read.local_bytes:5} bytes of local memory"


def parse(config: dict[str, Any]) -> argparse.Namespace:
    known = list(load(ROOT, "runtime.targets").TARGETS)
    noarch = config["torch-noarch"]
    default = [f"sm_{name.replace('.', '')}" for name in noarch["cuda_capabilities"]] + noarch["rocm_archs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder; the variants in it are replaced")
    parser.add_argument(
        "--targets", nargs="+", choices=[*known, "all", "cpu"], default=default, help="torch-cpu is always made"
    )
    parser.add_argument("--routes", nargs="+", default=["*"], metavar="GLOB", help="others are left out and cannot run")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    given = parser.parse_args()
    if given.jobs < 1:
        parser.error("--jobs must be at least 1")
    if given.out.resolve().is_relative_to("/nix/store"):
        parser.error(f"{given.out} is in the Nix store; choose another folder")
    if given.out.exists() and not given.out.is_dir():
        parser.error(f"{given.out} is not a folder")
    for variant in (given.out / f"torch-{backend}" for backend in config["general"]["backends"]):
        if variant.exists() and not (variant / "manifest.json").exists():
            parser.error(f"{variant} has no manifest.json, so it is not ours to replace; choose another folder")
    given.targets = [name for name in known if name in given.targets or "all" in given.targets]
    return given


def select(globs: list[str]) -> list[Any]:
    table = load(ROOT, "table").ROUTES
    return [route for name, route in table.items() if any(fnmatch.fnmatch(name, glob) for glob in globs)]


def stages(names: list[str], routes: list[Any]) -> list[list[tuple[str, str]]]:
    """The (route, target) pairs to compile, in groups that each need one toolchain and only earlier groups' PTX."""
    known = load(ROOT, "runtime.targets").TARGETS
    pairs = [(route, known[name]) for name in names for route in routes if is_built_for(route, name)]
    sources = [
        (route, known[target.ptx_of])
        for route, target in pairs
        if target.ptx_of and route.describe()["language"] == "triton" and is_built_for(route, target.ptx_of)
    ]
    groups: dict[object, dict[tuple[str, str], None]] = {}
    for route, target in sources + pairs:
        own_wheels = tuple(wheel["file"] for wheel in WHEELS if target.name in wheel.get("only_for", ()))
        groups.setdefault((target.ptx_of, own_wheels), {})[route.name, target.name] = None
    return [list(group) for group in groups.values()]


def compile_stage(stage: list[tuple[str, str]], out: Path, processes: int) -> list[str]:
    """Returns the failures. It may import another Triton than this environment's, so it needs a process of its own."""
    first_target = stage[0][1]
    if first_target in OTHER_TRITON:
        sys.path.insert(0, str(triton_release(OTHER_TRITON[first_target])))
    compiler = Compiler(ROOT, cuda_tools(first_target), out, CACHE / "nvrtc")
    routes, targets = load(ROOT, "table").ROUTES, load(ROOT, "runtime.targets").TARGETS
    jobs = [(routes[route], targets[target]) for route, target in stage]
    failed = []
    for route, target, seconds, succeeded in compiler.compile_all(jobs, processes):
        outcome = "FAILED"
        if succeeded:
            path = compiler.path(route, target)
            code = json.loads(path.with_suffix(".json").read_text())
            outcome = f"{code['shared']:7} bytes shared {resources(path, code['entry'])}"
        else:
            failed.append(f"{route.name} for {target.name}")
        print(f"{target.name:8}{route.name:44}{seconds:6.1f} s {outcome}", flush=True)
    return failed


def versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "triton": metadata.version("triton"),
        **{wheel["name"]: wheel["version"] for wheel in CUDA_WHEELS if "only_for" not in wheel},
        **{f"{wheel['name']} for {name}": wheel["version"] for wheel in WHEELS for name in wheel.get("only_for", ())},
    }


def main() -> None:
    config = tomlkit.parse((ROOT / "build.toml").read_text()).unwrap()
    given = parse(config)
    targets = [load(ROOT, "runtime.targets").TARGETS[name] for name in given.targets]
    routes = select(given.routes)
    count = sum(is_built_for(route, name) for name in given.targets for route in routes)
    if targets and not count:
        sys.exit(f"no route for {', '.join(given.targets)} matches {' '.join(given.routes)}")

    with tempfile.TemporaryDirectory() as scratch:
        compiled = Path(scratch, "compiled")
        failed = []
        for stage in stages(given.targets, routes):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                failed += fresh.submit(compile_stage, stage, compiled, given.jobs).result()
        if failed:
            sys.exit(f"{given.out} is unchanged. Could not compile: {', '.join(failed)}")
        staged = Path(scratch, "bundle")
        assemble(ROOT, staged, [compiled], routes, targets, config["general"], versions() if targets else {})
        given.out.mkdir(parents=True, exist_ok=True)
        for backend in config["general"]["backends"]:
            if (given.out / f"torch-{backend}" / "manifest.json").exists():
                shutil.rmtree(given.out / f"torch-{backend}")
        for variant in staged.iterdir():
            shutil.move(variant, given.out)
    print(f"{count} code objects in {given.out}")


if __name__ == "__main__":
    main()
