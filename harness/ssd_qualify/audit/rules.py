"""What a code object must satisfy."""

import itertools
from collections.abc import Sequence

from ..bundle import Json, oldest_cuda
from ..text import dotted
from .code_object import CodeObject, Instructions


def packed_layout(code: Json) -> list[list[int]]:
    return [[field["offset"], field["size"]] for field in code["layout"]]


def layout_problems(code: Json, parameters: Sequence[Sequence[int]]) -> list[str]:
    for index, (packed, expected) in enumerate(itertools.zip_longest(packed_layout(code), map(list, parameters))):
        if packed is None or expected is None:
            return [f"{len(code['layout'])} parameters are packed, but the kernel takes {len(parameters)}"]
        if packed != expected:
            name = code["layout"][index]["name"]
            return [f"{name} is packed at (offset, size) {tuple(packed)}, but the kernel reads {tuple(expected)}"]
    return []


def cap_problems(route: Json, code: Json, registers: int, local_bytes: int) -> list[str]:
    """A twin's tiles were chosen for another GPU, so its resources are only recorded.

    Code that was assembled from another target's PTX has its own cap on registers. nix/ptxas.py sets it.
    """
    max_registers = code.get("max_registers", route["max_registers"])
    used = {"registers": (registers, max_registers), "local bytes": (local_bytes, route["max_local_bytes"])}
    over = [f"it uses {count} {what}, above its cap of {cap}" for what, (count, cap) in used.items() if count > cap]
    return [] if code["twin"] else over


def loading_problems(target: Json, read: CodeObject) -> list[str]:
    """Why a GPU or a driver that the manifest names would refuse this cubin."""
    if read.abi_version is None:
        return []
    cuda, gpus = oldest_cuda(target), target.get("capabilities", ())
    # Version 8 came with Blackwell in CUDA 12.8, and reached older architectures in 13.0.
    newest = 8 if cuda >= ((12, 8) if int(read.target.removeprefix("sm_")) >= 100 else (13, 0)) else 7
    rules = {
        f"it has ELF ABI version {read.abi_version}, and a driver for CUDA {dotted(cuda)} reads up to {newest}": (
            read.abi_version > newest
        ),
        f"it is {read.target}a code, but must load on {', '.join(gpus)}": read.exclusive and len(gpus) > 1,
    }
    return [text for text, broken in rules.items() if broken]


def problems(route: Json, code: Json, target: Json, read: CodeObject, counts: Instructions) -> list[str]:
    """The rules that a code object breaks, in words."""
    shared = code["shared"] + read.static_shared
    rules = {
        f"it is code for {read.target}": read.target.removeprefix("sm_") != target["arch"],
        f"its warps have {read.warp_size} lanes, not {target['warp_size']}": read.warp_size != target["warp_size"],
        f"it is launched with {code['threads']} threads, but is compiled for {read.max_threads}": (
            read.max_threads not in (None, code["threads"])
        ),
        f"it needs {shared} bytes of shared memory, above {target['shared_limit']}": shared > target["shared_limit"],
        f"it spills {read.spills} registers, and declares no local memory": (
            bool(read.spills) and not route["max_local_bytes"] and not code["twin"]
        ),
        "it holds no instruction": not counts.total,
        # A twin is exempt: CDNA has MFMA for exact float32, and a twin's GPU has not.
        "it claims tensor cores, but holds no matrix instruction": (
            route["matrix_units"] and target["matrix_units"] and not code["twin"] and not counts.matrix
        ),
        f"{counts.operand_overwrites} instructions overwrite a running HGMMA's operand": counts.operand_overwrites,
        f"{counts.early_arrivals} arrivals at an mbarrier can overtake an ldmatrix": counts.early_arrivals,
        f"it holds {counts.float_atomic} floating-point atomics": counts.float_atomic,
        f"it holds {counts.compare_and_swap} compare-and-swaps, which may be floating-point atomics": (
            counts.compare_and_swap
        ),
    }
    return [
        *(text for text, broken in rules.items() if broken),
        *loading_problems(target, read),
        *layout_problems(code, read.parameters),
        *cap_problems(route, code, read.registers, read.local_bytes),
    ]
