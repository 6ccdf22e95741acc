"""The gated RMSNorm of rows that are cut across ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..common.silu import silu_
from ..runtime.device import device_of
from ..runtime.gradients import NoBackward
from ..runtime.launcher import launch
from ..runtime.operation import Operation
from ..runtime.ranks import Ranks
from ..runtime.signature import Signature
from ..runtime.tensors import DTYPE_NAMES, check_shape, check_tensor
from . import passes, routes
from .layout import ABSENT, deliver, matrix, tiling_of
from .validation import checked

_NO_BACKWARD = "sharded_rmsnorm_fn has no gradient; gather x and use rmsnorm_fn"


class Shard(NamedTuple):
    x: torch.Tensor
    z: torch.Tensor | None


class Call(NamedTuple):
    """`squares` has each row's mean square."""

    x: torch.Tensor
    squares: torch.Tensor
    weight: torch.Tensor | None
    z: torch.Tensor | None
    eps: float


def sharded_rmsnorm_fn(
    x: torch.Tensor, weight: torch.Tensor | None, z: torch.Tensor | None = None, eps: float = 1e-6, group: Any = None
) -> torch.Tensor:
    """This rank's part of rmsnorm(x·silu(z)), where each rank of `group` holds an equal part of the last axis.

    The ranks' mean squares are gathered, and added in order of rank, so no backend's order of summation counts.

    Args:
        group: a ProcessGroup, or None for all ranks. An engine with collectives of its own gives a function instead,
            which stacks every rank's tensor along a new first axis.
    """
    eps, _ = checked(x, weight, None, z, eps, None)
    gather: Callable[[torch.Tensor], torch.Tensor] = group if callable(group) else _gatherer(group, x)
    dtype = x.dtype
    if z is not None and z.dtype != dtype:
        x, z = x.float(), z.float()
    shares = gather(mean_squares(Shard(x, z)))
    check_tensor("what group gathered", shares, x.device)
    check_shape("what group gathered", shares, "(ranks, ...)", (*shares.shape[:1], *x.shape[:-1]))
    total = sum(shares[1:].unbind(), shares[0])
    out: torch.Tensor = normalise(Call(x, (total / shares.shape[0]).float(), weight, z, eps))
    return out.to(dtype)


def _gatherer(group: Any, x: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    ranks = Ranks(group)
    ranks.check_device("x", x)
    return lambda own: ranks.gather(own.detach().view(-1))[0].view(ranks.size, *own.shape)


def _gated(x: torch.Tensor, z: torch.Tensor | None) -> torch.Tensor:
    return x.float() if z is None else x * silu_(z.to(torch.float32, copy=True))


def _squares_on_gpu(shard: Shard) -> torch.Tensor:
    x, z = shard
    if not x.numel():
        return torch.empty(size=x.shape[:-1], dtype=torch.float32, device=x.device).zero_()
    tiling, flags = tiling_of(x.shape, x.shape[-1]), passes.flags_of(None, None, z, False, True)
    inputs = matrix(x, tiling), matrix(z, tiling), ABSENT, ABSENT
    moments = passes._moments(routes.MOMENTS, device_of(x.device), tiling, x, inputs, 1.0, flags)
    return moments[:, 0, routes.SQUARE].clone(memory_format=torch.contiguous_format).view(x.shape[:-1])


def _normalise_on_gpu(call: Call) -> torch.Tensor:
    x, squares, weight, z, eps = call
    out = torch.empty(size=x.shape, dtype=x.dtype, device=x.device)
    if x.numel():
        device, tiling = device_of(x.device), tiling_of(x.shape, x.shape[-1])
        route = passes._select(device, routes.FORWARD, dtype=DTYPE_NAMES[x.dtype], span=tiling.span)
        xs, zs, w, outs = matrix(x, tiling), matrix(z, tiling), matrix(weight, tiling), matrix(out, tiling, True)
        moments = squares.reshape(-1, 1).expand(-1, routes.AVERAGES).contiguous()  # an RMSNorm reads only SQUARE
        flags = passes.flags_of(weight, None, z, False, True)
        values = route.bind(
            tiling=tiling, x=xs, z=zs, out=outs, weight=w, bias=ABSENT, moments=moments, eps=eps, flags=flags
        )
        launch(route, device, tiling.forward_grid, values)
        deliver(outs[2], out, tiling)
    return out


def _normalise_on_cpu(call: Call) -> torch.Tensor:
    y = _gated(call.x, call.z) * torch.rsqrt(call.squares[..., None] + call.eps)
    return (y if call.weight is None else y * call.weight).to(call.x.dtype).contiguous()


mean_squares = Operation(
    "mean_squares",
    Signature(Shard),
    "Tensor",
    fake=lambda shard: shard.x.new_empty(shard.x.shape[:-1], dtype=torch.float32),
    gpu=_squares_on_gpu,
    cpu=lambda shard: _gated(*shard).contiguous().square().mean(-1),
    gradient=NoBackward(_NO_BACKWARD),
    slots=("norm",),
)
normalise = Operation(
    "norm_by_mean_squares",
    Signature(Call),
    "Tensor",
    fake=lambda call: call.x.new_empty(call.x.shape),
    gpu=_normalise_on_gpu,
    cpu=_normalise_on_cpu,
    gradient=NoBackward(_NO_BACKWARD),
    slots=("norm",),
)
