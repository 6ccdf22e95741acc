"""The checked arguments of one scan of the cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..runtime.signature import SymInt
from ..scan.call import Call as ScanCall
from .pool import Pool, Sizes, lay_over


class Call(NamedTuple):
    """The pool's tensors, and then what `StreamCache.scan` takes. A piece of more than `longest` tokens is refused.

    Only a `PagedStreamCache` gives `seq_lens`, `out` and `padding`.
    """

    states: torch.Tensor
    kept_x: torch.Tensor
    kept_B: torch.Tensor
    kept_dt: torch.Tensor
    marks: torch.Tensor
    x: torch.Tensor
    dt: torch.Tensor
    A: torch.Tensor
    B: torch.Tensor
    C: torch.Tensor
    D: torch.Tensor | None
    z: torch.Tensor | None
    dt_bias: torch.Tensor | None
    slots: torch.Tensor
    cu_seqlens: torch.Tensor | None
    seq_lens: torch.Tensor | None
    out: torch.Tensor | None
    padding: int | None
    longest: SymInt
    softplus: bool
    dt_min: float
    dt_max: float

    def pool(self) -> Pool:
        return Pool(*self[:5])

    def scan(self) -> ScanCall:
        """Of the new tokens, with no states and no boundaries."""
        fields: tuple[Any, ...] = *self[5:13], None, None, None, *self[-3:]
        return ScanCall(*fields)


class PagedCall(NamedTuple):
    """As `PagedStreamCache.scan` takes them. A compiler could not follow writes to five views of the same pages."""

    out: torch.Tensor
    pages: torch.Tensor
    x: torch.Tensor
    dt: torch.Tensor
    A: torch.Tensor
    B: torch.Tensor
    C: torch.Tensor
    D: torch.Tensor | None
    z: torch.Tensor | None
    dt_bias: torch.Tensor | None
    slots: torch.Tensor
    cu_seqlens: torch.Tensor | None
    seq_lens: torch.Tensor
    window: int
    padding: int
    longest: SymInt
    softplus: bool
    dt_min: float
    dt_max: float

    def laid_out(self, sizes: Sizes | None = None) -> Call:
        """Once the call is checked, the cache's sizes are those of its tokens."""
        if sizes is None:
            sizes = Sizes(self.x.shape[2], self.x.shape[3], self.B.shape[2], self.B.shape[3], self.window, self.x.dtype)
        fields: tuple[Any, ...] = *lay_over(self.pages, sizes), *self[2:13], self.out, *self[14:]
        return Call(*fields)
