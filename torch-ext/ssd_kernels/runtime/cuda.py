"""The CUDA driver API, through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from .route import CodeObject
from .targets import Target

_INVALID_VALUE = 1
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_LOCAL_SIZE_BYTES, _NUM_REGS, _MAX_DYNAMIC_SHARED = 3, 4, 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_ELF_ABI_VERSION = 8  # its place in a cubin
_FIRST_DRIVERS = {"12.0": 525, "12.8": 570, "13.0": 580}
_Extra: Any = c_char_p * 5  # takes an address, or a bytes object with no copy
_Device: Any = c_int * 1


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    _check(library, "cuInit", library.cuInit(0))
    _require_cuda(library, "12.0", "ssd-kernels")  # for cuLibraryLoadData and tensor maps
    return library


def _check(library: ctypes.CDLL, call: str, status: int) -> None:
    if status:
        text = c_char_p()
        library.cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{call} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


def _call(name: str, *arguments: Any) -> None:
    library = _library()
    _check(library, name, getattr(library, name)(*arguments))


def require_driver(target: Target) -> None:
    _require_cuda(_library(), target.cuda, f"ssd-kernels' code for {target.name}")


def _require_cuda(library: ctypes.CDLL, needed: str, subject: str, other_remedy: str = "") -> None:
    version = c_int()
    _check(library, "cuDriverGetVersion", library.cuDriverGetVersion(byref(version)))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if (major, minor) < tuple(map(int, needed.split("."))):
        raise RuntimeError(
            f"{subject} needs a driver for CUDA {needed} or later, and this one is for CUDA {major}.{minor}; "
            f"install NVIDIA's driver {_FIRST_DRIVERS[needed]} or later{other_remedy}"
        )


@functools.cache
def _device(index: int) -> int:
    device = c_int()
    _call("cuDeviceGet", byref(device), index)
    return device.value


@functools.cache
def _primary_context(index: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(index))
    return context


@contextlib.contextmanager
def _entered(index: int) -> Iterator[None]:
    """The context that torch would use: the current one if it is this device's, else the primary one.

    A green context has a default stream of its own, so leaving it would also leave torch's current stream.
    """
    current = _Device()
    if not _library().cuCtxGetDevice(current) and current[0] == _device(index):
        yield
        return
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (("sizes", c_uint32 * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint32))


_DEPENDENT = _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))


def _launch_dependent(kernel: c_void_p, *arguments: Any) -> int:
    """`cuLaunchKernel`, as a programmatic dependent launch."""
    config = _LaunchConfig(arguments[:7], arguments[7], ctypes.addressof(_DEPENDENT), 1)
    return int(_library().cuLaunchKernelEx(byref(config), kernel, *arguments[8:]))


class CudaFunction:
    """A code object loaded for one device. It stays loaded, because captured graphs may refer to it.

    It is a context-independent `CUkernel`, which runs in its stream's context, or in the current one on the default
    stream. A module's `CUfunction` would belong to the context that loaded it.
    """

    def __init__(self, code: CodeObject, index: int, dependent: bool = False) -> None:
        self._library, self._index, self._device = _library(), index, _device(index)
        self._dependent = dependent
        self._block = code.threads, 1, 1, code.shared
        self._size = c_size_t(code.layout[-1].offset + code.layout[-1].size)
        self._idle: list[tuple[Any, Any, Any]] = []
        self._handle = c_void_p()
        try:
            with _entered(index):
                self._load(code)
        except RuntimeError:
            # Compiled on first use, the code is that of Triton's own ptxas, which may be newer than the driver.
            if code.ptx and code.image[_ELF_ABI_VERSION] >= 8:
                _require_cuda(self._library, "13.0", "this Triton's code", ", or load a bundle built for this GPU")
            raise

    def _load(self, code: CodeObject) -> None:
        loaded = c_void_p()
        _call("cuLibraryLoadData", byref(loaded), code.image, None, None, 0, None, None, 0)
        _call("cuLibraryGetKernel", byref(self._handle), loaded, code.entry.encode())
        _call("cuKernelSetAttribute", _MAX_DYNAMIC_SHARED, code.shared, self._handle, self._device)
        self._function()  # the driver loads lazily, and an image that it refuses should fail here

    def _function(self) -> c_void_p:
        """The kernel in the current context."""
        function = c_void_p()
        _call("cuKernelGetFunction", byref(function), self._handle)
        return function

    def launch(self, grid: tuple[int, int, int], stream: int, parameters: bytes) -> None:
        # The driver reads these while other threads run, so a launch takes a set for itself. Making one costs a µs.
        try:
            handle, extra, current = spare = self._idle.pop()
        except IndexError:
            handle, extra, current = spare = self._cells(None)
        handle.value, extra[1] = stream, parameters
        self._start((self._handle, *grid, *self._block, handle, None, extra), current)
        self._idle.append(spare)

    def prepare(self, grid: tuple[int, int, int], parameters: ctypes.Array[Any]) -> Callable[[int], None]:
        """`launch` on a given stream, of what `parameters` then holds. One thread at a time may make it."""
        handle, extra, current = self._cells(ctypes.cast(parameters, c_char_p))
        arguments, start = (self._handle, *grid, *self._block, handle, None, extra), self._start

        def launch(stream: int) -> None:
            handle.value = stream
            start(arguments, current)

        return launch

    def _cells(self, parameters: c_char_p | None) -> tuple[Any, Any, Any]:
        """A launch's stream handle, the list that names its parameters, and the `current` of `_start`."""
        extra = _Extra(_BUFFER_POINTER, parameters, _BUFFER_SIZE, ctypes.addressof(self._size), _END)
        return c_void_p(), extra, _Device()

    def _start(self, arguments: tuple[Any, ...], current: Any) -> None:
        """`current` is room for the device of the thread's context. A new thread has none."""
        library = self._library
        start = _launch_dependent if self._dependent else library.cuLaunchKernel
        # Declared argument types would cost more than the rest of a launch. Plain integers pass as 32 bits.
        if library.cuCtxGetDevice(current) or current[0] != self._device:
            with _entered(self._index):
                status = start(*arguments)
        else:
            status = start(*arguments)
        if status:
            _check(library, "cuLaunchKernel", status)

    def resources(self) -> dict[str, Any]:
        """What the driver says of the loaded function. `parameters` holds (offset, size) pairs."""
        registers, local, offset, size = c_int(), c_int(), c_size_t(), c_size_t()
        parameters: list[tuple[int, int]] | None = None
        with _entered(self._index):
            function = self._function()
            _call("cuFuncGetAttribute", byref(registers), _NUM_REGS, function)
            _call("cuFuncGetAttribute", byref(local), _LOCAL_SIZE_BYTES, function)
            if hasattr(self._library, "cuFuncGetParamInfo"):  # since CUDA 12.4
                parameters = []
                while True:
                    index = c_size_t(len(parameters))
                    status = self._library.cuFuncGetParamInfo(function, index, byref(offset), byref(size))
                    if status == _INVALID_VALUE:  # past the last one
                        break
                    _check(self._library, "cuFuncGetParamInfo", status)
                    parameters.append((offset.value, size.value))
        return {"registers": registers.value, "local_bytes": local.value, "parameters": parameters}


class TensorMap(bytes):
    """It keeps what it was encoded with, so that a tape can tell which tensor it describes."""

    device_index: int
    address: int


def mover(index: int, encoded: bytes) -> Callable[[int], bytes]:
    """Gives the same tensor map for another address, sooner than encoding it. One thread at a time may use it."""
    room, cell, replace = _MapBuffer(), c_void_p(), _library().cuTensorMapReplaceAddress
    buffer = _Map.from_buffer(room, -ctypes.addressof(room) % 64)
    buffer.raw = encoded

    def moved(address: int) -> bytes:
        cell.value = address
        if replace(buffer, cell):  # a new thread has no context
            with _entered(index):
                _call("cuTensorMapReplaceAddress", buffer, cell)
        return buffer.raw

    return moved


def encode_tensor_map(
    index: int,
    address: int,
    extents: tuple[int, ...],
    byte_strides: tuple[int, ...],
    box: tuple[int, ...],
    element_bytes: int = 2,
) -> TensorMap:
    """A TMA tensor map, innermost axis first, with the 128-byte swizzle and zero fill.

    `byte_strides` leaves out the innermost axis, which is contiguous.
    """
    data_type, rank, geometry = _map_geometry(extents, byte_strides, box, element_bytes)
    buffer = _MapBuffer()
    start = -ctypes.addressof(buffer) % 64
    arguments = byref(buffer, start), data_type, rank, c_void_p(address), *geometry
    if _library().cuTensorMapEncodeTiled(*arguments):  # a new thread has no context
        with _entered(index):
            _call("cuTensorMapEncodeTiled", *arguments)
    encoded = TensorMap(buffer.raw[start : start + 128])
    encoded.device_index, encoded.address = index, address
    return encoded


NO_MAP = bytes(128)  # for an absent or empty tensor, whose map no kernel uses
_Map, _MapBuffer = ctypes.c_char * 128, ctypes.c_char * (128 + 64)


@functools.lru_cache(maxsize=4096)
def _map_geometry(
    extents: tuple[int, ...], byte_strides: tuple[int, ...], box: tuple[int, ...], element_bytes: int
) -> tuple[int, int, tuple[Any, ...]]:
    """Making these arrays takes longer than the driver takes to encode them."""
    unsigned = {1: 0, 2: 1, 4: 2}[element_bytes]
    no_interleave, swizzle_128, promote_128, fill_zero = 0, 3, 2, 0
    rank = len(extents)
    sizes = (c_uint64 * rank)(*extents), (c_uint64 * (rank - 1))(*byte_strides)
    steps = (c_uint32 * rank)(*box), (c_uint32 * rank)(*[1] * rank)
    return unsigned, rank, (*sizes, *steps, no_interleave, swizzle_128, promote_128, fill_zero)
