"""The residual norm as a module, with the constructor and state dict of mamba_ssm's `layer_norm.RMSNorm`."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.tensors import checked_integer
from .api import rms_norm_fn
from .validation import checked_chance


class ResidualRMSNorm(torch.nn.Module):
    """`rms_norm_fn` with a learned weight. It drops elements of x only in training."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = hidden_size if isinstance(hidden_size, (tuple, list)) and len(hidden_size) == 1 else [hidden_size]
        width, chance = checked_integer("hidden_size", sizes[0], 0), checked_chance(dropout_p)
        self.eps, self.drop = eps, torch.nn.Dropout(chance) if chance else None
        self.weight = torch.nn.Parameter(torch.ones(width, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(
        self,
        x: torch.Tensor,
        residual: torch.Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        chance = self.drop.p if self.drop is not None and self.training else 0.0
        return rms_norm_fn(
            x, self.weight, None, residual, eps=self.eps, dropout_p=chance, prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"
