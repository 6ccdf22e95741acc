"""The residual norm in float64. norm/oracle.py has the norm of the sum, and its bounds.

The sum is one correctly rounded addition, so it has no error to allow. Each further rounding of a result, to x's dtype
or after d_total is added, widens its bounds by that dtype's roundoff.
"""

from __future__ import annotations

import torch

from ..formats import ROUNDOFF, smallest_subnormal
from ..norm import oracle as norm
from ..subject import pick
from ..trial import Tensors, Tolerance

Expected = tuple[torch.Tensor, Tolerance]


def total_of(tensors: Tensors) -> torch.Tensor:
    return (tensors["x"].double() + tensors["residual"].double()).to(tensors["residual"].dtype)


def _rounded(exact: torch.Tensor, tolerance: Tolerance, dtype: torch.dtype) -> Expected:
    element = tolerance.element + ROUNDOFF[dtype] * (exact.abs() + tolerance.element) + smallest_subnormal(dtype)
    return exact, tolerance._replace(element=element, whole=tolerance.whole and tolerance.whole + ROUNDOFF[dtype])


def expectations(tensors: Tensors, eps: float, is_rms_norm: bool, typical: bool) -> dict[str, Expected]:
    """Of `out` and, if there is a `dy`, of every gradient."""
    total, dtype = total_of(tensors), tensors["x"].dtype
    settings = norm.Settings(eps, total.shape[-1], True, is_rms_norm)
    expected = norm.expectations({"x": total, **pick(tensors, ("weight", "bias", "dy"))}, settings, typical)
    if "d_total" in tensors:
        du, tolerance = expected["dx"]
        expected["dx"] = _rounded(du + tensors["d_total"].double(), tolerance._replace(scale=du.norm()), total.dtype)
    if "dx" in expected:
        expected["dresidual"] = expected["dx"]
    if dtype != total.dtype:
        expected |= {name: _rounded(*expected[name], dtype) for name in ("out", "dx") if name in expected}
    return expected
