"""What each mode's layers are told of a step. vLLM builds this once for all the layers that share a table of pages."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy
import torch
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionBackend, Mamba2AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from . import support


class Part(NamedTuple):
    """Some requests of a step, whose tokens are flat. Without `cu_seqlens`, each has one token."""

    tokens: slice
    slots: torch.Tensor  # in plain mode, a decode has a row: its own slot, and then one for each draft
    cu_seqlens: torch.Tensor | None


class PlainStep(NamedTuple):
    """In a CUDA graph, the decodes' tensors are views of buffers that are filled before each replay."""

    decodes: Part | None
    prefills: Part | None
    has_initial_state: torch.Tensor | None = None  # of each prefill
    accepted: torch.Tensor | None = None  # of each decode's last drafts
    checkpoints: Any = None


def plain(step: Any) -> PlainStep:
    """From what either release's builder gave."""
    if isinstance(step, _OldStep):
        return step.parts
    decodes = prefills = accepted = None
    offsets, tokens = step.query_start_loc_d, step.num_decode_tokens
    if step.num_decodes:
        count = tokens if offsets is None else offsets.shape[0] - 1
        decodes = Part(slice(0, tokens), step.state_indices_tensor_d[:count], offsets)
        accepted = None if offsets is None else step.num_accepted_tokens[:count]
    if step.num_prefills:
        prefills = Part(
            slice(tokens, tokens + step.num_prefill_tokens), step.state_indices_tensor_p, step.query_start_loc_p
        )
    return PlainStep(decodes, prefills, step.has_initial_states_p, accepted, step.checkpoint_meta)


class PlainBuilder(Mamba2AttentionMetadataBuilder):
    """vLLM's own, without the tables of chunks that only its kernels read."""

    needs_causal_conv1d_metadata = False

    def _build_chunk_metadata_tensors(self, *_: Any) -> tuple[None, ...]:
        return None, None, None, None


class _OldStep(NamedTuple):
    parts: PlainStep
    seq_lens: torch.Tensor
    fresh_rows: list[int]  # decodes that have no state yet


class OldPlainBuilder(Mamba2AttentionMetadataBuilder):
    """For vLLM 0.26, whose own builder takes dozens of small operations a step, and waits for the GPU in a prefill.

    That release picks a CUDA graph by a step's shape alone. So where each request has one token, all are decodes, and
    a prompt of one token starts from a cleared state. There are no drafts.
    """

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False, **_: Any) -> _OldStep:
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        is_fresh = step.is_prefilling.numpy()[:count] & (step.seq_lens_cpu_upper_bound.numpy()[:count] == 1)
        table = step.block_table_tensor
        if step.max_query_len == 1:
            parts, fresh = PlainStep(Part(slice(0, count), table, None), None), is_fresh.nonzero()[0].tolist()
            return self.update_block_table(_OldStep(parts, step.seq_lens, fresh), table, None)
        starts = step.query_start_loc_cpu.numpy()[: count + 1]
        first = int((is_fresh | (numpy.diff(starts) != 1)).argmax())  # the first prefill, and the tokens before it
        offsets = step.query_start_loc[first : count + 1]
        offsets = offsets - first if first else offsets
        decodes = Part(slice(0, first), table, None) if first else None
        prefills = Part(slice(first, int(starts[-1])), table, offsets)
        parts = PlainStep(decodes, prefills, step.seq_lens[first:count] > offsets.diff())
        return self.update_block_table(_OldStep(parts, step.seq_lens, []), table, None)

    def update_block_table(self, metadata: _OldStep, blk_table: torch.Tensor, slot_mapping: Any) -> _OldStep:
        """The same step, with the slots of this builder's layers."""
        parts, mode = metadata.parts, self.vllm_config.cache_config.mamba_cache_mode
        pages = mamba_get_block_table_tensor(blk_table, metadata.seq_lens, self.kv_cache_spec, mode)
        decodes, prefills = parts.decodes, parts.prefills
        first = 0 if decodes is None else decodes.tokens.stop
        if decodes is not None:
            slots = pages[:first, :1]
            if prefills is None and first <= self.decode_cudagraph_max_bs:
                slots = self.state_indices_tensor_d[:first].copy_(slots)
            decodes = decodes._replace(slots=slots)
            if metadata.fresh_rows:
                self._clear(slots[metadata.fresh_rows, 0])
        if prefills is not None:
            prefills = prefills._replace(slots=pages[first:, 0])
        return metadata._replace(parts=parts._replace(decodes=decodes, prefills=prefills))

    def _clear(self, slots: torch.Tensor) -> None:
        for name in self.layer_names:
            for state in self.compilation_config.static_forward_context[name].kv_cache:
                state[slots] = 0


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
