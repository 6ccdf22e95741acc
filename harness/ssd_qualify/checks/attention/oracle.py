"""Attention over one sequence in float64, and how far a kernel may stray from that.

Each element's bound carries these errors through the equations of the bundle's attention/forward_kernel.py and
attention/backward_kernel.py, with u = 2^-24:

    a sum of n products       (2·n + 64)·u of the terms' total magnitude, since tensor cores truncate, and split float32
    an exponent               8·u of the largest in its row plus 16, for its rounding, the peaks' and that of exp2
    a weight or a slope       the roundoff and the smallest subnormal of the dtype, in which it enters a product
    the last rounding         the same

On ordinary values, ‖error‖/‖reference‖ must also be under 1.25 times the dtype's roundoff, or 2e-5 in float32.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..formats import ROUNDOFF, smallest_subnormal
from ..trial import Tensors

_U = ROUNDOFF[torch.float32]


class Settings(NamedTuple):
    causal: bool
    scale: float | None
    window: int | None


def whole_bound(dtype: torch.dtype) -> float:
    return max(1.25 * ROUNDOFF[dtype], 2e-5)


def seen(queries: int, keys: int, settings: Settings, device: torch.device) -> torch.Tensor:
    """Which keys each query sees."""
    distance = torch.arange(keys, device=device) - torch.arange(keys - queries, keys, device=device)[:, None]
    near = distance.abs() < (settings.window or queries + keys)
    return near & (distance <= 0) if settings.causal else near


def _chain(terms: int) -> float:
    return (2 * terms + 64) * _U


def expectations(tensors: Tensors, settings: Settings) -> tuple[Tensors, Tensors]:
    """The results and their bounds. Tensors are (tokens, heads, headdim), and with `dy` there are gradients too."""
    dtype, (queries, heads, headdim), (keys, key_heads, _) = tensors["q"].dtype, tensors["q"].shape, tensors["k"].shape
    roundoff, tiny, scale = ROUNDOFF[dtype], max(smallest_subnormal(dtype), 2.0**-120), settings.scale or headdim**-0.5
    q = tensors["q"].double().transpose(0, 1)
    k, v = (tensors[name].double().transpose(0, 1).repeat_interleave(heads // key_heads, 0) for name in "kv")
    mask = seen(queries, keys, settings, q.device)

    def rounded(value: torch.Tensor, error: torch.Tensor) -> torch.Tensor:
        return error + roundoff * (value.abs() + error) + tiny

    def product(left: torch.Tensor, error: torch.Tensor, right: torch.Tensor, terms: int) -> list[torch.Tensor]:
        """`left` is rounded to the dtype first."""
        error = rounded(left, error)
        return [left @ right, (error + _chain(terms) * (left.abs() + error)) @ right.abs()]

    scores = scale * q @ k.mT
    weights = scores.masked_fill(~mask, -1e300).softmax(-1) * mask
    size = (scores.abs() * mask).amax(-1, keepdim=True)
    drift = (_chain(headdim) * scale * q.abs() @ k.abs().mT + 8 * _U * (size + 16)).expm1() * mask
    of_total = (weights * drift).sum(-1, keepdim=True) + _chain(keys)
    weight_error = weights * (drift + of_total) / (1 - of_total)
    found = {"out": product(weights, weight_error, v, keys)}
    if "dy" in tensors:
        dy, (out, out_error) = tensors["dy"].double().transpose(0, 1), found["out"]
        gap = dy @ v.mT - (dy * out).sum(-1, keepdim=True)
        mean_error = (dy.abs() * (rounded(out, out_error) + _chain(headdim) * out.abs())).sum(-1, keepdim=True)
        gap_error = _chain(headdim) * dy.abs() @ v.abs().mT + mean_error
        slopes, slope_error = weights * gap, weight_error * (gap.abs() + gap_error) + weights * gap_error
        found["dq"] = product(slopes, slope_error, scale * k, keys)
        for name, left, error, right in (("dk", slopes, slope_error, scale * q), ("dv", weights, weight_error, dy)):
            pair = product(left.mT, error.mT, right, queries * heads // key_heads)
            found[name] = [each.unflatten(0, (key_heads, -1)).sum(1) for each in pair]
    exact = {name: value.transpose(0, 1) for name, (value, _) in found.items()}
    return exact, {name: rounded(*pair).transpose(0, 1) for name, pair in found.items()}
