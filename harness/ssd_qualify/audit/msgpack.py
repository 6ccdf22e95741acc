"""Decodes MessagePack, in which an hsaco holds its metadata."""

from __future__ import annotations

import io
import struct
from typing import Any

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_SIZED = {
    **{0xC4 + index: ("binary", code) for index, code in enumerate("BHI")},
    **{0xD9 + index: ("string", code) for index, code in enumerate("BHI")},
    **{0xDC + index: ("array", code) for index, code in enumerate("HI")},
    **{0xDE + index: ("map", code) for index, code in enumerate("HI")},
}


def unpack(data: bytes) -> Any:
    return _value(io.BytesIO(data))


def _number(stream: io.BytesIO, code: str) -> Any:
    return struct.unpack(f">{code}", stream.read(struct.calcsize(f">{code}")))[0]


def _value(stream: io.BytesIO) -> Any:
    tag = _number(stream, "B")
    if tag < 0x80 or tag >= 0xE0:
        return tag if tag < 0x80 else tag - 256
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in _NUMBERS:
        return _number(stream, _NUMBERS[tag])
    if tag < 0xC0:
        kind, size = ("string", tag & 31) if tag >= 0xA0 else ("array" if tag >= 0x90 else "map", tag & 15)
    elif tag in _SIZED:
        kind, size = _SIZED[tag][0], _number(stream, _SIZED[tag][1])
    else:
        raise ValueError(f"its metadata holds the unknown MessagePack tag {tag:#x}")
    if kind == "map":
        return {_value(stream): _value(stream) for _ in range(size)}
    if kind == "array":
        return [_value(stream) for _ in range(size)]
    data = _number(stream, f"{size}s")
    return data.decode() if kind == "string" else data
