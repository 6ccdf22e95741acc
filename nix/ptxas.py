"""Assembles PTX that Triton wrote for one architecture into a cubin for a later one."""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from nvrtc import CompileError

FLAGS = ("--fmad=false", "--regAllocOptLevel=2", "-v")  # those that Triton gives it
MOST_REGISTERS = 255


class Cubin(NamedTuple):
    image: bytes
    registers: int
    local_bytes: int


def assemble(program: Path, ptx: str, target: str, max_registers: int, max_local_bytes: int) -> tuple[bytes, int]:
    """The cubin, and the cap on registers that it is to be held to.

    Left alone, ptxas guesses at an occupancy, and may spill to reach it. So it is told the route's cap if it misses
    that. The cap was chosen for other architectures: where only spilling could meet it, it is raised by a third.
    """
    raised = max_registers * 4 // 3
    attempts = [
        (max_registers, ptx, []),
        *((max_registers, _capped(ptx, max_registers), [f"--register-usage-level={level}"]) for level in (5, 0, 10)),
        (raised, _capped(ptx, raised), []),
    ]
    for cap, source, flags in attempts:
        cubin = _run(program, source, [f"--gpu-name={target}", *FLAGS, *flags])
        if cubin.registers <= cap and cubin.local_bytes <= max_local_bytes:
            break
    return cubin.image, cap  # if none fitted, the audit says so


def _capped(ptx: str, registers: int) -> str:
    return ptx.replace(".reqntid", f".maxnreg {min(registers, MOST_REGISTERS)}\n.reqntid", 1)


def _run(program: Path, ptx: str, flags: list[str]) -> Cubin:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [str(program.resolve()), *flags, "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(done.stderr)
        used = (max(map(int, re.findall(rf"(\d+) {unit}", done.stderr))) for unit in ("registers", "bytes stack frame"))
        return Cubin(Path(folder, "kernel.cubin").read_bytes(), *used)
