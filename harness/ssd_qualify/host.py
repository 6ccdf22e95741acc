"""What this host can run: a GPU that torch can use, or the interpreter."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .bundle import Json, Variant, oldest_cuda, torch_backend
from .errors import Refusal
from .text import dotted

ROOT = Path("/")
NVIDIA_DRIVERS: dict[tuple[int, ...], int] = {(12, 0): 525, (12, 8): 570, (13, 0): 580}  # the first for each CUDA
_PCI_VENDORS = {"0x10de": "cuda", "0x1002": "rocm"}
_PCI_CLASSES = ("0x03", "0x12")  # display controllers and processing accelerators
_DRIVER_FILES = {"cuda": ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so.1"), "rocm": ("dev/kfd",)}
_DRIVER_VERSIONS = {"cuda": "proc/driver/nvidia/version", "rocm": "sys/module/amdgpu/version"}
_VENDORS = {"cuda": "NVIDIA", "rocm": "AMD"}
_HIDING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_TRITON_NAMES = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
_MAX_JOBS = 12  # processes take turns on a GPU, so more of them only queue
_BYTES_PER_JOB = 4 << 30


@dataclass(frozen=True)
class Gpu:
    backend: str
    name: str
    architecture: str  # "9.0", or "gfx942"
    processors: int  # SMs, or AMD's compute units
    memory_bytes: int


def find_gpu() -> Gpu | None:
    """Torch's first GPU, or None on a host that has none. A GPU that torch cannot use is refused."""
    import torch

    backend = torch_backend()
    if torch.cuda.is_available():
        found = torch.cuda.get_device_properties(0)
        architecture = found.gcnArchName.split(":")[0] if backend == "rocm" else f"{found.major}.{found.minor}"
        return Gpu(backend, found.name, architecture, found.multi_processor_count, found.total_memory)
    present = backends_present()
    if not present:
        return None
    if backend in present and (torch.version.hip or torch.version.cuda):
        hidden = [f"{name}={os.environ[name]!r}" for name in _HIDING_VARIABLES if name in os.environ]
        advice = (
            f"{hidden[0]} may hide it" if hidden else "install or update its driver, and give this user access to it"
        )
    else:
        backend = min(present)
        advice = torch_advice(backend)
    raise Refusal(f"this host has an {_VENDORS[backend]} GPU that torch {torch.__version__} cannot use: {advice}")


def torch_advice(backend: str) -> str:
    platform = "ROCm" if backend == "rocm" else "CUDA"
    return f"install a {platform} build of torch 2.8 or later for this GPU (https://pytorch.org/get-started/locally/)"


def backends_present() -> set[str]:
    """Whose GPUs the kernel shows, with or without a driver."""
    present = {backend for backend, globs in _DRIVER_FILES.items() if any(any(ROOT.glob(glob)) for glob in globs)}
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor in _PCI_VENDORS and kind.startswith(_PCI_CLASSES):
                present.add(_PCI_VENDORS[vendor])
    return present


def require_interpreter() -> None:
    for package in ("triton", "numpy"):
        if importlib.util.find_spec(package) is None:
            raise Refusal(f"with no GPU the kernels run in Triton's interpreter, which needs `pip install {package}`")
    triton, numpy = release_of(*_TRITON_NAMES), release_of("numpy")
    # Before 3.7, the interpreter takes a loop's bounds from arrays of one element, which numpy 2.4 no longer allows.
    if triton and triton < (3, 7) and numpy >= (2, 4):
        raise Refusal("before Triton 3.7, its interpreter needs an older numpy: `pip install 'numpy<2.4'`")


def release_of(*names: str) -> tuple[int, ...]:
    """Of the first that is installed. It is not imported, since Triton reads TRITON_INTERPRET when it is."""
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(name))[:3]))
    return ()


def target_of(gpu: Gpu, variants: dict[str, Variant]) -> str:
    """The target whose code this GPU loads. Every launch is later held to this answer."""
    if variant := variants.get(gpu.backend):
        for name, target in variant.targets.items():
            if gpu.architecture in (target["arch"], *variant.capabilities(name)):
                return name
    built = ", ".join(name for variant in variants.values() for name in variant.targets)
    raise Refusal(
        f"the bundle has no prebuilt code for {gpu.name} ({gpu.architecture}), only for {built}. Its routes would "
        "be compiled on first use (jit), which is never qualified; `nix build .#all` covers more GPUs"
    )


def require_driver(name: str, target: Json) -> None:
    """Refuses an NVIDIA driver that is too old for this target's code."""
    api, needed = cuda_api(), oldest_cuda(target)
    if api and api < needed:
        driver = f"NVIDIA's driver {NVIDIA_DRIVERS[needed]} or later" if needed in NVIDIA_DRIVERS else "a newer one"
        raise Refusal(
            f"this host's driver, for CUDA {dotted(api)}, is too old for the bundle's {name} code, "
            f"which needs CUDA {dotted(needed)}: install {driver}"
        )


def driver_of(gpu: Gpu) -> Json:
    """The kernel driver's version and the newest API that it serves, each None where the host does not say."""
    import torch

    if gpu.backend == "rocm":
        return {"version": kernel_driver("rocm"), "api": f"HIP {torch.version.hip}"}
    api = cuda_api()
    return {"version": kernel_driver("cuda"), "api": f"CUDA {api[0]}.{api[1]}" if api else None}


def kernel_driver(backend: str) -> str | None:
    with contextlib.suppress(OSError):
        found = re.search(r"\b\d+\.\d+(\.\d+)*", (ROOT / _DRIVER_VERSIONS[backend]).read_text())
        return found[0] if found else None
    return None


def cuda_api() -> tuple[int, int] | None:
    number = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def cores() -> int:
    return len(os.sched_getaffinity(0))


def default_jobs(gpu: Gpu | None) -> int:
    if gpu is None:
        return min(cores(), _MAX_JOBS)
    return max(1, min(cores() * 3 // 4, _MAX_JOBS, gpu.memory_bytes // _BYTES_PER_JOB))
