"""out[batch, i, j] = source[batch, i, j] for j < columns, and `fill` from there up to `width`. Any strides work.

One launch makes up to two such copies. The first has the first `tiles` programs.
"""

import triton
import triton.language as tl


@triton.jit
def _move(
    dtype: tl.constexpr,
    source: tl.tuple,
    out: tl.tuple,
    job: tl.tuple,
    corner: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, width, _, fill = job
    batch, row, column = corner
    # With one axis, neighbouring threads take neighbouring columns whatever layout the compiler prefers.
    flat = tl.arange(0, ROWS * COLUMNS)
    i, j = flat // COLUMNS, column + flat % COLUMNS
    height = tl.minimum(rows - row, ROWS).to(tl.int32)
    read = source[0].to(tl.pointer_type(dtype)) + (batch * source[1] + row * source[2] + j * source[3])
    written = out[0].to(tl.pointer_type(dtype)) + (batch * out[1] + row * out[2] + j * out[3])
    values = tl.load(read + i * source[2], i < tl.where(j < columns, height, 0), fill.to(dtype))
    tl.store(written + i * out[2], values, i < tl.where(j < width, height, 0))


@triton.jit
def _copy(
    index: tl.tensor, source: tl.tuple, out: tl.tuple, job: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A matrix is (address, step, stride, distance between columns). Elements move as integers, so NaNs keep bits."""
    rows, _, width, itemsize, _ = job
    down, across = ((rows + (ROWS - 1)) // ROWS).to(tl.int32), ((width + (COLUMNS - 1)) // COLUMNS).to(tl.int32)
    batch = (index // across // down).to(tl.int64)
    corner = batch, (index // across % down).to(tl.int64) * ROWS, (index % across).to(tl.int64) * COLUMNS
    if itemsize == 4:
        _move(tl.int32, source, out, job, corner, ROWS, COLUMNS)
    else:
        _move(tl.int16, source, out, job, corner, ROWS, COLUMNS)


@triton.jit
def gemm_copy(
    source: tl.tensor,
    out: tl.tensor,
    source_2: tl.tensor,
    out_2: tl.tensor,
    source_step: tl.tensor,
    source_stride: tl.tensor,
    source_unit: tl.tensor,
    out_step: tl.tensor,
    out_stride: tl.tensor,
    out_unit: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    itemsize: tl.tensor,
    fill: tl.tensor,
    tiles: tl.tensor,
    source_step_2: tl.tensor,
    source_stride_2: tl.tensor,
    source_unit_2: tl.tensor,
    out_step_2: tl.tensor,
    out_stride_2: tl.tensor,
    out_unit_2: tl.tensor,
    rows_2: tl.tensor,
    columns_2: tl.tensor,
    width_2: tl.tensor,
    itemsize_2: tl.tensor,
    fill_2: tl.tensor,
    tiles_2: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    if index < tiles:
        matrices = (source, source_step, source_stride, source_unit), (out, out_step, out_stride, out_unit)
        _copy(index, matrices[0], matrices[1], (rows, columns, width, itemsize, fill), ROWS, COLUMNS)
    elif index - tiles < tiles_2:
        others = (
            (source_2, source_step_2, source_stride_2, source_unit_2),
            (out_2, out_step_2, out_stride_2, out_unit_2),
        )
        _copy(index - tiles, others[0], others[1], (rows_2, columns_2, width_2, itemsize_2, fill_2), ROWS, COLUMNS)
