"""The gated norm of a Mamba-2 layer."""

from __future__ import annotations

from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated

from . import source


class GatedNorm(Mixer2RMSNormGated):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        k = source.load()
        self._norm, self._sharded_norm = k.rmsnorm_fn, k.sharded_rmsnorm_fn

    def forward(self, x: torch.Tensor, gate: torch.Tensor) -> Any:
        if not self.use_rms_norm:
            return self.forward_native(x, gate)
        if self.n_groups % self.tp_size:  # the mixer then allows only one group
            return self._sharded_norm(x, self.weight, gate, self.variance_epsilon, _stacked)
        return self._norm(x, self.weight, None, gate, self.variance_epsilon, self.group_size, norm_before_gate=False)


def _stacked(own: torch.Tensor) -> Any:
    """By vLLM's own collective, which its compiler and its CUDA graphs know."""
    return tensor_model_parallel_all_gather(own[None], 0)
