"""The norms in plain PyTorch, for CPU tensors. Autograd differentiates them."""

from __future__ import annotations

import torch
from torch.nn import functional

from ..common.silu import silu_
from .call import Call


def norm(call: Call) -> torch.Tensor:
    x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm = call
    gate = None if z is None else silu_(z.to(torch.float32, copy=True))
    u = x.float() if gate is None or norm_before_gate else x * gate
    u = u.reshape(*x.shape[:-1], x.shape[-1] // group_size, group_size)
    if is_rms_norm:
        y = u * torch.rsqrt((u * u).mean(-1, keepdim=True) + eps)
    else:
        # A shift changes nothing but the rounding, which a large mean would magnify.
        y = functional.layer_norm(u - u.detach().mean(-1, keepdim=True), (group_size,), eps=eps)
    y = y.reshape(x.shape)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    if gate is not None and norm_before_gate:
        y = y * gate
    return y.to(x.dtype).contiguous()
