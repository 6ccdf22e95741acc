"""Compiles routes to code objects: OUT/<target>/<route>.cubin or .hsaco, each beside a .json for the manifest.

Triton's PTX is kept there too. A target with `ptx_of` only assembles that, which takes a fifth of the time.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import nvrtc
import ptxas
from sources import is_built_for, load

MAX_PROCESSES = 16  # each holds an LLVM


@dataclass(frozen=True)
class Compiler:
    """`root` holds torch-ext/ and csrc/. `cuda` holds bin/ptxas and NVRTC's lib/. `cache` keeps NVRTC's results.

    `earlier` is the `out` of the target whose PTX is assembled.
    """

    root: Path
    cuda: Path
    out: Path
    cache: Path | None = None
    earlier: Path | None = None

    def path(self, route: Any, target: Any) -> Path:
        return self.out / target.name / f"{route.name}.{'cubin' if target.backend == 'cuda' else 'hsaco'}"

    def compile_all(self, jobs: Sequence[tuple[Any, Any]], processes: int) -> Iterator[tuple[Any, Any, float, bool]]:
        """Yields (route, target, seconds, succeeded) as each one ends."""
        if any(route.describe()["language"] == "triton" and not target.ptx_of for route, target in jobs):
            self._start_triton()
        tasks = [partial(self._compile, route, target) for route, target in jobs]
        for index, seconds, succeeded in _run_forked(tasks, min(processes, MAX_PROCESSES)):
            yield (*jobs[index], seconds, succeeded)

    def _start_triton(self) -> None:
        # Triton's own ptxas for sm_90 and later writes code that needs a CUDA 13 driver.
        ptxas = str(self.cuda / "bin" / "ptxas")
        os.environ.update(TRITON_PTXAS_PATH=ptxas, TRITON_PTXAS_BLACKWELL_PATH=ptxas, TRITON_DISABLE_LINE_INFO="1")
        os.environ.pop("TRITON_INTERPRET", None)
        # Once here, not in every child: Triton imports this on its first compile, and hashes half a gigabyte.
        import triton.compiler.code_generator  # noqa: F401
        from triton.runtime.cache import triton_key

        triton_key()

    def _compile(self, route: Any, target: Any) -> None:
        self.path(route, target).parent.mkdir(parents=True, exist_ok=True)
        if route.describe()["language"] != "triton":
            self._write(self._compile_cuda(route, target), route, target)
        elif target.ptx_of:
            self._assemble(route, target)
        else:
            self._write(load(self.root, "runtime.compiler").compile_triton(route, target), route, target)

    def _write(self, code: Any, route: Any, target: Any, **more: int) -> None:
        path = self.path(route, target)
        path.write_bytes(code.image)
        if code.ptx:
            path.with_suffix(".ptx").write_text(code.ptx)
        entry = {
            "file": f"objects/{target.name}/{path.name}",
            "sha256": hashlib.sha256(code.image).hexdigest(),
            "entry": code.entry,
            "threads": code.threads,
            "shared": code.shared,
            "twin": target.name not in route.targets,
            "layout": [asdict(field) for field in code.layout],
            **more,
        }
        path.with_suffix(".json").write_text(json.dumps(entry))

    def _assemble(self, route: Any, target: Any) -> None:
        ptx = (self.earlier or self.out) / target.ptx_of / f"{route.name}.ptx"
        if not ptx.exists():
            raise nvrtc.CompileError(f"{target.name} takes {target.ptx_of}'s PTX, which has no route {route.name}")
        caps = route.max_registers, route.max_local_bytes
        image, cap = ptxas.assemble(self.cuda / "bin" / "ptxas", ptx.read_text(), target.name, *caps)
        entry = json.loads(ptx.with_suffix(".json").read_text())
        layout = tuple(load(self.root, "runtime.abi").Field(**field) for field in entry["layout"])
        launch = entry["entry"], entry["threads"], entry["shared"], layout
        self._write(load(self.root, "runtime.route").CodeObject(image, *launch), route, target, max_registers=cap)

    def _compile_cuda(self, route: Any, target: Any) -> Any:
        source = route.source
        if target.backend != "cuda":
            raise nvrtc.CompileError(f"it is CUDA C++, which {target.name} cannot run")
        image, log = self._nvrtc(source.file, nvrtc.options(target.name, source.defines))
        print(f"{route.name} for {target.name}:\n{log}", flush=True)
        if b"\0.text." + source.function.encode() + b"\0" not in image:
            raise nvrtc.CompileError(f'{source.file} defines no extern "C" kernel named {source.function}')
        shared = source.shared + max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
        if shared > target.shared_limit:
            raise nvrtc.CompileError(f"it needs {shared} bytes of shared memory; the limit is {target.shared_limit}")
        layout = load(self.root, "runtime.abi").layout(route.args, target)
        return load(self.root, "runtime.route").CodeObject(
            image, source.function, source.threads, source.shared, layout
        )

    def _nvrtc(self, file: str, flags: list[str]) -> tuple[bytes, str]:
        csrc = self.root / "csrc"
        if self.cache is None:
            return nvrtc.compile_cubin(self.cuda / "lib", csrc, file, flags)
        texts = [path.read_text() for path in _with_includes(csrc, file)]
        cached = self.cache / hashlib.sha256(repr((str(self.cuda), flags, texts)).encode()).hexdigest()
        if not cached.exists():
            image, log = nvrtc.compile_cubin(self.cuda / "lib", csrc, file, flags)
            self.cache.mkdir(parents=True, exist_ok=True)
            staged = cached.with_suffix(f".{os.getpid()}")
            staged.write_bytes(log.encode() + b"\0" + image)
            staged.replace(cached)
        text, _, image = cached.read_bytes().partition(b"\0")
        return image, text.decode()


def _with_includes(csrc: Path, file: str) -> list[Path]:
    found = [csrc / file]
    for path in found:
        for name in re.findall(r'#\s*include\s*["<]([^">]+)', path.read_text()):
            for header in ((path.parent / name).resolve(), (csrc / name).resolve()):
                if header.is_file() and header not in found:
                    found.append(header)
    return found


def _run_forked(tasks: Sequence[Callable[[], None]], processes: int) -> Iterator[tuple[int, float, bool]]:
    """A process for each task: its bits cannot depend on what was compiled before, and an abort names its route."""
    waiting = list(enumerate(tasks))
    running: dict[int, tuple[int, float]] = {}
    while waiting or running:
        if waiting and len(running) < processes:
            index, task = waiting.pop(0)
            sys.stdout.flush()
            pid = os.fork()
            if pid == 0:
                _run_and_exit(task)
            running[pid] = (index, time.monotonic())
        else:
            pid, status = os.wait()
            index, start = running.pop(pid)
            yield index, time.monotonic() - start, status == 0


def _run_and_exit(task: Callable[[], None]) -> None:
    status = 1
    try:
        task()
        status = 0
    except nvrtc.CompileError as error:
        print(error, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("root", "cuda"):
        parser.add_argument(name, type=Path)
    for name in ("operation", "target", "language"):
        parser.add_argument(name)
    parser.add_argument("earlier", type=Path, nargs="?")
    given = parser.parse_args()
    out = Path(os.environ["out"])  # noqa: SIM112 (Nix's name)
    compiler = Compiler(given.root, given.cuda, out, earlier=given.earlier)
    compiler.out.mkdir()
    target = load(given.root, "runtime.targets").TARGETS[given.target]
    jobs = [
        (route, target)
        for route in load(given.root, f"{given.operation}.routes").ROUTES
        if is_built_for(route, target.name) and route.describe()["language"] == given.language
    ]
    processes = int(os.environ["NIX_BUILD_CORES"]) or len(os.sched_getaffinity(0))
    failed = []
    for route, _, seconds, succeeded in compiler.compile_all(jobs, processes):
        print(f"{route.name}: {'compiled' if succeeded else 'FAILED'} in {seconds:.1f} s")
        if not succeeded:
            failed.append(route.name)
    if failed:
        sys.exit(f"could not compile for {target.name}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
