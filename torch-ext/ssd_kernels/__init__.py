"""Mamba-2 (SSD) scan and GEMM kernels for CUDA and ROCm, with reproducible bits."""

from .gemm.api import gemm
from .inspection import force_route, inspect_route, routes
from .runtime.launcher import record_launches
from .scan.api import mamba_chunk_scan_combined

__all__ = ["force_route", "gemm", "inspect_route", "mamba_chunk_scan_combined", "record_launches", "routes"]
