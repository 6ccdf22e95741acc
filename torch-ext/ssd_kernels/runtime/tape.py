"""Writes down the launches and torch calls that a function makes, as a Python function that makes them again.

That has none of the original's branches, route selection or arithmetic on sizes. It serves other tensors with the same
shapes, strides and alignment. It is generated, since a loop over a launch's arguments costs more than the launch.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from . import modes
from .abi import TENSOR_MAP
from .cuda import NO_MAP, TensorMap, mover
from .device import Device
from .launcher import current_stream, prepare
from .route import Route

# Takes the tensors and their addresses. It has its own parameter buffers, so it serves one call at a time.
Player = Callable[[Sequence[Any], Sequence[int]], Any]

# What these tell of a tensor is the same for the next call's. Any other value that is read from one spoils the tape.
_QUERIES = {"__get__", "__len__", "dim", "element_size", "numel", "size", "stride"}
_QUERIES |= {"device", "is_contiguous", "is_floating_point"}
_CONVERSIONS = {"contiguous", "float", "to"}  # these have done nothing if they return the tensor itself


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, which a player looks up anew, since the harness replaces it to put red zones round each tensor."""
    if modes.tapes and has_torch_function_unary(shape):
        return handle_torch_function(empty, (), shape, dtype, device)  # type: ignore[no-any-return]
    return torch.empty(size=shape, dtype=dtype, device=device)  # torch parses a size by keyword about a µs sooner


def record(function: Callable[..., Any], tensors: Sequence[Any]) -> tuple[Any, Callable[[], Player] | None]:
    """`function(*tensors)`, and what makes players of it. That is None if it did what a tape cannot follow."""
    # A tensor that comes twice may not do so next time.
    tensors = [
        tensor.detach() if tensor is not None and any(tensor is other for other in tensors[:place]) else tensor
        for place, tensor in enumerate(tensors)
    ]
    tape = _Tape(tensors)
    with modes.holding(modes.tapes, (threading.get_ident(),), tape, steers=False), tape:
        result = function(*tensors)
    return result, tape.finish(result)


class _Address(int):
    """What `data_ptr` gives while a tape runs. It lies `offset` bytes from the start of the tape's tensor `number`."""

    tape: _Tape
    number: int
    offset: int

    def __new__(cls, value: int, tape: _Tape, number: int, offset: int = 0) -> _Address:
        self = super().__new__(cls, value)
        self.tape, self.number, self.offset = tape, number, offset
        return self

    def __add__(self, count: int) -> _Address:
        return _Address(int(self) + int(count), self.tape, self.number, self.offset + self._constant(count))

    def __sub__(self, count: int) -> _Address:
        return self + -self._constant(count)

    def _constant(self, count: int) -> int:
        self.tape.is_whole &= not isinstance(count, _Address)
        return int(count)


class _Tape(TorchFunctionMode):
    """In the player's source, t3 is a tensor, a3 the address of one that it was given, and c3 a constant."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__()
        self.is_whole = True
        self._given = self._count = len(tensors)
        self._numbers = {id(each): (weakref.ref(each), at) for at, each in enumerate(tensors) if each is not None}
        self._lines: list[str] = []
        self._last_line: dict[int, int] = {}  # that needs each tensor
        # A player frees a tensor after the same line. Sooner, a launch that overlaps another could get its memory.
        self._freed: dict[int, int] = {}
        self._constants: list[Any] = []
        self._makers: dict[int, Callable[[], Any]] = {}  # of the constants that each player needs for itself
        self._device: Device | None = None

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        if name == "data_ptr":
            return _Address(result, self, self._number(args[0]))
        several = isinstance(result, (tuple, list)) and bool(result) and isinstance(result[0], torch.Tensor)
        if not (several or isinstance(result, torch.Tensor) or name == "__setitem__"):
            self.is_whole &= name in _QUERIES
        elif name not in _CONVERSIONS or result is not args[0]:
            named = (f"{key}={self._spelled(value)}" for key, value in (kwargs or {}).items())
            call = f"{self._constant(function)}({', '.join([*map(self._spelled, args), *named])})"
            targets = "".join(f"{self._new(each)}, " for each in result) if several else self._new(result)
            self._lines.append(f"{targets} = {call}")
        return result

    def launch(self, route: Route, device: Device, grid: tuple[int, int, int], values: Sequence[Any]) -> None:
        if device is not self._device:
            self._device = device
            self._lines.append(f"stream = {self._constant(current_stream)}({self._constant(device)})")
        varying = 0
        for count, (argument, value) in enumerate(zip(route.args, values), 1):
            if isinstance(value, (_Address, TensorMap)):
                varying = count
            elif (argument.is_pointer and value) or (argument.type == TENSOR_MAP and value != NO_MAP):
                self.is_whole = False
        run = self._own(functools.partial(prepare, route, device, grid, values[varying:]))
        self._lines.append(f"{run}(stream, {self._spelled(tuple(values[:varying]))})")

    def finish(self, result: Any) -> Callable[[], Player] | None:
        self._lines.append(f"return {self._spelled(result)}")
        if not self.is_whole:
            return None
        for number, freed in tuple(self._freed.items()):
            line = max(freed, self._last_line[number])  # a view's address may outlive it
            if line < len(self._lines) - 1:
                self._lines[line] += f"; del t{number}"
        tensors, addresses = ("".join(f"{letter}{at}, " for at in range(self._given)) for letter in "ta")
        body = f"{tensors}= tensors", f"{addresses}= addresses", *self._lines
        constants, makers, bind = self._constants, self._makers, _compiled(len(self._constants), body)
        return lambda: bind(*[makers[at]() if at in makers else each for at, each in enumerate(constants)])

    def _spelled(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"t{self._needed(self._number(value))}"
        if isinstance(value, TensorMap):
            self.is_whole &= isinstance(value.address, _Address)
            move = self._own(functools.partial(mover, value.device_index, bytes(value)))
            return f"{move}({self._spelled(value.address)})"
        if isinstance(value, _Address):
            self.is_whole &= value.tape is self
            start = f"a{value.number}" if value.number < self._given else f"t{self._needed(value.number)}.data_ptr()"
            return f"{start} + {self._constant(value.offset)}" if value.offset else start
        if isinstance(value, list):
            return f"[{', '.join(map(self._spelled, value))}]"
        if isinstance(value, tuple) and not all(type(each) is int for each in value):
            return f"({', '.join(map(self._spelled, value))},)"
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _own(self, make: Callable[[], Any]) -> str:
        self._makers[len(self._constants)] = make
        return self._constant(None)

    def _number(self, tensor: torch.Tensor) -> int:
        number = self._find(tensor)
        self.is_whole &= number is not None
        return number or 0

    def _find(self, tensor: torch.Tensor) -> int | None:
        reference, number = self._numbers.get(id(tensor), (None, None))
        return number if reference is not None and reference() is tensor else None

    def _needed(self, number: int) -> int:
        self._last_line[number] = len(self._lines)
        return number

    def _new(self, tensor: torch.Tensor | None) -> str:
        if tensor is None or self._find(tensor) is not None:  # the result of a change in place
            return "_"
        number, self._count, freed, lines = self._count, self._count + 1, self._freed, self._lines
        self._numbers[id(tensor)] = weakref.ref(tensor, lambda _: freed.setdefault(number, len(lines) - 1)), number
        return f"t{self._needed(number)}"


@functools.lru_cache(maxsize=1024)
def _compiled(constants: int, body: tuple[str, ...]) -> Callable[..., Player]:
    """A function from the constants to a player. Calls that differ only in their sizes share it."""
    lines = "".join(f"  {line}\n" for line in body)
    names, scope = ", ".join(f"c{at}" for at in range(constants)), dict[str, Any]()
    exec(f"def bind({names}):\n def play(tensors, addresses):\n{lines} return play", scope)
    return scope["bind"]  # type: ignore[no-any-return]
