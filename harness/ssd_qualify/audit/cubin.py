"""An NVIDIA code object, read from its .nv.info sections. `cuobjdump -elf` prints the same records by name."""

import math
import struct
from collections.abc import Iterator

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from . import elf
from .code_object import CodeObject

_SIZED_FORMAT = 4
_MAX_THREADS, _REQUIRED_THREADS, _FRAME_SIZE, _STACK_SIZE = 0x05, 0x10, 0x11, 0x12
_PARAMETER, _LARGE_PARAMETER, _REGISTERS = 0x17, 0x45, 0x2F
_EXCLUSIVE_RECORD = bytes([2, 0x09, 1])  # one byte, EICOMPAT_ATTR_CUDA_ACCELERATOR_TARGET, true
# From sm_90 on, a kernel's shared section opens with what the driver reserves, which limits already leave out.
_RESERVED_SHARED = 1024


def _records(file: ELFFile, section: str) -> Iterator[tuple[int, bytes]]:
    """The attribute and contents of each record that has contents."""
    data, at = elf.data(file.get_section_by_name(section)), 0
    while at < len(data):
        form, attribute, size = struct.unpack_from("<BBH", data, at)
        at += 4
        if form == _SIZED_FORMAT:
            yield attribute, data[at : at + size]
            at += size


def _is_exclusive(file: ELFFile) -> bool:
    """CUDA 12 says so in the header's flags, and CUDA 13 in a record of .nv.compat."""
    if file["e_flags"] & (0x8 if file["e_ident"]["EI_ABIVERSION"] >= 8 else 0x800):
        return True
    section = file.get_section_by_name(".nv.compat")
    return section is not None and elf.data(section).startswith(_EXCLUSIVE_RECORD)


def read(file: ELFFile, entry: str) -> CodeObject:
    if not file.has_section(f".nv.info.{entry}"):
        raise ValueError(f"it has no kernel named {entry}")
    symbol, _ = elf.functions(file)[entry]
    figures = {}
    for attribute, data in _records(file, ".nv.info"):
        if attribute in (_REGISTERS, _FRAME_SIZE, _STACK_SIZE) and struct.unpack("<II", data)[0] == symbol:
            figures[attribute] = struct.unpack("<II", data)[1]
    parameters, max_threads = {}, None
    for attribute, data in _records(file, f".nv.info.{entry}"):
        if attribute in (_PARAMETER, _LARGE_PARAMETER):
            ordinal, offset, bits = struct.unpack("<4xHHI", data)
            parameters[ordinal] = (offset, bits >> 18 if attribute == _PARAMETER else bits & 0xFFFF)
        elif attribute in (_MAX_THREADS, _REQUIRED_THREADS):
            max_threads = math.prod(struct.unpack("<III", data))
    abi_version = file["e_ident"]["EI_ABIVERSION"]
    arch = file["e_flags"] >> (8 if abi_version >= 8 else 0) & 0xFF
    shared = file.get_section_by_name(f".nv.shared.{entry}")
    return CodeObject(
        target=f"sm_{arch}",
        parameters=tuple(parameters[ordinal] for ordinal in range(len(parameters))),
        registers=figures[_REGISTERS],
        local_bytes=max(figures[_FRAME_SIZE], figures.get(_STACK_SIZE, 0)),
        static_shared=max(0, shared["sh_size"] - (_RESERVED_SHARED if arch >= 90 else 0)) if shared else 0,
        max_threads=max_threads,
        warp_size=32,
        code=tuple(
            elf.data(section) for section in file.iter_sections() if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
        ),
        abi_version=abi_version,
        exclusive=_is_exclusive(file),
    )
