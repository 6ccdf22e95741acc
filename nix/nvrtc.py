"""Compiles CUDA C++ to a cubin with NVRTC, which needs no host compiler, no CUDA headers and no GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# With contraction off, a multiply and an add round once only where the source says `fmaf`.
FLAGS = ("-std=c++17", "--fmad=false", "--ptxas-options=-v")


class CompileError(Exception):
    pass


def options(target: str, defines: Mapping[str, Any]) -> list[str]:
    macros = [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]
    return [f"--gpu-architecture={target}", *FLAGS, *macros]


def compile_cubin(libraries: Path, csrc: Path, file: str, flags: list[str]) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's log."""
    # NVRTC opens its builtins by name, which finds a library that is already loaded.
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(next(libraries.glob("libnvrtc.so.*"))))
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    program = ctypes.c_void_p()

    def check(status: int, log: str = "") -> None:
        if status:
            raise CompileError(f"{file}: {nvrtc.nvrtcGetErrorString(status).decode()}\n{log}")

    def read(what: str) -> bytes:
        size = ctypes.c_size_t()
        check(getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return buffer.raw

    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), (csrc / file).read_bytes(), file.encode(), 0, None, None))
    try:
        encoded = [flag.encode() for flag in (*flags, f"--include-path={csrc}")]
        status = nvrtc.nvrtcCompileProgram(program, len(encoded), (ctypes.c_char_p * len(encoded))(*encoded))
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        check(status, log)
        return read("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
