"""Exact mode. A layer's second state is a page of a `PagedStreamCache`, and its first is circular.

Both find their place from a request's length alone, so vLLM can copy them whole, whatever it accepted of the drafts.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from . import source, support
from .mixer import Mixer
from .steps import ExactBackend, ExactStep

logger = init_logger("vllm.ssd_kernels")


class ExactMixer(Mixer):
    drafts = 0  # of this process's layers. Some of vLLM 0.26's models leave them out when they size a page.
    dt_limit: tuple[float, ...] = (0.0, math.inf)  # vLLM's, whatever the model's configuration says

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        ExactMixer.drafts = self.num_spec
        if (name := self.model_config.architecture) not in support.WHOLE_MODELS:
            logger.warning_once("Only Mamba-2 layers of %s are ours, so its bits differ from transformers'", name)

    def get_attn_backend(self) -> type[ExactBackend]:
        """For this layer alone, so that vLLM goes on refusing any other that uses Mamba-2's backend."""
        return ExactBackend

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return MambaBase.get_kv_cache_spec(self, vllm_config)  # which claims to know nothing of the states' insides

    def get_cache_checkpoint_alignment(self) -> None:
        """The scheduler then ends a prefill's chunk wherever it wants a page to keep."""

    def serve(self, step: ExactStep, xBC: torch.Tensor, dt: torch.Tensor, out: torch.Tensor) -> None:
        part, seq_lens, longest = step
        mixed = self.convolved(xBC[part.tokens], part.slots, part, seq_lens=seq_lens, max_seqlen=longest)
        tokens = *mixed, dt[part.tokens], out[part.tokens]
        x, B, C, dt, out = (each.unsqueeze(1 if part.cu_seqlens is None else 0) for each in tokens)
        lists = part.slots, seq_lens, part.cu_seqlens
        options = {**self.scan_options(), "dt_limit": self.dt_limit}
        limit = longest if longest <= 1 + self.num_spec else None  # or each length would need a plan of its own
        self._cache().scan(x, dt, self.A, B, C, *lists, max_seqlen=limit, out=out, **options)

    def _cache(self) -> Any:
        """It is made for each call, so that it keeps no memory alive which vLLM has given up."""
        sizes = self.tped_dt_size, self.head_dim, self.n_groups // self.tp_size, self.ssm_state_size
        options = {"dtype": self.model_config.dtype, "window": self.num_spec, "padding_slot": NULL_BLOCK_ID}
        return source.load().PagedStreamCache(self.kv_cache[1].view(torch.uint8), *sizes, **options)


def describe_pages() -> None:
    """Replaces vLLM's three calculators of Mamba-2's states. A model sizes its blocks by them, not by its layers."""
    shapes, dtypes = mamba_utils.MambaStateShapeCalculator, mamba_utils.MambaStateDtypeCalculator
    stock_shapes, stock_dtypes = shapes.mamba2_state_shape, dtypes.mamba2_state_dtype

    def state_shapes(*, num_spec: int = 0, **sizes: Any) -> tuple[tuple[int, ...], ...]:
        window = max(num_spec, ExactMixer.drafts)
        conv, (heads, headdim, dstate), *_ = stock_shapes(num_spec=window, **sizes)
        groups = -(-sizes["n_groups"] // sizes["tp_world_size"])
        size = source.load().PagedStreamCache.page_bytes(
            heads, headdim, groups, dstate, dtype=torch.bfloat16, window=window
        )
        return conv, (size // 4,)

    shapes.mamba2_state_shape = staticmethod(state_shapes)
    dtypes.mamba2_state_dtype = staticmethod(lambda *given: (stock_dtypes(*given)[0], torch.float32))
    if support.release() != "0.26":  # whose copies are whole anyway, with no drafts
        whole = mamba_utils.get_positional_copy_spec
        mamba_utils.MambaStateCopyFuncCalculator.mamba2_state_copy_func = staticmethod(lambda: (whole, whole))
