"""Adds up the chunks' shares of dA, d(dt_bias) and dD, which finish_kernel.py leaves in `totals`.

A program takes one head of one gradient, and stores it in its parameter's dtype. An absent gradient is skipped.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import code_at, given, program_id, store_any
from . import common_kernels as common


@triton.jit
def ssd_totals(
    totals: tl.tensor, dA: tl.tensor, d_bias: tl.tensor, dD: tl.tensor,
    heads: tl.tensor, chunks: tl.tensor, flags: tl.tensor, first_program: tl.tensor,
) -> None:  # fmt: skip
    program = program_id(first_program)
    which, head = program // heads, program % heads
    shares, lane = totals + program.to(tl.int64) * chunks, tl.arange(0, 512)
    sums = tl.zeros((512,), tl.float32)
    for first in range(0, chunks, 512):
        sums += tl.load(shares + first + lane, first + lane < chunks, other=0.0)
    total = tl.sum(sums)
    store_any(dA, code_at(flags, common.A_DTYPE), head, total, which == 0)
    store_any(d_bias, code_at(flags, common.BIAS_DTYPE), head, total, (which == 1) & given(d_bias))
    store_any(dD, code_at(flags, common.D_DTYPE), head, total, (which == 2) & given(dD))
