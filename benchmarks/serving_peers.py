"""vLLM's own kernels and FlashInfer's update, with the arguments of the paged functions. Slot 0 is padding."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .workloads import Inputs

RING, CHUNK = 16, 256  # ReplaySSM's default, and the chunk size of the released models
ALGORITHMS = ("simple", "vertical", "horizontal")  # among which FlashInfer's default chooses on Hopper
Step = Callable[[], Any]


def kernel(module: str, name: str) -> Any:
    """None, if there is no vLLM or this release lacks it."""
    try:
        return getattr(importlib.import_module(f"vllm.model_executor.layers.mamba.ops.{module}"), name)
    except ImportError:
        return None


def _filling(out: torch.Tensor, function: Any, *arguments: Any, **options: Any) -> torch.Tensor:
    function(*arguments, out=out, **options)
    return out


def updates(pools: torch.Tensor, token: Inputs, slots: torch.Tensor) -> list[Step]:
    if (update := kernel("mamba_ssm", "selective_state_update")) is None:
        return []
    out = torch.empty_like(token["x"])
    return [partial(_filling, out, update, pool, **token, state_batch_indices=slots) for pool in pools]


def flashinfer_updates(pools: torch.Tensor, token: Inputs, slots: torch.Tensor, algorithm: str) -> list[Step]:
    """Its first call for a dtype compiles, with nvcc."""
    try:
        update = importlib.import_module("flashinfer.mamba").selective_state_update
    except ImportError:
        return []
    options = {"state_batch_indices": slots, "pad_slot_id": 0, "algorithm": algorithm}
    return [partial(_filling, torch.empty_like(token["x"]), update, pool, **token, **options) for pool in pools]


def replays(pools: torch.Tensor, token: Inputs, slots: torch.Tensor) -> list[Step]:
    """ReplaySSM's steps, and then a few small ones that move every sequence on in its ring."""
    name = "selective_state_update_replayssm_output_only"
    if (update := kernel(name, name)) is None:
        return []
    x, B, count = token["x"], token["B"], pools.shape[1]
    positions, flushes = torch.zeros_like(slots), torch.zeros_like(slots, dtype=torch.bool)
    shared = {"write_pos": positions, "is_flush": flushes, "bc_pre": pools.new_zeros(len(x), B.shape[1], RING)}
    shared.update(token, state_batch_indices=slots)
    steps: list[Step] = [
        partial(
            _filling, torch.empty_like(x), update, pool, x_cache=x.new_zeros(count, x.shape[1], RING, x.shape[2]),
            B_cache=B.new_zeros(count, B.shape[1], RING, B.shape[2]), dt_cache=pool.new_zeros(count, x.shape[1], RING),
            max_cache_len=RING, **shared,
        )
        for pool in pools
    ]  # fmt: skip
    return [*steps, lambda: torch.eq(positions.add_(1).remainder_(RING), RING - 1, out=flushes)]


def convolutions(
    pools: torch.Tensor, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor, slots: torch.Tensor
) -> list[Step]:
    if (update := kernel("causal_conv1d", "causal_conv1d_update")) is None:
        return []
    own = x.clone()  # which it overwrites
    return [partial(update, own, *layer, bias, "silu", slots) for layer in zip(pools, weights, strict=True)]


def prefill(pool: torch.Tensor, tokens: Inputs, slots: torch.Tensor, offsets: torch.Tensor) -> list[Step]:
    """From no state, and with the copy into the pool that vLLM's layer makes."""
    if (scan := kernel("ssd_combined", "mamba_chunk_scan_combined_varlen")) is None:
        return []
    length, count, out = len(tokens["x"]) // len(slots), len(slots), torch.empty_like(tokens["x"])
    each = max(length // CHUNK, 1)
    chunks = torch.arange(count * each + 1, dtype=torch.int32, device=out.device)
    tables = {"cu_chunk_seqlens": chunks * min(length, CHUNK), "seq_idx": chunks[:-1] // each}
    tables.update(cu_seqlens=offsets, last_chunk_indices=chunks[each::each] - 1)

    def step() -> torch.Tensor:
        pool[slots] = scan(**tokens, **tables, chunk_size=CHUNK, out=out, state_dtype=pool.dtype)
        return out

    return [step]
