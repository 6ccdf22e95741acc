"""Compiles a Triton route to a code object: ahead of time in the build, or on first use without one."""

from __future__ import annotations

import importlib
from typing import Any

from .abi import Arg, layout
from .route import CodeObject, Route, TritonSource
from .targets import Target


def triton_function(source: TritonSource) -> Any:
    return getattr(importlib.import_module(f"..{source.module}", __package__), source.function)


def compile_triton(route: Route, target: Target) -> CodeObject:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    source = route.source
    if not isinstance(source, TritonSource):
        raise ValueError(f"route {route.name} is CUDA C++, which only the Nix build compiles")
    function = triton_function(source)
    signature = {argument.name: argument.type for argument in route.args}
    declared = [*signature, *source.constants]
    if declared[: len(signature)] != function.arg_names[: len(signature)] or set(declared) != set(function.arg_names):
        raise ValueError(f"route {route.name} declares {declared}, but its kernel takes {function.arg_names}")
    signature.update(dict.fromkeys(function.arg_names[len(signature) :], "constexpr"))
    hints = {
        (index,): [["tt.divisibility", argument.multiple_of]]
        for index, argument in enumerate(route.args)
        if argument.multiple_of > 1
    }
    is_cuda, constants = target.backend == "cuda", dict(source.constants)
    if route.is_dependent_on(target):
        constants["DEPENDENT"] = True
    kernel = triton.compile(
        ASTSource(function, signature, constants, hints),
        target=GPUTarget("cuda" if is_cuda else "hip", int(target.arch) if is_cuda else target.arch, target.warp_size),
        # Without fusion, a multiply and an add round once only where the source says `tl.fma`.
        options={"num_warps": source.warps, "num_stages": source.stages, "enable_fp_fusion": False},
    )
    metadata = kernel.metadata
    if getattr(metadata, "global_scratch_size", 0) or getattr(metadata, "profile_scratch_size", 0):
        raise ValueError(f"route {route.name} needs Triton's scratch memory, which the launcher does not supply")
    if metadata.shared > target.shared_limit:
        raise ValueError(
            f"route {route.name} needs {metadata.shared} bytes of shared memory, above {target.shared_limit}"
        )
    # Triton appends a pointer for each kind of scratch memory that its version knows. They stay null.
    scratch = [Arg("global_scratch", "*i8")]
    if hasattr(metadata, "profile_scratch_size"):
        scratch.append(Arg("profile_scratch", "*i8"))
    return CodeObject(
        image=kernel.asm["cubin" if is_cuda else "hsaco"],
        entry=metadata.name,
        threads=metadata.num_warps * target.warp_size,
        shared=metadata.shared,
        layout=layout([*route.args, *scratch], target),
        ptx=kernel.asm["ptx"] if is_cuda else "",
    )
