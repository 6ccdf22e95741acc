"""The public attention."""

from __future__ import annotations

import torch

from ..gemm.operands import overlaps
from ..runtime.tensors import check_tensor, checked_flag
from ..runtime.torch_compat import is_observed
from . import op
from .call import Call
from .validation import checked, checked_scale, checked_window


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    key_starts: torch.Tensor | None = None,
    key_ends: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """softmax(scale·q·kᵀ)·v, for each sequence and head. A query's bits depend only on the keys that it sees.

    Positions count from a sequence's first key, and its last query has the position of its last key. A query that sees
    no key gives zeros. Index tensors are int32 or int64, and their values are clamped to the tensors that they index.

    Args:
        q: (batch, queries, heads, headdim), in float32, bfloat16 or float16. headdim is at most 256.
        k, v: (batch, keys, key_heads, headdim), in q's dtype. key_heads divides heads.
        causal: a query sees no later position.
        scale: a positive number. The default is 1 / sqrt(headdim).
        window: a query sees only keys that are less than this many positions away.
        key_starts, key_ends: (sequences,). Row b has only the keys from key_starts[b] to before key_ends[b].
        cu_seqlens: (sequences + 1,) offsets that never decrease, which cut a batch of 1 into sequences. Queries
            outside every sequence give zeros.
        cu_seqlens_k: the same for k and v. The default is `cu_seqlens`.
        block_table: (sequences, pages of a sequence). k and v are then (pages, page_size, key_heads, headdim), and
            sequence s has the first key_ends[s] keys of the pages that row s lists. There is no gradient.
        out: a tensor with q's shape and dtype, to be filled. It may overlap the inputs. There is no gradient.

    Returns:
        `out`, or a contiguous tensor with q's shape and dtype.
    """
    options = checked_flag("causal", causal), checked_scale(scale), checked_window(window)
    call = Call(q, k, v, key_starts, key_ends, cu_seqlens, cu_seqlens_k, block_table, out, *options)
    if out is None:
        return op.attention.check_and_call(checked, call)[0]  # type: ignore[no-any-return]
    if _may_overlap(out, (q, k, v)):  # one program would overwrite what another has yet to read
        call = checked(call)
        staged = out.clone()
        op.attention_into(call._replace(out=staged))
        return out.copy_(staged)
    op.attention_into.check_and_call(checked, call)
    return out


def _may_overlap(out: torch.Tensor, inputs: tuple[torch.Tensor, ...]) -> bool:
    """A traced tensor has no address to tell by."""
    for name, tensor in zip(("q", "k", "v", "out"), (*inputs, out)):
        check_tensor(name, tensor)
    return is_observed((out, *inputs)) or overlaps(out, inputs)
