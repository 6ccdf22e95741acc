"""Backward. A thread walks a segment as in the forward pass, and recomputes pre. With g the gradient of pre:

    dx[t] = Σ_lag w[lag] · g[t + lag·dilation]      dw[lag] = Σ_t g[t] · x[t - lag·dilation]      dbias = Σ_t g[t]

A token's dx is whole WIDTH - 1 steps after it, so the walk goes that far into the next segment.
The output's gradient lies in up to three tensors: d_second from channel `second` on, and d_third from `third` on.
shares: (parts, width + 1, dim) receives this segment's sums, for each column of the weight and then the bias.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import code_at, program_id, widen
from . import common_kernels as common
from .common_kernels import SILU, STATE_DTYPE, X_DTYPE
from .routes import MAX_SEGMENT

_MAX_SEGMENT = tl.constexpr(MAX_SEGMENT)


@triton.jit
def ssd_conv_backward(
    x: tl.tensor, x_row: tl.tensor, x_token: tl.tensor, x_channel: tl.tensor,
    d_out: tl.tensor, d_out_row: tl.tensor, d_out_token: tl.tensor, d_out_channel: tl.tensor,
    d_second: tl.tensor, d_second_row: tl.tensor, d_second_token: tl.tensor, d_second_channel: tl.tensor,
    d_third: tl.tensor, d_third_row: tl.tensor, d_third_token: tl.tensor, d_third_channel: tl.tensor,
    dx: tl.tensor, dx_row: tl.tensor, dx_token: tl.tensor, dx_channel: tl.tensor,
    second: tl.tensor, third: tl.tensor, shares: tl.tensor,
    initial: tl.tensor, initial_row: tl.tensor, initial_token: tl.tensor, initial_channel: tl.tensor, ages: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, dim: tl.tensor, length: tl.tensor, width: tl.tensor, flags: tl.tensor,
    dilation: tl.tensor, segment: tl.tensor, segments: tl.tensor, first_program: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr, ADJACENT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    part, source, in_source = _source_of(first_program, second, third, dim, CHANNELS)
    channels = (in_source + _pick(source, 0, second, third)).to(tl.int64)
    live = in_source < _pick(source, second, third - second, dim - third)
    d_out, d_row = _pick(source, d_out, d_second, d_third), _pick(source, d_out_row, d_second_row, d_third_row)
    d_token = _pick(source, d_out_token, d_second_token, d_third_token)
    d_channel = _pick(source, d_out_channel, d_second_channel, d_third_channel)
    row, first, left = common.segment_of(part, length, dilation, segment, segments)
    count, halo, start = tl.minimum(left, segment), (width - 1) * dilation, (row * length + first).to(tl.int32)
    reach = tl.minimum(left, count + width - 1)
    code, state_code = code_at(flags, X_DTYPE), code_at(flags, STATE_DTYPE)
    inputs = common.view(x, code, row * x_row, x_token, x_channel, channels, ADJACENT)
    incoming = common.view(d_out, code, row * d_row, d_token, d_channel, in_source.to(tl.int64), ADJACENT)
    outgoing = common.view(dx, code, row * dx_row, dx_token, dx_channel, channels, ADJACENT)
    state = common.view(initial, state_code, row * initial_row, initial_token, initial_channel, channels, False)
    sources = common.every(inputs, first, dilation)
    incoming, outgoing = common.every(incoming, first, dilation), common.every(outgoing, first, dilation)

    behind = common.read_behind(inputs, first, dilation, live & (count > 0), WIDTH)
    taps = common.load_filter(weight, bias, flags, channels, live, width, WIDTH)
    window = common.window_before(behind, inputs, state, first, dilation, halo, live & (count > 0), WIDTH)
    zero = tl.zeros((CHANNELS,), tl.float32)
    d_window, d_taps, d_bias = (), (), zero
    for _ in tl.static_range(WIDTH):
        d_window, d_taps = d_window + (zero,), d_taps + (zero,)

    plain = 0
    if ADJACENT:
        plain = common.plain_tokens(ages, start, count, dilation, width, flags, WIDTH, _MAX_SEGMENT) // STEPS * STEPS
        for turn in tl.range(0, plain, STEPS, num_stages=STAGES):
            xs, d_outs = (), ()
            for step in tl.static_range(STEPS):
                xs = xs + (common.read(common.every(sources, turn, 1), step, live),)
                d_outs = d_outs + (common.read(common.every(incoming, turn, 1), step, live),)
            finished = common.every(outgoing, turn - (WIDTH - 1), 1)
            for step in tl.static_range(STEPS):
                window = common.slide(window, widen(xs[step]), WIDTH)
                g = common.through_activation(widen(d_outs[step]), common.convolve_plain(window, taps, WIDTH), SILU)
                d_window = _accumulate(common.slide(d_window, zero, WIDTH), g, taps, WIDTH - 1, 1, WIDTH)
                d_taps, d_bias = _accumulate(d_taps, g, window, WIDTH - 1, 1, WIDTH), d_bias + g
                common.write(finished, step, d_window[WIDTH - 1], live & (turn + step >= WIDTH - 1))

    coming = common.read_turn(sources, plain, reach, live, STEPS)
    coming_gradients = common.read_turn(incoming, plain, reach, live, STEPS)
    coming_ages = common.ages_of_turn(ages, start, plain, reach, dilation, halo, STEPS)
    for turn in range(plain, count + (WIDTH - 1), STEPS):
        values, gradients, present = coming, coming_gradients, coming_ages
        coming = common.read_turn(sources, turn + STEPS, reach, live, STEPS)
        coming_gradients = common.read_turn(incoming, turn + STEPS, reach, live, STEPS)
        coming_ages = common.ages_of_turn(ages, start, turn + STEPS, reach, dilation, halo, STEPS)
        whole = turn - (WIDTH - 1)
        targets = common.every(outgoing, whole, 1)
        for step in tl.static_range(STEPS):
            age, own = present[step], tl.where(count - turn > step, present[step], -1)
            window = common.slide(window, widen(values[step]), WIDTH)
            pre = common.convolve(window, taps, age, dilation, WIDTH)
            g = common.through_activation(widen(gradients[step]), pre, flags)
            d_window = _accumulate(common.slide(d_window, zero, WIDTH), g, taps, age, dilation, WIDTH)
            d_taps = _accumulate(d_taps, g, window, own, dilation, WIDTH)
            d_bias = tl.where(own >= 0, d_bias + g, d_bias)
            common.write(targets, step, d_window[WIDTH - 1], live & ((whole + step >= 0) & (whole + step < count)))

    pitch = dim.to(tl.int64)
    bias_share = shares + (part.to(tl.int64) * (width + 1) + width) * pitch + channels
    tl.store(bias_share, d_bias, live)
    for lag in tl.static_range(WIDTH):
        tl.store(bias_share - pitch * (lag + 1), d_taps[lag], live & (width > lag))


@triton.jit
def _source_of(
    first_program: tl.tensor, second: tl.tensor, third: tl.tensor, dim: tl.tensor, CHANNELS: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """This program's part, which of the three tensors has its channels' gradient, and its channels in that one."""
    before_second = tl.cdiv(second, CHANNELS)
    before_third = before_second + tl.cdiv(third - second, CHANNELS)
    program, blocks = program_id(first_program), before_third + tl.cdiv(dim - third, CHANNELS)
    block = program % blocks
    source = (block >= before_second).to(tl.int32) + (block >= before_third).to(tl.int32)
    block -= _pick(source, 0, before_second, before_third)
    return program // blocks, source, block * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def _pick(index: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(index == 0, first, tl.where(index == 1, second, third))


@triton.jit
def _accumulate(
    sums: "tuple[tl.tensor, ...]", g: tl.tensor, factors: "tuple[tl.tensor, ...]", age: tl.tensor,
    dilation: tl.tensor, WIDTH: tl.constexpr,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    """sums[lag] + g·factors[lag], for the lags that stay inside the sequence."""
    added = ()
    for lag in tl.static_range(WIDTH):
        added = added + (tl.where(age >= dilation * lag, tl.fma(g, factors[lag], sums[lag]), sums[lag]),)
    return added
