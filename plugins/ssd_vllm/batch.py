"""Reads vLLM's description of a step. Its tokens are flat: those of the decodes, and then those of the prefills."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Part(NamedTuple):
    """The decodes or the prefills. Without `cu_seqlens`, each has one token."""

    tokens: slice
    slots: torch.Tensor  # for decodes, a row for each: its own slot, and then one for each draft
    cu_seqlens: torch.Tensor | None
    seq_lens: torch.Tensor


def decodes(step: Any) -> Part:
    """In a CUDA graph, these are views of buffers that vLLM fills before each replay."""
    offsets = step.query_start_loc_d
    count = step.num_decode_tokens if offsets is None else offsets.shape[0] - 1
    return Part(slice(0, step.num_decode_tokens), step.state_indices_tensor_d[:count], offsets, step.seq_lens[:count])


def prefills(step: Any) -> Part:
    tokens = slice(step.num_decode_tokens, step.num_decode_tokens + step.num_prefill_tokens)
    seq_lens = step.seq_lens[step.num_reqs - step.num_prefills : step.num_reqs]
    return Part(tokens, step.state_indices_tensor_p, step.query_start_loc_p, seq_lens)
