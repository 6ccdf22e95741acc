"""The update of a state whose channels are contiguous, aligned and at most 256 long. common_kernels.py has the rest.

A team of 2**team_bits lanes takes four channels, and each of its lanes holds a vec4 of adjacent states of all four.
Lane i also *owns* channel i % 4: it does that channel's scalar work, and hands the results to the three beside it.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import LOG2_E, code_at, narrow, store_any, widen
from . import common_kernels as common
from . import routes
from .common_kernels import fetch, value_of

VEC4 = tl.constexpr(routes.VEC4)


@triton.jit
def with_neighbour(value: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """value[i] + value[i ^ DISTANCE]."""
    pairs = tl.reshape(value, (value.shape[0] // (2 * DISTANCE), 2, DISTANCE))
    return tl.reshape(tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape), value.shape)


@triton.jit
def from_owners(value: tl.tensor, lane: tl.tensor) -> "tuple[tl.tensor, ...]":
    """The values of four adjacent lanes, in each of them. A sum of two integers, less one's own, is the other."""
    own = value.to(tl.int32, bitcast=True)
    beside = with_neighbour(own, 1) - own
    even, odd = tl.where((lane & 1) == 0, own, beside), tl.where((lane & 1) == 0, beside, own)
    far_even, far_odd = with_neighbour(even, 2) - even, with_neighbour(odd, 2) - odd
    low = (lane & 2) == 0
    return (
        tl.where(low, even, far_even).to(tl.float32, bitcast=True),
        tl.where(low, odd, far_odd).to(tl.float32, bitcast=True),
        tl.where(low, far_even, even).to(tl.float32, bitcast=True),
        tl.where(low, far_odd, odd).to(tl.float32, bitcast=True),
    )


@triton.jit
def to_owners(sums: "tuple[tl.tensor, ...]", lane: tl.tensor, team_bits: tl.tensor) -> tl.tensor:
    """Adds each of the four channels' sums over the team. A lane gets that of the channel it owns."""
    low = tl.where((lane & 1) == 0, with_neighbour(sums[0], 1), with_neighbour(sums[1], 1))
    high = tl.where((lane & 1) == 0, with_neighbour(sums[2], 1), with_neighbour(sums[3], 1))
    total = tl.where((lane & 2) == 0, with_neighbour(low, 2), with_neighbour(high, 2))
    for bit in tl.static_range(2, 5):
        total = tl.where(team_bits > bit, with_neighbour(total, 1 << bit), total)
    if team_bits > 5:  # a branch, since this step crosses warps
        total = with_neighbour(total, 32)
    return total


@triton.jit
def ssd_state_update_vec4(
    state: tl.tensor, x: tl.tensor, dt: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor,
    D: tl.tensor, z: tl.tensor, bias: tl.tensor, slots: tl.tensor, out: tl.tensor,
    state_slot: tl.tensor, state_head: tl.tensor, state_channel: tl.tensor,
    pool: tl.tensor, group_factor: tl.tensor,
    heads: tl.tensor, dim: tl.tensor, flags: tl.tensor, slots_row: tl.tensor,
    dstate: tl.tensor, B_row: tl.tensor, B_group: tl.tensor, C_row: tl.tensor, C_group: tl.tensor,
    A_head: tl.tensor, A_channel: tl.tensor,
    x_row: tl.tensor, x_head: tl.tensor, x_channel: tl.tensor,
    dt_row: tl.tensor, dt_head: tl.tensor, dt_channel: tl.tensor,
    z_row: tl.tensor, z_head: tl.tensor, z_channel: tl.tensor,
    D_head: tl.tensor, D_channel: tl.tensor, bias_head: tl.tensor, bias_channel: tl.tensor,
    team_bits: tl.tensor, LANES: tl.constexpr, MATRIX: tl.constexpr,
) -> None:  # fmt: skip
    """Without MATRIX, A is constant along the states."""
    row, head, group, slot, served = common.locate(slots, slots_row, pool, group_factor, flags)
    lane = tl.arange(0, LANES)
    in_team = lane & ((1 << team_bits) - 1)
    first = ((tl.program_id(0) * LANES + lane) >> team_bits) * VEC4
    n = (in_team * VEC4)[:, None] + tl.arange(0, VEC4)[None, :]

    place = state + ((slot * state_slot + head * state_head + first * state_channel)[:, None] + n)
    remaining = tl.where(served, dim, 0) - first
    places, masks, olds, rates = (), (), (), ()
    for i in tl.static_range(VEC4):
        mask = (remaining > i)[:, None] & (n < dstate)
        places, masks, olds = places + (place,), masks + (mask,), olds + (tl.load(place, mask),)
        place += state_channel
    tl.debug_barrier()  # or ptxas would start these loads, which take longest, last

    channel = first + lane % VEC4
    p = tl.minimum(channel, dim - 1)
    if MATRIX:
        for i in tl.static_range(VEC4):
            at = (head * A_head + (first + i) * A_channel)[:, None] + n
            rates = rates + (fetch(A, flags, common.A_DTYPE, at, masks[i]),)
    else:
        own_A = fetch(A, flags, common.A_DTYPE, head * A_head + p * A_channel, True)
    vec4_B = fetch(B, flags, common.B_DTYPE, row * B_row + group * B_group + n, n < dstate)
    vec4_C = fetch(C, flags, common.C_DTYPE, row * C_row + group * C_group + n, n < dstate)
    own_dt = fetch(dt, flags, common.DT_DTYPE, row * dt_row + head * dt_head + p * dt_channel, True)
    own_bias = fetch(bias, flags, common.BIAS_DTYPE, head * bias_head + p * bias_channel, True)
    own_x = fetch(x, flags, common.X_DTYPE, row * x_row + head * x_head + p * x_channel, True)
    own_D = fetch(D, flags, common.D_DTYPE, head * D_head + p * D_channel, True)
    own_z = fetch(z, flags, common.Z_DTYPE, row * z_row + head * z_head + p * z_channel, True)
    result, writes = (row * heads + head) * dim + channel, (channel < dim) & (in_team < VEC4)
    if not served:  # this late, the branch also keeps ptxas from waiting for one load before it starts the next
        common.store_unserved(out, flags, result, slot, writes)
        return

    step, value = common.step_of(own_dt, own_bias, flags), value_of(own_x)
    decay = step * LOG2_E
    if not MATRIX:
        decay = tl.exp2(common.rate_of(own_A) * decay)
    decays, drives = from_owners(decay, lane), from_owners(step * value, lane)
    keys, queries, sums = value_of(vec4_B), value_of(vec4_C), ()
    for i in tl.static_range(VEC4):
        factor = tl.broadcast_to(decays[i][:, None], n.shape)
        if MATRIX:
            factor = tl.exp2(common.rate_of(rates[i]) * factor)
        new = tl.fma(widen(olds[i]), factor, drives[i][:, None] * keys)
        tl.store(places[i], narrow(new, state.dtype.element_ty), masks[i])
        terms = tl.reshape(tl.where(masks[i], new * queries, 0.0), (LANES, 2, 2))
        sums = sums + (tl.sum(tl.sum(terms, 2), 1),)
    total = common.finish(to_owners(sums, lane, team_bits), value, own_D, own_z, flags)
    store_any(out, code_at(flags, common.X_DTYPE), result, total, writes)
