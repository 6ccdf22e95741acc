"""As much of 64-bit little-endian ELF as code objects need."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SYMBOL_TABLE, _NOTE = 2, 7
_FUNCTION = 2


class Section(NamedTuple):
    name_offset: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    name: str
    is_function: bool
    section: int
    address: int
    size: int


class Elf:
    def __init__(self, image: bytes) -> None:
        if not image.startswith(b"\x7fELF\x02\x01"):
            raise ValueError("it is not a 64-bit ELF file")
        self._image, self.abi_version = image, image[8]
        self.machine, table, self.flags, step, count, names = struct.unpack_from("<18xH20xQI6xHHH", image)
        self._sections = [Section(*struct.unpack_from("<IIQQQQI", image, table + i * step)) for i in range(count)]
        strings = self.data(self._sections[names])
        self.sections = {_string(strings, section.name_offset): section for section in self._sections}

    def data(self, section: Section) -> bytes:
        if section.offset + section.size > len(self._image):
            raise ValueError("a section lies past the end of the file")
        return self._image[section.offset : section.offset + section.size]

    def symbols(self) -> Iterator[Symbol]:
        for table in self._sections:
            if table.kind == _SYMBOL_TABLE:
                strings = self.data(self._sections[table.link])
                for name, info, section, address, size in struct.iter_unpack("<IBxHQQ", self.data(table)):
                    yield Symbol(_string(strings, name), info & 15 == _FUNCTION, section, address, size)

    def contents(self, symbol: Symbol) -> bytes:
        section = self._sections[symbol.section]
        start = symbol.address - section.address
        if not 0 <= start <= section.size - symbol.size:
            raise ValueError(f"{symbol.name} lies outside its section")
        return self.data(section)[start : start + symbol.size]

    def notes(self) -> Iterator[tuple[bytes, int, bytes]]:
        """Each note's owner, type and contents."""
        for data in [self.data(section) for section in self._sections if section.kind == _NOTE]:
            at = 0
            while at < len(data):
                owner_size, size, kind = struct.unpack_from("<III", data, at)
                start = at + 12 + owner_size + -owner_size % 4
                yield data[at + 12 : at + 12 + owner_size].rstrip(b"\0"), kind, data[start : start + size]
                at = start + size + -size % 4


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(b"\0", start)].decode()
