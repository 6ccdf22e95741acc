"""The bundle's attention, as `--attention-backend CUSTOM`. It has the pages and metadata of vLLM's Triton backend."""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from . import Unsupported, source

MAX_HEADDIM = 256


class Backend(TritonAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False


class Attention(TritonAttentionImpl):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.supports_quant_query_input = False
        lacks = {
            f"heads above {MAX_HEADDIM}": self.head_size > MAX_HEADDIM,
            f"a cache in {self.kv_cache_dtype}": self.kv_cache_dtype != "auto",
            "ALiBi": self.alibi_slopes is not None,
            "sinks": self.sinks is not None,
            "a soft cap": self.logits_soft_cap,
            "windows": self.sliding_window != (-1, -1) or self.chunk_lookback != -1,
            "encoders": self.attn_type != AttentionType.DECODER,
        }
        if wanted := [feature for feature, is_wanted in lacks.items() if is_wanted]:
            raise Unsupported(f"its attention does not take {' or '.join(wanted)}, so choose another backend")

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def forward(
        self, layer: Any, query: torch.Tensor, key: Any, value: Any, kv_cache: torch.Tensor, attn_metadata: Any,
        output: torch.Tensor, output_scale: Any = None, output_block_scale: Any = None,
    ) -> torch.Tensor:  # fmt: skip
        """vLLM has written the new keys and values to their pages already."""
        if attn_metadata is None:
            return output.zero_()
        step, tokens = attn_metadata, attn_metadata.num_actual_tokens
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, -1)
        source.load().attention(
            query[None, :tokens], keys, values, causal=True, scale=self.scale, cu_seqlens=step.query_start_loc,
            block_table=step.block_table[: len(step.seq_lens)], key_ends=step.seq_lens, out=output[None, :tokens],
        )  # fmt: skip
        return output
