"""out[batch, i, t] = source[batch, t, i] in float32, for the routes that take their operands one way only.

`out` is dense. Its rows are padded to whole vectors with `fill`.
"""

import triton
import triton.language as tl

from .tile_kernel import whole_vectors


@triton.jit
def gemm_transpose(
    source: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    terms: tl.tensor,
    lines: tl.tensor,
    batches: tl.tensor,
    fill: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    down, across = tl.cdiv(terms, SIDE), tl.cdiv(lines, SIDE)
    index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    batch = (index // across // down).to(tl.int64)
    if batch >= batches:
        return
    t = index // across % down * SIDE + tl.arange(0, SIDE)[:, None]
    i = index % across * SIDE + tl.arange(0, SIDE)[None, :]
    width = whole_vectors(terms, 4)
    inside = (t < terms) & (i < whole_vectors(lines, 4))
    values = tl.load(source + batch * step + t.to(tl.int64) * stride + i, inside, 0.0)
    tl.store(out + (batch * lines + i) * width + t, tl.where(t < terms, values, fill), (t < width) & (i < lines))
