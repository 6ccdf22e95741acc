"""Each query's d_out · out, which is the weighted mean of its d_out · v[j]. A program takes ROWS queries of a head."""

import triton
import triton.language as tl

from ..runtime.triton_math import load_any, program_id


@triton.jit
def attention_means(
    d_out: tl.tensor, d_out_row: tl.tensor, d_out_token: tl.tensor, d_out_head: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_token: tl.tensor, out_head: tl.tensor,
    means: tl.tensor, queries: tl.tensor, heads: tl.tensor, width: tl.tensor, code: tl.tensor,
    first_program: tl.tensor, ROWS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    program, tiles = program_id(first_program), tl.cdiv(queries, ROWS)
    head, row, token = program % heads, program // heads // tiles, program // heads % tiles * ROWS + tl.arange(0, ROWS)
    d_out_at = (row * d_out_row + head * d_out_head + token * d_out_token)[:, None]
    out_at = (row * out_row + head * out_head + token * out_token)[:, None]
    terms = tl.zeros((ROWS, TERMS), tl.float32)
    for first in range(0, width, TERMS):
        channel = (first + tl.arange(0, TERMS))[None, :]
        mask = (token < queries)[:, None] & (channel < width)
        left, right = load_any(d_out, code, d_out_at + channel, mask), load_any(out, code, out_at + channel, mask)
        terms = tl.fma(left, right, terms)
    tl.store(means + (row * heads + head) * queries + token, tl.sum(terms, 1), token < queries)
