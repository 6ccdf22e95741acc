"""Functions of a whole row. With top = max(x), s = (x - top)·scale, total = Σ exp(s) and p = exp(s) / total:

    kind            out                     dx
    sum             scale·Σ x               scale·dy
    softmax         p                       scale·p·(dy - Σ p·dy)
    log_softmax     s - log(total)          scale·(dy - p·Σ dy)
    token_logprobs  s[token] - log(total)   scale·dy·([at the token] - p)

Each column of a tile adds every COLUMNS-th element in ascending order, and then the columns are added. Elements are
read one by one and in any dtype, so neither alignment nor dtype has a say in that order, and no row is copied.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import LOG2_E, code_at, load_any, load_integers, program_id, store_any
from . import routes

_SUM, _SOFTMAX = tl.constexpr(routes.KINDS.index("sum")), tl.constexpr(routes.KINDS.index("softmax"))
_TOKEN = tl.constexpr(routes.KINDS.index("token_logprobs"))
_X_DTYPE, _OUT_DTYPE = tl.constexpr(routes.X_DTYPE), tl.constexpr(routes.OUT_DTYPE)


@triton.jit
def _read(matrix: tl.tuple, first: tl.tensor, COLUMNS: tl.constexpr) -> tuple:
    """The tile from column `first` on, its columns, and which of its elements exist."""
    pointer, code, starts, live, width = matrix
    at = first + tl.arange(0, COLUMNS)[None, :]
    inside = live & (at < width)
    return load_any(pointer, code, starts + at, inside), at, inside


@triton.jit
def _weight(shifted: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp2(shifted * (scale * LOG2_E))


@triton.jit
def _sum(matrix: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, matrix[4], COLUMNS):
        totals += _read(matrix, first, COLUMNS)[0]
    return tl.sum(totals, 1)[:, None]


@triton.jit
def _top_and_total(matrix: tl.tuple, scale: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """In one pass: the sums so far are scaled down when a tile raises the maximum. That starts finite, so that a tile
    of masked logits makes no NaN."""
    top = tl.full((ROWS, 1), -3.4028234663852886e38, tl.float32)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, matrix[4], COLUMNS):
        values, _, inside = _read(matrix, first, COLUMNS)
        values = tl.where(inside, values, -float("inf"))
        raised = tl.maximum(top, tl.max(values, 1)[:, None])
        totals = tl.fma(totals, _weight(top - raised, scale), _weight(values - raised, scale))
        top = raised
    return top, tl.sum(totals, 1)[:, None]


@triton.jit
def reduction_forward(
    x: tl.tensor, x_row: tl.tensor, tokens: tl.tensor, out: tl.tensor, rows: tl.tensor, scale: tl.tensor,
    width: tl.tensor, kind: tl.tensor, words: tl.tensor, flags: tl.tensor, first_program: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = program_id(first_program).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, x_code, out_code = row < rows, code_at(flags, _X_DTYPE), code_at(flags, _OUT_DTYPE)
    xs = x, x_code, row * x_row, live, width
    if kind == _SUM:
        store_any(out, out_code, row, _sum(xs, ROWS, COLUMNS) * scale, live)
    else:
        top, total = _top_and_total(xs, scale, ROWS, COLUMNS)
        share, log_total = 1.0 / total, tl.log(total)
        if kind == _TOKEN:
            token = load_integers(tokens, row, live, words)
            chosen = load_any(x, x_code, row * x_row + token, live & (token >= 0) & (token < width))
            found = tl.where(token < width, (chosen - top) * scale - log_total, float("nan"))
            store_any(out, out_code, row, tl.where(token < 0, 0.0, found), live)
        else:
            for first in range(0, width, COLUMNS):
                values, at, inside = _read(xs, first, COLUMNS)
                shifted = values - top
                result = tl.where(kind == _SOFTMAX, _weight(shifted, scale) * share, shifted * scale - log_total)
                store_any(out, out_code, row * width + at, result, inside)


@triton.jit
def reduction_backward(
    x: tl.tensor, x_row: tl.tensor, dy: tl.tensor, dy_row: tl.tensor, tokens: tl.tensor, out: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, width: tl.tensor, kind: tl.tensor, words: tl.tensor, flags: tl.tensor,
    first_program: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`out` gets dx, in x's dtype."""
    row = program_id(first_program).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, x_code, dy_code = row < rows, code_at(flags, _X_DTYPE), code_at(flags, _OUT_DTYPE)
    xs, dys = (x, x_code, row * x_row, live, width), (dy, dy_code, row * dy_row, live, width)
    single = load_any(dy, dy_code, row * dy_row, live) * scale
    if kind == _SUM:
        for first in range(0, width, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            spread = tl.broadcast_to(single, (ROWS, COLUMNS))
            store_any(out, x_code, row * width + column, spread, live & (column < width))
    else:
        top, total = _top_and_total(xs, scale, ROWS, COLUMNS)
        share = 1.0 / total
        if kind == _TOKEN:
            token = load_integers(tokens, row, live, words)
            single = tl.where(token < width, single, float("nan"))
            for first in range(0, width, COLUMNS):
                values, at, inside = _read(xs, first, COLUMNS)
                dx = single * (tl.where(at == token, 1.0, 0.0) - _weight(values - top, scale) * share)
                store_any(out, x_code, row * width + at, tl.where(token < 0, 0.0, dx), inside)
        else:
            totals = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(0, width, COLUMNS):
                values, at, inside = _read(xs, first, COLUMNS)
                upstream = _read(dys, first, COLUMNS)[0]
                totals += tl.where(inside & (kind == _SOFTMAX), _weight(values - top, scale) * share, 1.0) * upstream
            common = tl.sum(totals, 1)[:, None]
            for first in range(0, width, COLUMNS):
                values, at, inside = _read(xs, first, COLUMNS)
                upstream, p = _read(dys, first, COLUMNS)[0], _weight(values - top, scale) * share
                dx = tl.where(kind == _SOFTMAX, p * (upstream - common), upstream - p * common)
                store_any(out, x_code, row * width + at, dx * scale, inside)
