"""A route: one compiled kernel, declared once for the build, for dispatch and for the harness."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from .abi import Arg, Field, binder
from .targets import HOPPER, Target

DTYPES = ("bf16", "fp16", "fp32")


@dataclass(frozen=True)
class TritonSource:
    """`module` is relative to the package. `constants` are the kernel's trailing constexpr parameters.

    A `dependent` kernel is like a CudaSource's, but only on Hopper, where its constant DEPENDENT is made true.
    """

    module: str
    function: str
    constants: Mapping[str, Any] = field(default_factory=dict)
    warps: int = 4
    stages: int = 1
    dependent: bool = False


@dataclass(frozen=True)
class CudaSource:
    """`file` is relative to csrc/. `shared` is the dynamic shared memory of a launch, in bytes.

    A `dependent` kernel may overlap the one before it in the stream. See csrc/ptx/griddepcontrol.cuh.
    """

    file: str
    function: str
    defines: Mapping[str, Any]
    threads: int
    shared: int = 0
    dependent: bool = False


@dataclass(frozen=True, eq=False)
class Route:
    """
    slots:    the launches it can serve, each "<operation>.<step>".
    admits:   which requests it takes. "dtype": "bf16" asks for that value and "max_dstate": 128 for a
              dstate of at most 128. The first route of the table that admits a request is selected.
    targets:  where it can be selected.
    family:   the module of its operation that launches it: "portable", or one for a GPU generation, such as "sm90".
    twin_on:  where it is built only to be qualified in place of its own targets, and never selected.
    agrees_with:  the route of another slot whose bits it gives. To force it as a twin, force that one too.
    tile:     the extents that one program covers, so that the harness can probe their edges.
    matrix_units:  it uses tensor cores on every target that has them. The audit holds it to that.
    scales_state:  it takes a float32 state beyond fp16's range. The harness holds it to that.
    max_registers, max_local_bytes:  caps for one thread, on `targets`. Twins are only recorded. For a Triton kernel
              that needs many resident warps, take the next count beyond which an NVIDIA SM holds fewer: 64, 72,
              80, 96, 128 or 168. A CUDA C++ kernel has launch bounds for that.
    """

    name: str
    slots: tuple[str, ...]
    admits: Mapping[str, Any]
    source: TritonSource | CudaSource
    args: tuple[Arg, ...]
    targets: tuple[str, ...]
    twin_on: tuple[str, ...] = ()
    tile: Mapping[str, int] = field(default_factory=dict)
    family: str = "portable"
    matrix_units: bool = False
    scales_state: bool = False
    max_registers: int = 256
    max_local_bytes: int = 0
    agrees_with: str = ""

    @functools.cached_property
    def bind(self) -> Callable[..., tuple[Any, ...]]:
        """Takes the arguments by name, and returns their values as `launch` takes them."""
        return binder(self.name, self.args)

    def is_dependent_on(self, target: Target) -> bool:
        return self.source.dependent and target.name in HOPPER

    def declines(self, request: Mapping[str, Any]) -> str | None:
        """Why this route cannot take the request, or None if it can."""
        for key, wanted in self.admits.items():
            if key.startswith("max_"):
                if request[key[4:]] > wanted:
                    return f"{key[4:]} is {request[key[4:]]}, above its {wanted}"
            elif request[key] != wanted:
                return f"{key} is {request[key]}, not its {wanted}"
        return None

    def describe(self) -> dict[str, Any]:
        """The route as the manifest records it."""
        language = "triton" if isinstance(self.source, TritonSource) else "cuda"
        arguments = tuple({"name": each.name, "type": each.type, "multiple_of": each.multiple_of} for each in self.args)
        return {**asdict(self), "args": arguments, "language": language}


@dataclass(frozen=True)
class CodeObject:
    """A route compiled for one target, with all that a launch needs to know."""

    image: bytes
    entry: str
    threads: int
    shared: int
    layout: tuple[Field, ...]
    ptx: str = ""  # that Triton assembled it from
