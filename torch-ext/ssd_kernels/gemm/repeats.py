"""Remembers plain calls, so that one with the same shapes, layouts and options needs no checks and no planning.

That halves the host's time, which is most of the time of a small product.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from ..runtime import dispatch
from ..runtime.device import overridden
from .product import Call, Options, carry_out
from .routes import VECTOR_BYTES

_CAPACITY = 4096

_known: dict[Hashable, tuple[Call, tuple[int, ...], torch.dtype, torch.device]] = {}


def signature_of(a: Any, b: Any, bias: Any, *given: Any) -> Hashable | None:
    """All that the checks and the launch depend on, or None if this call has to go the long way."""
    if overridden or dispatch.is_forcing():
        return None
    try:
        if (a.data_ptr() | b.data_ptr()) % VECTOR_BYTES or torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu"):
            return None
        offsets = None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device)
        return a.shape, a.stride(), a.dtype, a.device, b.shape, b.stride(), b.dtype, b.device, offsets, given
    except (AttributeError, RuntimeError):  # not a dense tensor, as the checks will say
        return None


def repeat(signature: Hashable, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
    """The product, if a call with this signature is remembered."""
    try:
        call, shape, dtype, device = _known[signature]
    except (KeyError, TypeError):  # an option may be a list
        return None
    out = torch.empty(shape, dtype=dtype, device=device)
    call(a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr(), 0, out.data_ptr(), 0)
    return out


def first(
    signature: Hashable, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, options: Options
) -> torch.Tensor:
    """The product of checked arguments, which is remembered if it was a single launch."""
    out, call = carry_out(a, b, bias, None, None, None, options)
    # 0.0 and -0.0 are equal as keys, and give different bits.
    if call and options.alpha and options.clamp is None:
        if len(_known) >= _CAPACITY:
            _known.clear()
        _known[signature] = call, tuple(out.shape), out.dtype, out.device
    return out
