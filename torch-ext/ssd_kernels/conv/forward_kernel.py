"""Forward. A thread walks a few channels along a segment of one row, with their window in registers.

out: (batch, length, dim) and final: (batch, halo, dim), both dense. common_kernels.py has the equations.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import code_at, given, widen
from . import common_kernels as common
from .common_kernels import STATE_DTYPE, X_DTYPE


@triton.jit
def ssd_conv_forward(
    x: tl.tensor, x_row: tl.tensor, x_token: tl.tensor, x_channel: tl.tensor, out: tl.tensor, final: tl.tensor,
    initial: tl.tensor, initial_row: tl.tensor, initial_token: tl.tensor, initial_channel: tl.tensor, ages: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, dim: tl.tensor, length: tl.tensor, width: tl.tensor, flags: tl.tensor,
    dilation: tl.tensor, segment: tl.tensor, segments: tl.tensor, first_program: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    channels, live, part = common.channels_of(first_program, dim, CHANNELS)
    row, first, left = common.segment_of(part, length, dilation, segment, segments)
    count, halo, start = tl.minimum(left, segment), (width - 1) * dilation, (row * length + first).to(tl.int32)
    code, state_code, pitch = code_at(flags, X_DTYPE), code_at(flags, STATE_DTYPE), dim.to(tl.int64)
    inputs = common.view(x, code, row * x_row, x_token, x_channel, channels, ADJACENT)
    outputs = common.view(out, code, row * length * pitch, pitch, 1, channels, True)
    state = common.view(initial, state_code, row * initial_row, initial_token, initial_channel, channels, False)
    sources, results = common.every(inputs, first, dilation), common.every(outputs, first, dilation)

    if given(final) & (first < dilation):
        kept = common.final_tokens(ages, row * length, length, halo)
        finals = common.view(final, code, row * halo * pitch, pitch, 1, channels, True)
        for place in range(first, halo, dilation):
            value = common.recall(inputs, state, length - halo + place, halo, live)
            common.write(finals, place, tl.where(halo - place <= kept, value, 0.0), live)

    # Each turn's tokens are asked for a turn early.
    coming = common.read_turn(sources, 0, count, live, STEPS)
    coming_ages = common.ages_of_turn(ages, start, 0, count, dilation, halo, STEPS)
    behind = common.read_behind(inputs, first, dilation, live & (count > 0), WIDTH)
    taps = common.load_filter(weight, bias, flags, channels, live, width, WIDTH)
    window = common.window_before(behind, inputs, state, first, dilation, halo, live & (count > 0), WIDTH)
    for turn in range(0, count, STEPS):
        values, present, targets = coming, coming_ages, common.every(results, turn, 1)
        coming = common.read_turn(sources, turn + STEPS, count, live, STEPS)
        coming_ages = common.ages_of_turn(ages, start, turn + STEPS, count, dilation, halo, STEPS)
        for step in tl.static_range(STEPS):
            window = common.slide(window, widen(values[step]), WIDTH)
            pre = tl.where(present[step] >= 0, common.convolve(window, taps, present[step], dilation, WIDTH), 0.0)
            common.write(targets, step, common.activate(pre, flags), live & (count - turn > step))
