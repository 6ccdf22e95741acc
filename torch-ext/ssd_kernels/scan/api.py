"""The public scan."""

from __future__ import annotations

import torch

from ..runtime.tensors import check_dtype, checked_flag, checked_integer
from .call import Call
from .op import scan
from .validation import checked, checked_limits


def mamba_chunk_scan_combined(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """The Mamba-2 scan. For each sequence and head, token by token:

        Δ     = clamp(softplus(dt + dt_bias), *dt_limit)
        state = exp(A·Δ)·state + Δ·x ⊗ B
        out   = (state·C + D·x)·silu(z)

    Args:
        x, z: (batch, length, heads, headdim), in float32, bfloat16 or float16.
        dt: (batch, length, heads).
        A, dt_bias: (heads,).
        B, C: (batch, length, groups, dstate), in x's dtype.
        chunk_size: accepted for mamba_ssm's callers. It changes nothing.
        D: (heads,) or (heads, headdim).
        initial_states: (batch, heads, headdim, dstate), for each row's first sequence. With `cu_seqlens`
            it may instead have one entry for each sequence.
        seq_idx: (batch, length). A new sequence starts wherever it changes.
        cu_seqlens: (sequences + 1,) offsets into a batch of one row. It overrides `seq_idx`.
        state_dtype: of the varlen states. The default is C's dtype.

    Returns:
        `out`, like x. If states are asked for, a tuple of `out`, then the float32 state of each row's last
        sequence, then the state of each sequence of `cu_seqlens`.
    """
    checked_integer("chunk_size", chunk_size, 1)
    if state_dtype is not None:
        check_dtype("state_dtype", state_dtype)
    options = checked_flag("dt_softplus", dt_softplus), *checked_limits(dt_limit)
    return_final = checked_flag("return_final_states", return_final_states)
    return_varlen = checked_flag("return_varlen_states", return_varlen_states)
    call = Call(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, cu_seqlens, *options, return_final)
    results = scan.check_and_call(_checked, call, return_varlen, state_dtype)
    return results[0] if len(results) == 1 else tuple(results)


def _checked(call: Call, return_varlen: bool, state_dtype: torch.dtype | None) -> Call:
    call = checked(call)
    if not return_varlen:
        return call
    if call.cu_seqlens is None:
        raise ValueError("return_varlen_states needs cu_seqlens to say where the sequences end")
    return Call(*call[:-1], state_dtype or call.x.dtype)
