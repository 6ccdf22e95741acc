"""What the convolution's kernels share. For a channel, with w[lag] = weight[width - 1 - lag]:

    pre[t] = bias + Σ_lag w[lag] · x[t - lag·dilation]        out[t] = silu(pre[t]), or pre[t]

Every kernel adds the terms in one order, the oldest first, so a token has the same bits from each.

A *view* is one row of a (rows, tokens, channels) tensor, as (its channels' pointers, dtype code, token stride).
A *window* is a tuple of a token and those before it, by lag.
The *halo* is the (width - 1)·dilation tokens that a token reaches back. Tokens -halo to -1 are the initial state.
A token's *age* is how many of those belong to its sequence, and -1 for padding or a token past the row's end.
A token is *plain* if it has all WIDTH terms and silu, as nearly all of a model's do. It needs no selects.
"""

import triton
import triton.language as tl

from ..runtime.abi import DTYPE_CODES
from ..runtime.triton_math import code_at, given, load_any, narrow, program_id, quick_sigmoid, store_any, widen
from . import routes

X_DTYPE = tl.constexpr(routes.X_DTYPE)
WEIGHT_DTYPE = tl.constexpr(routes.WEIGHT_DTYPE)
BIAS_DTYPE = tl.constexpr(routes.BIAS_DTYPE)
STATE_DTYPE = tl.constexpr(routes.STATE_DTYPE)
SILU = tl.constexpr(routes.SILU)
_FP32 = tl.constexpr(DTYPE_CODES["fp32"])
_BF16 = tl.constexpr(DTYPE_CODES["bf16"])


@triton.jit
def channels_of(first_program: tl.tensor, dim: tl.tensor, CHANNELS: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """This program's channels, which of them exist, and its place among the programs that have the same ones."""
    program, blocks = program_id(first_program), (dim + CHANNELS - 1) // CHANNELS
    channels = program % blocks * CHANNELS + tl.arange(0, CHANNELS)
    return channels.to(tl.int64), channels < dim, program // blocks


@triton.jit
def segment_of(
    part: tl.tensor, length: tl.tensor, dilation: tl.tensor, segment: tl.tensor, segments: tl.tensor
) -> "tuple[tl.tensor, ...]":
    """A part has up to `segment` tokens, `dilation` apart. Gives its row, its first token, and how many are left."""
    index = part // dilation
    first = index % segments * segment * dilation + part % dilation
    return (index // segments).to(tl.int64), first, (length - first + dilation - 1) // dilation


@triton.jit
def view(
    pointer: tl.tensor, code: tl.tensor, start: tl.tensor, token_stride: tl.tensor, channel_stride: tl.tensor,
    channels: tl.tensor, ADJACENT: tl.constexpr,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    if ADJACENT:
        offsets = start + channels
    else:
        offsets = start + channels * channel_stride
    if pointer.dtype.element_ty == tl.int16:
        halves = tl.where(code == _FP32, 2, 1)
        offsets, token_stride = offsets * halves, token_stride * halves
    return pointer + offsets, code, token_stride


@triton.jit
def every(tokens: "tuple[tl.tensor, ...]", first: tl.tensor, spacing: tl.tensor) -> "tuple[tl.tensor, ...]":
    """The view of the tokens first, first + spacing and so on."""
    pointers, code, stride = tokens
    return pointers + first * stride, code, spacing * stride


@triton.jit
def read(tokens: "tuple[tl.tensor, ...]", token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Not yet widened, if the route knows the dtype, since that would wait for memory. Masked elements are anything."""
    pointers, code, stride = tokens
    if pointers.dtype.element_ty == tl.int16:
        values = load_any(pointers + stride * token, code, 0, mask)
    else:
        values = tl.load(pointers + stride * token, mask)
    return values


@triton.jit
def write(tokens: "tuple[tl.tensor, ...]", token: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    pointers, code, stride = tokens
    if pointers.dtype.element_ty == tl.int16:
        store_any(pointers + stride * token, code, 0, values, mask)
    elif values.dtype == pointers.dtype.element_ty:
        tl.store(pointers + stride * token, values, mask)
    else:
        tl.store(pointers + stride * token, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def read_turn(
    tokens: "tuple[tl.tensor, ...]", turn: tl.tensor, count: tl.tensor, live: tl.tensor, STEPS: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """STEPS tokens from `turn` on, of `count` in all. No compiler gathers loads above stores by itself."""
    values, nearest = (), every(tokens, turn, 1)
    for step in tl.static_range(STEPS):
        values = values + (read(nearest, step, live & (count - turn > step)),)
    return values


@triton.jit
def ages_of_turn(
    ages: tl.tensor, start: tl.tensor, turn: tl.tensor, count: tl.tensor, dilation: tl.tensor, halo: tl.tensor,
    STEPS: tl.constexpr,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    """`start` is the place of the segment's first token in `ages`, which is null if each row is one sequence."""
    values, nearest = (), ages + (start + turn * dilation)
    for step in tl.static_range(STEPS):
        inside = count - turn > step
        values = values + (tl.load(nearest + dilation * step, given(ages) & inside, other=tl.where(inside, halo, -1)),)
    return values


@triton.jit
def plain_tokens(
    ages: tl.tensor, start: tl.tensor, count: tl.tensor, dilation: tl.tensor, width: tl.tensor, flags: tl.tensor,
    WIDTH: tl.constexpr, MOST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How many plain tokens a segment of `count` starts with. It may stop counting at MOST."""
    if given(ages):
        token = tl.arange(0, MOST)
        age = tl.load(ages + start + token * dilation, token < count, other=-1)
        count = tl.min(tl.where(age < dilation * (WIDTH - 1), token, MOST))
    return tl.where((width == WIDTH) & ((flags & SILU) != 0), tl.maximum(count, 0), 0)


@triton.jit
def final_tokens(ages: tl.tensor, start: tl.tensor, length: tl.tensor, halo: tl.tensor) -> tl.tensor:
    """How many tokens of the final state belong to the row's last sequence. The others are zero."""
    return tl.minimum(tl.load(ages + start + length - 1, given(ages), other=halo) + 1, halo)


@triton.jit
def recall(
    x: "tuple[tl.tensor, ...]", initial: "tuple[tl.tensor, ...]", token: tl.tensor, halo: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """A token of x or of the initial state, as float32."""
    newer = widen(read(x, token, mask & (token >= 0)))
    return tl.where(token >= 0, newer, read(initial, token + halo, mask & (token < 0)))


@triton.jit
def read_behind(
    x: "tuple[tl.tensor, ...]", token: tl.tensor, dilation: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    values = ()
    for lag in tl.static_range(1, WIDTH):
        values = values + (read(x, token - dilation * lag, mask & (token >= dilation * lag)),)
    return values


@triton.jit
def window_before(
    behind: "tuple[tl.tensor, ...]", x: "tuple[tl.tensor, ...]", initial: "tuple[tl.tensor, ...]", token: tl.tensor,
    dilation: tl.tensor, halo: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    """A window that `slide` turns into that of `token`, from what `read_behind` gave."""
    window = ()
    for lag in tl.static_range(1, WIDTH):
        window = window + (tl.where(token >= dilation * lag, widen(behind[lag - 1]), 0.0),)
    window = window + (tl.zeros(mask.shape, tl.float32),)
    if (initial[1] != 0) & (token < halo):
        for earlier in range(token - halo, token, dilation):
            window = slide(window, recall(x, initial, earlier, halo, mask), WIDTH)
    return window


@triton.jit
def slide(window: "tuple[tl.tensor, ...]", newest: tl.tensor, WIDTH: tl.constexpr) -> "tuple[tl.tensor, ...]":
    moved = (newest,)
    for lag in tl.static_range(WIDTH - 1):
        moved = moved + (window[lag],)
    return moved


@triton.jit
def _load_filter(
    weight: tl.tensor, bias: tl.tensor, flags: tl.tensor, channels: tl.tensor, live: tl.tensor, width: tl.tensor,
    WIDTH: tl.constexpr, dtype: tl.constexpr,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    taps, newest = (), weight.to(tl.pointer_type(dtype)) + (channels.to(tl.int32) * width + (width - 1))
    for lag in tl.static_range(WIDTH):
        taps = taps + (widen(tl.load(newest + -lag, live & (width > lag))),)
    return taps + (load_bias(bias, flags, channels, live),)


@triton.jit
def load_filter(
    weight: tl.tensor, bias: tl.tensor, flags: tl.tensor, channels: tl.tensor, live: tl.tensor, width: tl.tensor,
    WIDTH: tl.constexpr,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    """w by lag, and then the bias. Loading without a branch would take more registers than the walk itself."""
    code = code_at(flags, WEIGHT_DTYPE)
    if code == _FP32:
        taps = _load_filter(weight, bias, flags, channels, live, width, WIDTH, tl.float32)
    elif code == _BF16:
        taps = _load_filter(weight, bias, flags, channels, live, width, WIDTH, tl.bfloat16)
    else:
        taps = _load_filter(weight, bias, flags, channels, live, width, WIDTH, tl.float16)
    return taps


@triton.jit
def load_bias(bias: tl.tensor, flags: tl.tensor, channels: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Never -0, so that leaving a term out gives the bits of adding a term that is zero."""
    values = load_any(bias, code_at(flags, BIAS_DTYPE), channels, live)
    return tl.where(values == 0, 0.0, values)


@triton.jit
def convolve(
    window: "tuple[tl.tensor, ...]", taps: "tuple[tl.tensor, ...]", age: tl.tensor, dilation: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """pre. A term from another sequence is left out and not multiplied by zero, since it may be NaN."""
    total = taps[WIDTH]
    for lag in tl.static_range(WIDTH - 1, 0, -1):
        total = tl.where(age >= dilation * lag, tl.fma(taps[lag], window[lag], total), total)
    return tl.fma(taps[0], window[0], total)


@triton.jit
def convolve_plain(window: "tuple[tl.tensor, ...]", taps: "tuple[tl.tensor, ...]", WIDTH: tl.constexpr) -> tl.tensor:
    return convolve(window, taps, WIDTH - 1, 1, WIDTH)


@triton.jit
def activate(pre: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return tl.where((flags & SILU) != 0, pre * quick_sigmoid(pre), pre)


@triton.jit
def through_activation(d_out: tl.tensor, pre: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """The gradient of pre."""
    opened = quick_sigmoid(pre)
    return tl.where((flags & SILU) != 0, d_out * opened * tl.fma(pre, 1.0 - opened, 1.0), d_out)
