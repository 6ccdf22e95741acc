"""The exact cache over memory that an engine owns."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..paged.arguments import checked_padding, result_like
from ..runtime.device import require_gpu
from ..runtime.tensors import check_rank, check_tensor, checked_flag, checked_integer
from ..scan.validation import checked_limits
from .call import PagedCall
from .op import paged_stream_scan
from .pool import Sizes
from .validation import MAX_SIZE, Integers, checked, checked_sizes


class PagedStreamCache:
    """`StreamCache.scan` over the caller's pages, which hold all that there is to know of their slots.

    The caller may copy, move and restore a page as plain bytes. It need not clear one before a sequence starts there.

    Args:
        pages: (slots, at least `page_bytes`) in uint8. Each row is contiguous and 16-byte aligned.
        dtype: of x, B, C and z.
        window: how many of a slot's last tokens a later call may drop, from 0 to 64.
        padding_slot: a slot that is skipped, as negative ones are.
    """

    def __init__(
        self,
        pages: torch.Tensor,
        heads: int,
        headdim: int,
        groups: int,
        dstate: int,
        *,
        dtype: torch.dtype,
        window: int = 0,
        padding_slot: int | None = None,
    ) -> None:
        self._sizes = checked_sizes(heads, headdim, groups, dstate, window, dtype)
        _check_pages(pages, self._sizes.page_offsets()[-1])
        self._pages, self._padding = pages, checked_padding(padding_slot)

    @staticmethod
    def page_bytes(heads: int, headdim: int, groups: int, dstate: int, *, dtype: torch.dtype, window: int = 0) -> int:
        """A multiple of 128, and the same on every device."""
        return checked_sizes(heads, headdim, groups, dstate, window, dtype).page_offsets()[-1]

    def scan(
        self,
        x: torch.Tensor,
        dt: torch.Tensor,
        A: torch.Tensor,
        B: torch.Tensor,
        C: torch.Tensor,
        slots: Integers,
        seq_lens: torch.Tensor,
        cu_seqlens: Integers | None = None,
        *,
        D: torch.Tensor | None = None,
        z: torch.Tensor | None = None,
        dt_bias: torch.Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        max_seqlen: int | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """As `StreamCache.scan`. `seq_lens`, on the device, has each sequence's length with its new tokens.

        So a sequence whose tokens are all new starts afresh, and one that is shorter than its slot expects drops the
        rejected drafts. If a slot cannot go on from there, its piece gives NaN and changes nothing.
        """
        options = checked_flag("dt_softplus", dt_softplus), *checked_limits(dt_limit)
        limit = None if max_seqlen is None else checked_integer("max_seqlen", max_seqlen, 1)
        out = result_like(x, out)
        fields: tuple[Any, ...] = out, self._pages, x, dt, A, B, C, D, z, dt_bias, slots, cu_seqlens, seq_lens
        fields += self._sizes.window, self._padding, limit, *options
        paged_stream_scan.check_and_call(_checked, PagedCall(*fields), self._sizes)
        return out


def _checked(call: PagedCall, sizes: Sizes) -> PagedCall:
    found = checked(call.laid_out(sizes), sizes.dstate)
    fields: tuple[Any, ...] = *call[:2], *found[5:16], call.window, *found[17:]
    return PagedCall(*fields)


def _check_pages(pages: torch.Tensor, least: int) -> None:
    check_tensor("pages", pages)
    require_gpu("pages", pages)
    check_rank("pages", pages, 2, "(slots, bytes)")
    (slots, size), (pitch, step) = pages.shape, pages.stride()
    if pages.dtype != torch.uint8:
        raise ValueError(f"pages is {pages.dtype}, but must be bytes; pass pages.view(torch.uint8)")
    if not 1 <= slots <= MAX_SIZE or size < least:
        raise ValueError(f"pages has {slots} rows of {size} bytes, but needs 1 to {MAX_SIZE} of at least {least}")
    if step != 1 or pitch < least or (pitch | pages.data_ptr()) % 16:
        raise ValueError(
            f"pages has strides {pages.stride()} and starts {pages.data_ptr() % 16} bytes past a multiple of 16, "
            "but its rows must be contiguous, apart, and 16-byte aligned"
        )
