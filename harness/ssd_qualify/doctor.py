"""What this host lacks, and how to get it. It needs nothing but the standard library."""

import contextlib
import importlib.util
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import host
from .audit import sass
from .bundle import Json, provenance, read_variants, torch_backend, transfer
from .emulator.disassembler import find_objdump
from .errors import Refusal
from .hub import OLDEST_CLIENT
from .run import sanitizer
from .run.runner import START_SECONDS
from .run.worker import Fault, Worker
from .text import dotted, first_line

RUN = "run"
_PACKAGES = (  # the name, its oldest release, and what needs it
    ("kernels", (0, 19, 3), RUN),
    ("jsonschema", (4, 18), RUN),
    ("jinja2", (3, 1), "report"),
    ("huggingface_hub", OLDEST_CLIENT, "publish"),
    ("securesystemslib", (1, 6), "signatures"),
    ("cryptography", (48,), "signatures"),
)
_READERS = (("pyelftools", (0, 32)), ("msgpack", (1, 0)))


@dataclass(frozen=True)
class Finding:
    """`text` is what was found if `ok`, and otherwise what is wrong and what to do."""

    name: str
    needed_for: str
    ok: bool
    text: str


def examine(bundle: Path) -> list[Finding]:
    torch, present = _ask_torch(), host.backends_present()
    gpu = torch.get("gpu")
    readers_for = "audit" if gpu and gpu.backend == "cuda" else RUN  # NVIDIA's driver answers the ABI proof itself
    findings = [
        _attempt("system", RUN, _system),
        Finding("torch", RUN, "version" in torch, torch.get("version") or torch["problem"]),
        *(_attempt(name, use, _package, name, oldest) for name, oldest, use in _PACKAGES),
        *(_attempt(name, readers_for, _package, name, oldest) for name, oldest in _READERS),
        *_gpu(torch, present),
        _attempt("bundle", RUN, _bundle, bundle, gpu),
        _attempt("nix", "building", _nix),
        _attempt("nvdisasm", "audit", sass.find_nvdisasm),
        _attempt("llvm-objdump", "--suite emulator", lambda: find_objdump().program),
    ]
    if "cuda" in present or (gpu and gpu.backend == "cuda"):
        findings.append(_attempt("compute-sanitizer", "--suite sanitizer", sanitizer.find_program))
    return findings


def _attempt(name: str, needed_for: str, look: Callable[..., str], *arguments: object) -> Finding:
    try:
        return Finding(name, needed_for, True, look(*arguments))
    except (Refusal, OSError) as error:
        return Finding(name, needed_for, False, str(error))


def _system() -> str:
    if platform.system() != "Linux":
        raise Refusal(f"this is {platform.system()}, and the harness needs Linux; the torch-cpu variant still loads")
    return f"Linux on {platform.machine()}, Python {platform.python_version()}"


def _package(name: str, oldest: tuple[int, ...]) -> str:
    command = f"`pip install '{name}>={dotted(oldest)}'`"
    if importlib.util.find_spec("elftools" if name == "pyelftools" else name) is None:
        raise Refusal(f"it is not installed: {command}")
    found = host.release_of(name)
    if found and found < oldest:
        raise Refusal(f"{dotted(found)} is too old: {command}")
    return dotted(found) or "of an unknown version"


def _ask_torch() -> Json:
    """In a process of its own, since a broken torch or driver can crash the one that loads it."""
    present = host.backends_present()
    advice = host.torch_advice(min(present)) if present else "`pip install 'torch>=2.8'`"
    if importlib.util.find_spec("torch") is None:
        return {"problem": f"it is not installed: {advice}"}
    if () < host.release_of("torch") < (2, 8):
        return {"problem": f"{dotted(host.release_of('torch'))} is too old: {advice}"}
    try:
        with contextlib.closing(Worker(os.environ)) as worker:
            return worker.call(START_SECONDS, probe_torch)
    except (Fault, OSError) as error:
        return {"problem": f"it does not start ({first_line(str(error))}): {advice}"}


def probe_torch() -> Json:
    """Its `version`, and its `gpu` or why there is none that works."""
    import torch

    try:
        gpu = host.find_gpu()
        if gpu:
            torch.ones(8, device="cuda:0").sum().item()
    except Refusal as refusal:
        return {"version": str(torch.__version__), "problem": str(refusal)}
    except RuntimeError as error:
        problem = f"torch cannot run on it ({first_line(str(error))}): {host.torch_advice(torch_backend())}"
        return {"version": str(torch.__version__), "problem": problem}
    return {"version": str(torch.__version__), "gpu": gpu}


def _gpu(torch: Json, present: set[str]) -> Iterator[Finding]:
    gpu = torch.get("gpu")
    if gpu:
        yield Finding("gpu", RUN, True, f"{gpu.name} ({gpu.architecture}), {gpu.memory_bytes >> 30} GiB")
    elif present or ("version" in torch and "problem" in torch):
        problem = torch["problem"] if "version" in torch else "this host has one, but no torch that works"
        yield Finding("gpu", RUN, False, problem)
    else:
        yield Finding("gpu", "qualifying", False, "none; `run` interprets the kernels, which qualifies nothing")
        yield _attempt("interpreter", RUN, _interpreter)
    for backend in [gpu.backend] if gpu else sorted(present):
        yield _attempt("driver", RUN, _nvidia_driver if backend == "cuda" else _amd_driver)


def _interpreter() -> str:
    host.require_interpreter()
    return "Triton and numpy"


def _nvidia_driver() -> str:
    version, api = host.kernel_driver("cuda"), host.cuda_api()
    oldest = min(host.NVIDIA_DRIVERS)
    advice = f"install NVIDIA's driver {host.NVIDIA_DRIVERS[oldest]} or later"
    if api is None:
        raise Refusal(f"libcuda.so.1 cannot be loaded: {advice}, and start a container with `--gpus all`")
    found = f"NVIDIA {version or 'of an unknown version'}, for CUDA {dotted(api)}"
    if api < oldest:
        raise Refusal(f"{found}, is too old for any bundle, which needs CUDA {dotted(oldest)}: {advice}")
    return found


def _amd_driver() -> str:
    node = host.ROOT / "dev/kfd"
    if not node.exists():
        if (host.ROOT / "dev/dxg").exists():
            return "WSL's"
        raise Refusal(
            "there is no /dev/kfd: load amdgpu, and start a container with `--device /dev/kfd --device /dev/dri`"
        )
    if not os.access(node, os.R_OK | os.W_OK):
        raise Refusal("this user may not open /dev/kfd: `sudo usermod -aG render,video $USER`, then log in again")
    return f"amdgpu {host.kernel_driver('rocm') or 'of this kernel'}"


def _bundle(path: Path, gpu: host.Gpu | None) -> str:
    with transfer.proven(path) as record:
        variants = read_variants(Path(record.store_path))
    if gpu:
        target = host.target_of(gpu, variants)
        if gpu.backend == "cuda":
            host.require_driver(target, variants["cuda"].targets[target])
        return f"{path} is intact, and has code for this GPU ({target})"
    return f"{path} is intact, with code for {', '.join(name for found in variants.values() for name in found.targets)}"


def _nix() -> str:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Refusal("the pinned compilers are for x86-64 Linux; build there, and bring an export")
    program = provenance.find_nix("nix")
    if program is None:
        raise Refusal("`make build` installs it, or see https://nixos.org/download; an export runs without it")
    return program
