"""A pytest plug-in that runs vLLM 0.26's own tests of its Mamba-2 kernels on the paged functions.

It puts an adapter in the place of each kernel before the tests import it. benchmarks/README.md has the command.
"""

from __future__ import annotations

import importlib
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import runner

PADDING = 0  # vLLM's slot


def _update(
    k: Any, state: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, z: Any = None,
    dt_softplus: bool = False, state_batch_indices: Any = None, dst_state_batch_indices: Any = None, out: Any = None,
    num_accepted_tokens: Any = None, cu_seqlens: Any = None, enable_stochastic_rounding: bool = False,
    cache_philox_rounds: int = 0,
) -> None:  # fmt: skip
    if state.dim() == 3:  # it has no heads
        state, x, dt, B, C, out, z = (None if each is None else each[:, None] for each in (state, x, dt, B, C, out, z))
        A, D, dt_bias = A[None], D[None], dt_bias[None]
    slots, padding = state_batch_indices, None if state_batch_indices is None else PADDING
    if slots is None:
        slots = torch.arange(len(x) if cu_seqlens is None else len(cu_seqlens) - 1, device=x.device)
    seed = torch.randint(2**62, (1,), device=x.device) if enable_stochastic_rounding else None
    k.paged_decode(
        state, x, dt, A, B, C, slots, cu_seqlens, D=D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, seed=seed,
        accepted=num_accepted_tokens, destinations=dst_state_batch_indices, padding_slot=padding, out=out,
    )  # fmt: skip


def _conv_update(
    k: Any, x: Any, conv_state: Any, weight: Any, bias: Any = None, activation: Any = None,
    conv_state_indices: Any = None,
) -> Any:  # fmt: skip
    batch, dim, length = x.shape
    offsets = None if length == 1 else torch.arange(batch + 1, device=x.device) * length
    inputs = conv_state, x.mT.reshape(-1, dim), weight, bias, conv_state_indices, offsets
    return k.paged_conv(*inputs, activation=activation, padding_slot=PADDING).view(batch, length, dim).mT


def _conv(
    k: Any, x: Any, weight: Any, bias: Any, conv_states: Any, query_start_loc: Any, cache_indices: Any,
    has_initial_state: Any, activation: Any,
) -> Any:  # fmt: skip
    count = len(query_start_loc) - 1  # the tests' other lists may be longer
    inputs = conv_states, x.T, weight, bias, cache_indices[:count], query_start_loc
    return k.paged_conv(
        *inputs, activation=activation, has_initial_state=has_initial_state[:count], padding_slot=PADDING
    ).T


def _scan(
    k: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, chunk_size: int, cu_seqlens: Any, cu_chunk_seqlens: Any,
    last_chunk_indices: Any, seq_idx: Any, out: Any, D: Any = None, initial_states: Any = None,
) -> Any:  # fmt: skip
    count = len(cu_seqlens) - 1
    if initial_states is None:
        pool = x.new_zeros(count, *x.shape[1:], B.shape[2])
    else:
        pool = initial_states.clone(memory_format=torch.contiguous_format)
    k.paged_prefill(pool, x, dt, A, B, C, torch.arange(count, device=x.device), cu_seqlens, D=D, out=out)
    return pool


_ADAPTERS: dict[tuple[str, str], Any] = {
    ("mamba_ssm", "selective_state_update"): _update,
    ("causal_conv1d", "causal_conv1d_update"): _conv_update,
    ("causal_conv1d", "causal_conv1d_fn"): _conv,
    ("ssd_combined", "mamba_chunk_scan_combined_varlen"): _scan,
}


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--bundle", type=Path, default=Path("result"))
    parser.addoption("--summary", type=Path, help="a JSON file for the counts of each outcome")


def pytest_configure(config: Any) -> None:
    k = runner.load(config.option.bundle)
    for (module, name), adapter in _ADAPTERS.items():
        setattr(importlib.import_module(f"vllm.model_executor.layers.mamba.ops.{module}"), name, partial(adapter, k))


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Mamba-1's scan is left out. vLLM rounds stochastically only on Blackwell, but the bundle does so anywhere."""
    items[:] = [item for item in items if "selective_scan" not in item.name]
    for item in items:
        if "stochastic" in item.name:
            item.own_markers[:] = [marker for marker in item.own_markers if marker.name != "skipif"]


def pytest_terminal_summary(terminalreporter: Any, config: Any) -> None:
    if config.option.summary is not None:
        counts = {name: len(terminalreporter.stats.get(name, ())) for name in ("passed", "failed", "skipped", "error")}
        summary = {"device": torch.cuda.get_device_name(), "bundle": runner.load(config.option.bundle).__name__}
        config.option.summary.write_text(json.dumps({**summary, "vllm": runner.version("vllm"), **counts}) + "\n")
