"""An AMD code object, read from its own metadata note."""

from __future__ import annotations

from typing import Any

from . import msgpack
from .code_object import CodeObject
from .elf import Elf

_METADATA_NOTE = (b"AMDGPU", 32)


def metadata(elf: Elf) -> dict[str, Any]:
    for owner, kind, data in elf.notes():
        if (owner, kind) == _METADATA_NOTE:
            return msgpack.unpack(data)
    raise ValueError("it has no AMDGPU metadata")


def read(elf: Elf, entry: str) -> CodeObject:
    notes = metadata(elf)
    kernels = {kernel[".name"]: kernel for kernel in notes["amdhsa.kernels"]}
    functions = {symbol.name: symbol for symbol in elf.symbols() if symbol.is_function}
    if entry not in kernels or entry not in functions:
        raise ValueError(f"it has no kernel named {entry}")
    kernel = kernels[entry]
    # The runtime fills in hidden arguments itself.
    explicit = [argument for argument in kernel.get(".args", ()) if not argument[".value_kind"].startswith("hidden_")]
    return CodeObject(
        target=notes["amdhsa.target"].partition(":")[0].rpartition("-")[2],  # amdgcn-amd-amdhsa--gfx942:xnack-
        parameters=tuple((argument[".offset"], argument[".size"]) for argument in explicit),
        registers=kernel[".vgpr_count"],
        local_bytes=kernel[".private_segment_fixed_size"],
        static_shared=kernel[".group_segment_fixed_size"],
        max_threads=kernel[".max_flat_workgroup_size"],
        warp_size=kernel[".wavefront_size"],
        spills=kernel.get(".vgpr_spill_count", 0),
        scalar_spills=kernel.get(".sgpr_spill_count", 0),
        code=tuple(elf.contents(symbol) for symbol in functions.values()),
    )
