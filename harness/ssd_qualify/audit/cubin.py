"""An NVIDIA code object, read from its .nv.info sections. `cuobjdump -elf` prints the same records by name."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator

from .code_object import CodeObject
from .elf import Elf

_SIZED_FORMAT = 4
_MAX_THREADS, _REQUIRED_THREADS, _FRAME_SIZE, _STACK_SIZE = 0x05, 0x10, 0x11, 0x12
_PARAMETER, _LARGE_PARAMETER, _REGISTERS = 0x17, 0x45, 0x2F
# From sm_90 on, a kernel's shared section opens with what the driver reserves, which limits already leave out.
_RESERVED_SHARED = 1024


def _records(elf: Elf, section: str) -> Iterator[tuple[int, bytes]]:
    """The attribute and contents of each record that has contents."""
    data, at = elf.data(elf.sections[section]), 0
    while at < len(data):
        form, attribute, size = struct.unpack_from("<BBH", data, at)
        at += 4
        if form == _SIZED_FORMAT:
            yield attribute, data[at : at + size]
            at += size


def read(elf: Elf, entry: str) -> CodeObject:
    if f".nv.info.{entry}" not in elf.sections:
        raise ValueError(f"it has no kernel named {entry}")
    symbol = [symbol.name if symbol.is_function else None for symbol in elf.symbols()].index(entry)
    figures = {}
    for attribute, data in _records(elf, ".nv.info"):
        if attribute in (_REGISTERS, _FRAME_SIZE, _STACK_SIZE) and struct.unpack("<II", data)[0] == symbol:
            figures[attribute] = struct.unpack("<II", data)[1]
    parameters, max_threads = {}, None
    for attribute, data in _records(elf, f".nv.info.{entry}"):
        if attribute in (_PARAMETER, _LARGE_PARAMETER):
            ordinal, offset, bits = struct.unpack("<4xHHI", data)
            parameters[ordinal] = (offset, bits >> 18 if attribute == _PARAMETER else bits & 0xFFFF)
        elif attribute in (_MAX_THREADS, _REQUIRED_THREADS):
            max_threads = math.prod(struct.unpack("<III", data))
    arch = (elf.flags >> 8 if elf.abi_version >= 8 else elf.flags) & 0xFF
    shared = elf.sections.get(f".nv.shared.{entry}")
    return CodeObject(
        target=f"sm_{arch}",
        parameters=tuple(parameters[ordinal] for ordinal in range(len(parameters))),
        registers=figures[_REGISTERS],
        local_bytes=max(figures[_FRAME_SIZE], figures.get(_STACK_SIZE, 0)),
        static_shared=max(0, shared.size - (_RESERVED_SHARED if arch >= 90 else 0)) if shared else 0,
        max_threads=max_threads,
        warp_size=32,
    )
