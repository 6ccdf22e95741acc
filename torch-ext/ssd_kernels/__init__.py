"""Mamba-2 (SSD) scan and GEMM kernels for CUDA and ROCm, with reproducible bits."""

from .explanation import explain
from .gemm.api import batched_gemm, gemm, grouped_gemm, linear
from .gemm.torch_override import override_torch
from .inspection import force_route, inspect_route, override_route, routes
from .runtime.launcher import record_launches
from .scan.api import mamba_chunk_scan_combined

__all__ = [
    "batched_gemm",
    "explain",
    "force_route",
    "gemm",
    "grouped_gemm",
    "inspect_route",
    "linear",
    "mamba_chunk_scan_combined",
    "override_route",
    "override_torch",
    "record_launches",
    "routes",
]
