"""The one path from a route to a running kernel, and the record of what took it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import abi, dry_run, manifest, modes
from .compiler import compile_triton
from .cuda import CudaFunction, require_driver
from .device import Device
from .hip import HipFunction
from .interpreter import interpret
from .route import Route
from .targets import Target
from .torch_compat import current_raw_stream


class Launch(NamedTuple):
    route: str
    target: str  # "interpreter" for an interpreted launch
    origin: str  # "prebuilt", "jit", "interpreted" or "override"
    sha256: str | None  # of the bytes handed to the driver
    grid: tuple[int, int, int]


# HIP allows fewer than 2**32 threads along an axis of the grid, and a block has at most 1024.
SLICE_PROGRAMS = 2**22 - 1
MAX_PROGRAMS = 2**31 - 1  # CUDA's limit for the first axis, and that of the kernels' 32-bit program ids


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collects every launch that any thread makes inside the `with` block, in order."""
    record: list[Launch] = []
    with modes.holding(modes.records, (id(record),), record, steers=False):
        yield record


def note(entry: Launch) -> None:
    for record in tuple(modes.records.values()):
        record.append(entry)


class Kernel:
    """A route loaded on a device."""

    def __init__(self, route: Route, device: Device) -> None:
        assert device.target is not None
        if device.origin == "prebuilt":
            if device.target.backend == "cuda":
                require_driver(device.target)
            code = manifest.read_code_object(route.name, device.target.name)
        else:
            _warn_of_jit(device.target)
            code = compile_triton(route, device.target)
        self.sha256 = hashlib.sha256(code.image).hexdigest()
        self.layout = code.layout
        self.pack = abi.packer(code.layout, len(route.args)).pack
        self.function: CudaFunction | HipFunction
        if device.target.backend == "cuda":
            self.function = CudaFunction(code, device.index, route.is_dependent_on(device.target))
        else:
            self.function = HipFunction(code, device.index)


load = functools.cache(Kernel)


@functools.cache
def _warn_of_jit(target: Target) -> None:
    warnings.warn(
        f"ssd-kernels has no prebuilt code for {target.name} here, so it compiles its Triton routes on first use. "
        "They are not qualified. Load a bundle built for this GPU to avoid that.",
        stacklevel=2,
    )


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def launch(route: Route, device: Device, grid: tuple[int, int, int], values: Sequence[Any]) -> None:
    """Run `route` on torch's current stream, unless the grid's first axis is empty. `values` come from `route.bind`."""
    if modes.dry_runs and dry_run.choices() is not None:
        return
    programs = grid[0]
    if not programs:
        return
    if programs > MAX_PROGRAMS:
        raise ValueError(f"the call needs {programs} programs of {route.name}, above {MAX_PROGRAMS}; split it")
    if route.args[-1] is not abi.FIRST_PROGRAM:
        _start(route, device, grid, values)
    elif programs <= SLICE_PROGRAMS:
        _start(route, device, grid, (*values, 0))
    else:
        for first in range(0, programs, SLICE_PROGRAMS):
            _start(route, device, (min(programs - first, SLICE_PROGRAMS), grid[1], grid[2]), (*values, first))


def _start(route: Route, device: Device, grid: tuple[int, int, int], values: Sequence[Any]) -> None:
    if modes.tapes and (tape := modes.tapes.get(threading.get_ident())):
        tape.launch(route, device, grid, values)
    if device.target is None:
        interpret(route, grid, values)
        target, sha256 = "interpreter", None
    else:
        kernel = load(route, device)
        kernel.function.launch(grid, current_raw_stream(device.index), kernel.pack(*values))
        target, sha256 = device.target.name, kernel.sha256
    if modes.records:
        note(Launch(route.name, target, device.origin, sha256, grid))


def current_stream(device: Device) -> int:
    return 0 if device.target is None else current_raw_stream(device.index)


def prepare(route: Route, device: Device, grid: tuple[int, int, int], last: Sequence[Any]) -> Callable[..., None]:
    """`launch` with its `last` values packed. The result takes `current_stream` and the values before those.

    It has one buffer for parameters, so it serves one call at a time. It must not be made in a dry run.
    """
    if device.target is None:
        return lambda stream, first: _start(route, device, grid, (*first, *last))
    kernel, count = load(route, device), len(route.args) - len(last)
    pack_first, pack_last = _packers(kernel, count, len(last))
    parameters = ctypes.create_string_buffer(pack_last(*last), kernel.layout[-1].offset + kernel.layout[-1].size)
    fill = functools.partial(pack_first, parameters, 0)
    start = kernel.function.prepare(grid, parameters)
    entry = Launch(route.name, device.target.name, device.origin, kernel.sha256, grid)

    def run(stream: int, first: tuple[Any, ...]) -> None:
        fill(*first)
        start(stream)
        if modes.records:
            note(entry)

    return run


@functools.cache
def _packers(kernel: Kernel, first: int, last: int) -> tuple[Callable[..., None], Callable[..., bytes]]:
    return abi.packer(kernel.layout[:first], first).pack_into, abi.packer(kernel.layout[first:], last).pack
