"""What each mode's layers are told of a step. vLLM builds this once for all the layers that share a table of pages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionBackend, Mamba2AttentionMetadataBuilder
from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadata, BaseMambaAttentionMetadataBuilder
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


class OldPlainBuilder(BaseMambaAttentionMetadataBuilder):
    """The same for vLLM 0.26, where all that Mamba-2 adds to this base is those tables, and a wait for the GPU.

    That release picks a CUDA graph by a step's shape alone, but fills the graph's slots only if no request is a
    prefill. So where each has one token, a prompt of one token becomes a decode from a cleared state.
    """

    @dataclass
    class metadata_cls(BaseMambaAttentionMetadata):
        fresh_rows: tuple[int, ...] = ()

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False, **_: Any) -> Any:
        step, fresh = common_attn_metadata, []
        if step.max_query_len == 1:
            fresh = (step.is_prefilling & (step.seq_lens_cpu_upper_bound == 1)).nonzero()[:, 0].tolist()
        if not fresh:
            return self._compute_common_metadata(step)
        described = self._compute_common_metadata(step.replace(is_prefilling=torch.zeros_like(step.is_prefilling)))
        return self._cleared(replace(described, fresh_rows=tuple(fresh)))

    def update_block_table(self, *arguments: Any) -> Any:
        return self._cleared(super().update_block_table(*arguments))

    def _cleared(self, described: Any) -> Any:
        if described.fresh_rows:
            slots = described.state_indices_tensor_d[list(described.fresh_rows), 0]
            for name in self.layer_names:
                for state in self.compilation_config.static_forward_context[name].kv_cache:
                    state[slots] = 0
        return described


class ExactStep(NamedTuple):
    part: Part
    seq_lens: torch.Tensor
    longest: int


class ExactBuilder(Mamba2AttentionMetadataBuilder):
    """Makes no difference between decodes and prefills, so a CUDA graph serves any step of its shape."""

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
    def get_builder_cls() -> type:
        return OldPlainBuilder if support.release() == "0.26" else PlainBuilder


class ExactBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[ExactBuilder]:
        return ExactBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
