"""ends[g] = the sum of the row counts up to group g's, each first clamped to [0, m] so that the sum cannot wrap."""

import triton
import triton.language as tl


@triton.jit
def gemm_ends(
    counts: tl.tensor,
    ends: tl.tensor,
    stride: tl.tensor,
    m: tl.tensor,
    groups: tl.tensor,
    itemsize: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    before = m * 0
    for first in range(0, groups, GROUPS):
        group = first + tl.arange(0, GROUPS)
        if itemsize == 8:
            rows = tl.load(counts.to(tl.pointer_type(tl.int64)) + group * stride, group < groups, 0)
        else:
            rows = tl.load(counts + group * stride, group < groups, 0).to(tl.int64)
        rows = tl.minimum(tl.maximum(rows, 0), m)
        tl.store(ends + group, before + tl.cumsum(rows, 0), group < groups)
        before += tl.sum(rows, 0)
