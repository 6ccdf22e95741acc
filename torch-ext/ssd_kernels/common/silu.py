"""SiLU on a CPU, with bits that do not depend on an element's place in its tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

_GRAIN = 1 << 15  # elements that torch leaves to one thread
_VECTORS = 64  # elements that fill whole vectors on any CPU


def _silu(pre: torch.Tensor) -> torch.Tensor:
    """May overwrite `pre`. torch rounds differently after a thread's last whole vector, so each gets whole ones."""
    count, team = pre.numel(), _GRAIN * torch.get_num_threads()
    if not count % _VECTORS and count <= _GRAIN and pre.is_contiguous():
        return functional.silu(pre, inplace=True)
    flat = functional.pad(pre.flatten(), (0, -count % _VECTORS)) if count % _VECTORS else pre.flatten()
    shared = count - count % team
    for piece in (flat[:shared], *flat[shared:].split(_GRAIN)):
        functional.silu(piece, inplace=True)
    return flat[:count].view(pre.shape)


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pre: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(pre)
        return _silu(pre.clone()).detach()

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.silu_backward(d_out, *ctx.saved_tensors)


def silu_(pre: torch.Tensor) -> torch.Tensor:
    """Of a float32 tensor, which it may overwrite."""
    if torch.compiler.is_compiling():
        return functional.silu(pre)
    return _Silu.apply(pre) if pre.requires_grad else _silu(pre)
