"""out[t] = Σ_j weights[t, j]·outputs[rows[t, j]], added from +0 for j = 0, 1, …, and its gradients.

A *use* is a pair (t, j), numbered t·ranks + j. The backward pass is given the uses sorted by the row that they name, so
one program adds all that reach a row, and none needs an atomic. Rows are whole vectors, `pitch` wide.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import code_at, given, load_any, load_integers, program_id, store_any
from . import routes

_X_DTYPE, _WEIGHTS_DTYPE = tl.constexpr(routes.X_DTYPE), tl.constexpr(routes.WEIGHTS_DTYPE)


@triton.jit
def _weight_of(weights: tl.tensor, use: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return tl.where(given(weights), load_any(weights, code_at(flags, _WEIGHTS_DTYPE), use, given(weights)), 1.0)


@triton.jit
def combination_forward(
    outputs: tl.tensor, outputs_row: tl.tensor, out: tl.tensor, out_row: tl.tensor, rows: tl.tensor,
    weights: tl.tensor, count: tl.tensor, words: tl.tensor, pitch: tl.tensor, ranks: tl.tensor, flags: tl.tensor,
    first_program: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program, across, code = program_id(first_program), tl.cdiv(pitch, COLUMNS), code_at(flags, _X_DTYPE)
    token, at = (program // across).to(tl.int64), program % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for rank in range(ranks):
        use = token * ranks + rank
        row = load_integers(rows, use, rank < ranks, words)
        weight = tl.where(row < 0, 0.0, tl.where(row < count, _weight_of(weights, use, flags), float("nan")))
        total += weight * load_any(outputs, code, row * outputs_row + at, (at < pitch) & (row >= 0) & (row < count))
    store_any(out, code, token * out_row + at, total, at < pitch)


@triton.jit
def combination_backward(
    outputs: tl.tensor, outputs_row: tl.tensor, dy: tl.tensor, dy_row: tl.tensor, d_outputs: tl.tensor,
    d_outputs_row: tl.tensor, order: tl.tensor, starts: tl.tensor, weights: tl.tensor, d_weights: tl.tensor,
    pitch: tl.tensor, ranks: tl.tensor, flags: tl.tensor, first_program: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The uses of row r are order[starts[r]:starts[r + 1]]."""
    row, code = program_id(first_program).to(tl.int64), code_at(flags, _X_DTYPE)
    start = tl.load(starts + row)
    uses = (tl.load(starts + row + 1) - start).to(tl.int32)
    for first in range(0, pitch, COLUMNS):
        at = first + tl.arange(0, COLUMNS)
        total = tl.zeros((COLUMNS,), tl.float32)
        for index in range(uses):
            use = tl.load(order + start + index).to(tl.int32)
            upstream = load_any(dy, code, (use // ranks).to(tl.int64) * dy_row + at, at < pitch)
            total += _weight_of(weights, use, flags) * upstream
        store_any(d_outputs, code, row * d_outputs_row + at, total, at < pitch)
    for index in range(tl.where(given(weights), uses, 0)):
        use = tl.load(order + start + index).to(tl.int32)
        total = tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, pitch, COLUMNS):
            at = first + tl.arange(0, COLUMNS)
            upstream = load_any(dy, code, (use // ranks).to(tl.int64) * dy_row + at, at < pitch)
            total += upstream * load_any(outputs, code, row * outputs_row + at, at < pitch)
        store_any(d_weights, code_at(flags, _WEIGHTS_DTYPE), use, tl.sum(total, 0), given(weights))
