"""One entry for both vendors' code objects."""

from __future__ import annotations

import struct

from . import cubin, hsaco
from .code_object import CodeObject
from .elf import Elf

_READERS = {190: cubin.read, 224: hsaco.read}  # by EM_CUDA and EM_AMDGPU


def read_code_object(image: bytes, entry: str) -> CodeObject:
    """Raises ValueError if `image` is no sound code object with a kernel named `entry`."""
    try:
        elf = Elf(image)
        if elf.machine not in _READERS:
            raise ValueError(f"it is for machine {elf.machine}, not for a GPU")
        return _READERS[elf.machine](elf, entry)
    except (struct.error, LookupError, OverflowError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from error
