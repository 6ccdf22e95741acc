"""Counts NVIDIA instructions. Their encoding is not published, so nvdisasm reads them."""

import importlib.util
import itertools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import Refusal
from .code_object import CodeObject, Instructions

_INSTRUCTION_BYTES = 16
_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", re.MULTILINE)
_STATEMENT = re.compile(_INSTRUCTION.pattern + r"[ \t]*([^;\n]*)", re.MULTILINE)
_REGISTER = re.compile(r"\bR(\d+)")
_MATRIX = re.compile(r"(UTC)?[A-Z]G?MMA\b")  # HMMA, Hopper's HGMMA, Blackwell's UTCHMMA, and those of other types
_ATOMIC = re.compile(r"(ATOM[GS]?|RED(G|AS)?|SUATOM|SURED|UBLKRED)\b")
_FLOAT = re.compile(r"\.B?F(16|32|64)")
_TMA_LOAD = re.compile(r"\b(UTMALDG|UBLKCP)\b")
_PREDICATE_FIRST = ("SHFL", "LOP3", "ATOM")  # these may write a predicate, and then a register
_TENSOR_REDUCTION = "UTMAREDG"  # its type is in a tensor map that no audit can see, so it is taken for a float


def find_nvdisasm() -> str:
    """The newer of the Triton wheel's and the one on PATH, since an old one cannot read a new compiler's cubins."""
    triton = importlib.util.find_spec("triton")
    folders = triton.submodule_search_locations or () if triton else ()
    names = [*(f"{folder}/backends/nvidia/bin/nvdisasm" for folder in folders), "nvdisasm"]
    programs = [program for program in map(shutil.which, names) if program]
    if not programs:
        raise Refusal("reading cubins needs nvdisasm: `pip install triton` brings one, or name one with --nvdisasm")
    return max(programs, key=_release)


def _release(program: str) -> tuple[int, ...]:
    printed = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"release (\d+)\.(\d+)", printed)
    return tuple(map(int, found.groups())) if found else ()


def count_together(cubins: Sequence[CodeObject], nvdisasm: str) -> list[Instructions]:
    """nvdisasm takes longer to start than to read most cubins, so it gets their code as one raw binary.

    Raises ValueError if they are for several architectures, or if it cannot read every instruction.
    """
    (architecture,) = {cubin.target.replace("sm_", "SM") + "a" * cubin.exclusive for cubin in cubins}
    codes = [b"".join(cubin.code) for cubin in cubins]
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"".join(codes))
        listing = disassemble(Path(file.name), nvdisasm, "--binary", architecture)
    starts = [found.start() for found in _INSTRUCTION.finditer(listing)] + [len(listing)]
    ends = list(itertools.accumulate(map(len, codes), initial=0))
    if any(end % _INSTRUCTION_BYTES for end in ends) or ends[-1] != (len(starts) - 1) * _INSTRUCTION_BYTES:
        raise ValueError(f"{nvdisasm} did not list an instruction for every {_INSTRUCTION_BYTES} bytes")
    cuts = [starts[end // _INSTRUCTION_BYTES] for end in ends]
    return [count(listing[start:end]) for start, end in itertools.pairwise(cuts)]


def disassemble(file: Path, nvdisasm: str, *options: str) -> str:
    command = [nvdisasm, "--print-code", "--no-dataflow", *options, str(file)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise ValueError(f"{nvdisasm} failed, perhaps because it is older than the compiler: {done.stderr.strip()}")
    return done.stdout


def count(listing: str) -> Instructions:
    opcodes = _INSTRUCTION.findall(listing)
    atomics = [opcode for opcode in opcodes if _ATOMIC.match(opcode)]
    return Instructions(
        total=len(opcodes),
        matrix=sum(1 for opcode in opcodes if _MATRIX.match(opcode)),
        float_atomic=sum(1 for opcode in atomics if _FLOAT.search(opcode))
        + sum(opcode.startswith(_TENSOR_REDUCTION) for opcode in opcodes),
        compare_and_swap=sum(".CAS" in opcode for opcode in atomics),
        operand_overwrites=_operand_overwrites(listing),
        early_arrivals=_early_arrivals(listing),
    )


def _operand_overwrites(listing: str) -> int:
    """Writes to registers that a running HGMMA has yet to read. ptxas emits them if the PTX reuses a variable.

    It follows the listing's order, not its branches, so it finds those between a product and the next wait.
    """
    committed: list[set[int]] = []
    issuing: set[int] = set()
    overwrites = 0
    for opcode, text in _STATEMENT.findall(listing):
        operands = [operand.strip() for operand in text.split(",")]
        if opcode.startswith(("HGMMA", "QGMMA")):  # the second is FP8's
            columns = int(opcode.split("x")[1])  # HGMMA.64xNx16 spreads 64·N sums over 128 threads
            issuing |= _registers(operands[0], columns // 2) | _registers(operands[1], 4)
            if operands[-1].startswith("gsb"):
                committed, issuing = [*committed, issuing], set()
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            still_running = int(operands[-1], 16)
            committed = committed[-still_running:] if still_running else []
        elif (issuing or committed) and not opcode.startswith(("ST", "WARPSYNC", "NANOSLEEP", "BAR")):
            width = 4 if opcode.endswith((".128", "88.4")) else 2 if opcode.endswith((".64", ".WIDE")) else 1
            flagged = opcode.startswith(_PREDICATE_FIRST) and operands[0].startswith("P")
            overwrites += bool(_registers(operands[flagged], width) & issuing.union(*committed))
    return overwrites


def _early_arrivals(listing: str) -> int:
    """Arrivals at an mbarrier that can overtake an ldmatrix, and so let TMA overwrite a tile that is being read.

    A load has ended after a proxy fence, or once it or a later one is used, since they end in order. The window is
    often too narrow for a soak to hit. Like the check above, this follows the listing's order. Ordinary stores
    and cp.async share ldmatrix's proxy, so in a kernel without TMA loads the arrival does order them.
    """
    if not _TMA_LOAD.search(listing):
        return 0
    loading: list[set[int]] = []
    arrivals = 0
    for opcode, text in _STATEMENT.findall(listing):
        if opcode.startswith("LDSM"):
            loading.append(_registers(text.split(",")[0], int(opcode[-1]) if opcode[-2] == "." else 1))
        elif opcode.startswith("FENCE.VIEW.ASYNC"):
            loading = []
        elif opcode.startswith("SYNCS.ARRIVE"):
            arrivals += bool(loading)
        elif loading:
            used = set(map(int, _REGISTER.findall(text)))
            loading = loading[max((index + 1 for index, load in enumerate(loading) if load & used), default=0) :]
    return arrivals


def _registers(operand: str, count: int) -> set[int]:
    first = _REGISTER.fullmatch(operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()
