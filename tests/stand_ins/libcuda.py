"""The torch-cuda variant on a stand-in for libcuda, taking CPU tensors for those of an H100. No kernel runs."""

import contextlib
import ctypes
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

CONTEXT = 0x7F0000000100  # of GPU 0


class Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("function", "stream", "context", "size")),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint),
        ("shared", ctypes.c_uint),
        ("parameters", ctypes.c_ubyte * 2048),
    )


class Arena:
    """A `torch.empty` that hands out the same addresses after every `rewind`, as if workspaces shared a block."""

    def __init__(self):
        self._memory, self._used = torch.zeros(1 << 24, dtype=torch.uint8), 0

    def rewind(self, to=0):
        self._used = to

    def __call__(self, size, dtype, device):
        start, count = self._used, torch.Size(size).numel() * dtype.itemsize
        self._used += count + -count % 512
        return self._memory[start : start + count].view(dtype).view(size).detach()


class Driver:
    def __init__(self, folder):
        built = folder / "libcuda_stand_in.so"
        source = Path(__file__).with_name("cuda.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", source, "-o", built], check=True)
        self.library, self.stream = ctypes.CDLL(str(built)), 0x7F00A0000000

    def variable(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def launches_of(self, call):
        """Copies of what the driver was given."""
        count = self.variable("launch_count")
        count.value = 0
        call()
        return [Launch.from_buffer_copy(seen) for seen in (Launch * 64).in_dll(self.library, "launches")[: count.value]]

    @contextlib.contextmanager
    def behind(self, k, device=None):
        """`device` is the launcher's record of another GPU to pose as."""
        modules = {name.partition(".")[2]: each for name, each in sys.modules.items() if name.startswith(k.__name__)}
        device_of, h100 = modules["runtime.device"].device_of, SimpleNamespace(major=9, minor=0)
        h100.multi_processor_count = 132
        fakes = {"device_of": lambda _: device or device_of(torch.device("cuda", 0)), "require_gpu": lambda *_: None}
        caches = device_of, modules["runtime.launcher"].load, modules["gemm.sm90"]._encoder
        patches = [
            *((each, name, fakes[name]) for each in modules.values() for name in fakes.keys() & vars(each).keys()),
            (modules["runtime.cuda"], "_library", lambda: self.library),
            (modules["runtime.cuda"], "_primary_context", lambda index: ctypes.c_void_p(CONTEXT + index)),
            (modules["runtime.cuda"], "_device", lambda index: index),
            (modules["runtime.plan_cache"], "_known", {}),
            (torch.cuda, "get_device_properties", lambda device: h100),
            (torch._C, "_cuda_getCurrentRawStream", lambda index: self.stream),
        ]
        with contextlib.ExitStack() as stack:
            for cache in caches:
                cache.cache_clear()
                stack.callback(cache.cache_clear)
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch, create=True))
            yield
