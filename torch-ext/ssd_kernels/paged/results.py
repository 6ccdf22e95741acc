"""Lets a sweep write into the caller's `out`, where its layout allows."""

from __future__ import annotations

import torch

from ..common.operands import unpadded
from ..runtime.tensors import VECTOR
from ..scan.problem import Problem


def destination(problem: Problem, out: torch.Tensor | None) -> torch.Tensor:
    """What the kernels fill: dense, with rows of whole, aligned vectors."""
    fits = out is not None and out.is_contiguous() and not problem.headdim % VECTOR and not out.data_ptr() % 16
    return out if out is not None and fits else problem.empty_like_x()


def delivered(filled: torch.Tensor, out: torch.Tensor | None, headdim: int) -> torch.Tensor:
    if out is None:
        return unpadded(filled, headdim)
    return out if filled is out else out.copy_(filled[..., :headdim])
