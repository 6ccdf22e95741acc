"""What each mode's layers are told of a step. vLLM builds this once for all the layers that share a table of pages."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionBackend, Mamba2AttentionMetadataBuilder
from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from . import support


class Part(NamedTuple):
    """Some requests of a step, whose tokens are flat. Without `cu_seqlens`, each has one token."""

    tokens: slice
    slots: torch.Tensor  # in plain mode, a decode has a row: its own slot, and then one for each draft
    cu_seqlens: torch.Tensor | None


def decodes(step: Any) -> Part:
    """In a CUDA graph, these are views of buffers that vLLM fills before each replay."""
    offsets = step.query_start_loc_d
    count = step.num_decode_tokens if offsets is None else offsets.shape[0] - 1
    return Part(slice(0, step.num_decode_tokens), step.state_indices_tensor_d[:count], offsets)


def prefills(step: Any) -> Part:
    tokens = slice(step.num_decode_tokens, step.num_decode_tokens + step.num_prefill_tokens)
    return Part(tokens, step.state_indices_tensor_p, step.query_start_loc_p)


class PlainBuilder(Mamba2AttentionMetadataBuilder):
    """vLLM's own, without the tables of chunks that only its kernels read."""

    needs_causal_conv1d_metadata = False

    def _build_chunk_metadata_tensors(self, *_: Any) -> tuple[None, ...]:
        return None, None, None, None

    if support.release() == "0.26":  # where all that Mamba-2 adds is those tables, and a wait for the GPU
        build = BaseMambaAttentionMetadataBuilder.build


class ExactStep(NamedTuple):
    part: Part
    seq_lens: torch.Tensor
    longest: int


class ExactBuilder(Mamba2AttentionMetadataBuilder):
    """Makes no difference between decodes and prefills, and so depends on nothing but a step's shape.

    vLLM 0.26 picks a CUDA graph by that shape alone. Its own builder then leaves the last step's slots in the graph's
    buffer if one request is a prefill, such as a prompt of one token.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.supports_update_block_table = False
        rows = max(
            self.vllm_config.scheduler_config.max_num_seqs, self.compilation_config.max_cudagraph_capture_size or 0
        )
        self._slots = torch.zeros(rows, dtype=torch.int32, device=self.device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False, **_: Any) -> ExactStep:
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        slots = self._slots[:count].copy_(self._pages(step)[:count, 0])
        longest = max(step.max_query_len, 1 + self.num_spec_tokens)
        if longest == 1:
            return ExactStep(Part(slice(0, count), slots, None), step.seq_lens[:count], 1)
        part = Part(slice(0, step.num_actual_tokens), slots, step.query_start_loc[: count + 1])
        return ExactStep(part, step.seq_lens[:count], longest)

    def _pages(self, step: Any) -> Any:
        """A row for each request, which starts with the page of its running state."""
        if (found := getattr(self, "mamba_aligned_state_indices", None)) is not None:  # by 0.36's runner
            return found
        cache, given = self.vllm_config.cache_config, (step.block_table_tensor, step.seq_lens, self.kv_cache_spec)
        if support.release() == "0.26":
            return mamba_get_block_table_tensor(*given, cache.mamba_cache_mode)
        return mamba_get_block_table_tensor(*given, cache.enable_prefix_caching, self.num_speculative_blocks)


class PlainBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[PlainBuilder]:
        return PlainBuilder


class ExactBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[ExactBuilder]:
        return ExactBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
