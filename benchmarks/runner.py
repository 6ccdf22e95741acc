"""What the benchmarks share: their options, a worker that may crash, and a report that is saved as it grows."""

from __future__ import annotations

import argparse
import fnmatch
import functools
import json
import multiprocessing
import platform
import statistics
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from ssd_qualify import bundle
from ssd_qualify.errors import Refusal

Json = dict[str, Any]
Workload = TypeVar("Workload", bound=Any)


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    options.add_argument("bundle", type=Path, nargs="?", default=Path("result"))
    options.add_argument("--output", type=Path, default=Path(f"build/benchmarks/{name}.json"), help="it is replaced")
    options.add_argument("--only", nargs="+", metavar="GLOB", help="the workloads with these names")
    options.add_argument("--timeout", type=float, default=240, help="seconds after which a workload has failed")
    return options


def choose(default: Sequence[Workload], known: Sequence[Workload], globs: list[str] | None) -> list[Workload]:
    names = [workload.name for workload in known]
    for glob in globs or ():
        if not fnmatch.filter(names, glob):
            raise Refusal(f"no workload matches {glob!r}; there are {', '.join(names)}")
    if globs is None:
        return list(default)
    return [workload for workload in known if any(fnmatch.fnmatch(workload.name, glob) for glob in globs)]


def speedups(rows: Sequence[Json], sets: Mapping[str, Sequence[Any]]) -> Json:
    """Prints and returns each set's geometric mean and least, and how many of its workloads ran beside the peer."""
    summary: Json = {}
    for label, workloads in sets.items():
        names = {workload.name for workload in workloads}
        if found := [row["speedup"] for row in rows if row["name"] in names and "speedup" in row]:
            mean, least = statistics.geometric_mean(found), min(found)
            summary[label] = {"geometric_mean": mean, "least": least, "workloads": len(found), "of": len(names)}
            print(f"{label}: geometric mean {mean:.2f}×, least {least:.2f}× ({len(found)} of {len(names)} workloads)")
    return summary


def variant_of(path: Path) -> Path:
    variants, backend = bundle.read_variants(path), bundle.torch_backend()
    if backend not in variants:
        raise Refusal(f"{path} has no torch-{backend}")
    return variants[backend].path


@functools.cache
def load(path: Path) -> ModuleType:
    return bundle.load(variant_of(path))


def exit_with(main: Callable[[], int]) -> None:
    try:
        sys.exit(main())
    except Refusal as refusal:
        print(refusal, file=sys.stderr)
        sys.exit(2)


class Worker:
    """A process that is replaced after any failure, since a device fault spoils all later work in it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: tuple[Any, Connection] | None = None

    def start(self, method: str) -> tuple[Any, Connection]:
        """The method "fork" saves importing torch again, but works only until this process has touched the GPU."""
        context: Any = multiprocessing.get_context(method)
        ours, theirs = context.Pipe()
        self._running = context.Process(target=_serve, args=(theirs,)), ours
        self._running[0].start()
        theirs.close()
        return self._running

    def run(self, function: Callable[..., Json], *arguments: Any) -> Json:
        """The function's result, or {"error": why}."""
        _, pipe = self._running or self.start("spawn")
        try:
            pipe.send((function, arguments))
            result: Json = pipe.recv() if pipe.poll(self._timeout) else {"error": f"no end in {self._timeout:g} s"}
        except (EOFError, ConnectionError):
            result = {"error": "the process died"}
        except KeyboardInterrupt:
            self.close()
            raise
        if "error" in result:
            self.close()
        return result

    def close(self) -> None:
        if self._running is not None:
            self._running[0].kill()
            self._running[0].join()
            self._running = None


def _serve(pipe: Connection) -> None:
    while True:
        function, arguments = pipe.recv()
        try:
            result = function(*arguments)
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        sys.stdout.flush()
        pipe.send(result)


class Report:
    """Refuses a bad bundle, a bad output path or a machine with no GPU before any work is done."""

    def __init__(self, given: argparse.Namespace) -> None:
        variant = variant_of(given.bundle)
        if not torch.cuda.is_available():
            raise Refusal("benchmarks need a GPU that torch can use")
        self._path: Path = given.output
        self.failures = 0
        self.data: Json = {
            "command": sys.argv[1:],
            "timestamp": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "device": torch.cuda.get_device_name(),
            "bundle": json.loads((variant / "metadata.json").read_bytes())["id"],
            "python": platform.python_version(),
            "versions": {name: version(name) for name in ("torch", "triton", "mamba_ssm", "causal_conv1d")},
            "rows": [],
        }
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("a").close()
        except OSError as error:
            raise Refusal(f"cannot write {self._path}: {error}") from error
        print(f"{self.data['device']}, bundle {self.data['bundle']}; results go to {self._path}", flush=True)

    def add(self, workload: Any, result: Json, describe: Callable[[Json], str]) -> None:
        row = {"name": workload.name, "workload": asdict(workload), **result}
        self.data["rows"].append(row)
        self.failures += "error" in row
        print(f"{workload.name:<26}" + (f"FAILED: {row['error']}" if "error" in row else describe(row)), flush=True)
        self.save()

    def save(self) -> None:
        staged = self._path.with_name(self._path.name + ".part")
        staged.write_text(json.dumps(self.data, indent=1) + "\n")
        staged.replace(self._path)


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
