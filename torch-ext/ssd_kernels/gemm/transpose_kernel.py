"""out[batch, i, t] = source[batch, t, i] in float32, for the routes that take their operands one way only.

`out` is dense. Its rows are padded to whole vectors with `fill`. One launch transposes up to two operands. The first
has the first `tiles` programs.
"""

import triton
import triton.language as tl

from .tile_kernel import whole_vectors


@triton.jit
def _transpose(index: tl.tensor, source: tl.tensor, out: tl.tensor, job: tl.tuple, SIDE: tl.constexpr) -> None:
    stride, step, terms, lines, fill = job
    down, across = tl.cdiv(terms, SIDE), tl.cdiv(lines, SIDE)
    batch = (index // across // down).to(tl.int64)
    t = index // across % down * SIDE + tl.arange(0, SIDE)[:, None]
    i = index % across * SIDE + tl.arange(0, SIDE)[None, :]
    width = whole_vectors(terms, 4)
    inside = (t < terms) & (i < whole_vectors(lines, 4))
    values = tl.load(source + batch * step + t.to(tl.int64) * stride + i, inside, 0.0)
    tl.store(out + (batch * lines + i) * width + t, tl.where(t < terms, values, fill), (t < width) & (i < lines))


@triton.jit
def gemm_transpose(
    source: tl.tensor,
    out: tl.tensor,
    source_2: tl.tensor,
    out_2: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    terms: tl.tensor,
    lines: tl.tensor,
    fill: tl.tensor,
    tiles: tl.tensor,
    stride_2: tl.tensor,
    step_2: tl.tensor,
    terms_2: tl.tensor,
    lines_2: tl.tensor,
    fill_2: tl.tensor,
    tiles_2: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    if index < tiles:
        _transpose(index, source, out, (stride, step, terms, lines, fill), SIDE)
    elif index - tiles < tiles_2:
        _transpose(index - tiles, source_2, out_2, (stride_2, step_2, terms_2, lines_2, fill_2), SIDE)
