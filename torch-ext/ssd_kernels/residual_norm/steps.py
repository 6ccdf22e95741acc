"""The residual norm as separate steps, with autograd between them. They define the bits of the fused kernels."""

from __future__ import annotations

import torch

from ..norm.call import Call as NormCall
from ..norm.op import norm
from .call import Call


def normalised(
    total: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    is_rms_norm: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Rounded once, to `dtype`."""
    source = total if total.dtype == dtype else total.float()
    out: torch.Tensor = norm(NormCall(source, weight, bias, None, eps, max(total.shape[-1], 1), True, is_rms_norm))
    return out.to(dtype)


def dropped(values: torch.Tensor, chance: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Dropout by torch's generator, and the mask of the elements that it keeps."""
    kept = torch.rand(values.shape, dtype=torch.float32, device=values.device) >= chance
    return torch.where(kept, values / (1 - chance), 0.0), kept


def added(terms: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """From left to right in float32, and rounded once."""
    total, *others = terms
    if len(others) > 1 or (others and others[0].dtype != dtype):  # torch adds two half-precision tensors in float32
        total = total.float()
    for term in others:
        total = total + term
    return total.to(dtype)


def on_cpu(call: Call) -> list[torch.Tensor]:
    total = (call.x + call.residual).contiguous()
    out = normalised(total, call.weight, call.bias, call.eps, call.is_rms_norm, call.x.dtype)
    return [out, total] if call.returns_total else [out]
