"""Takes some channels of one head through one piece. The state stays in registers, and is rounded after each token.

The equations, and the order of the sum, are those of state_update/common_kernels.py, so the bits are too. As in
state_update/vec4_kernel.py, a team of 2**team_bits lanes takes ROWS channels, and a lane does the scalar work of one.
A lane holds VECTOR adjacent states of each. With four channels, that work takes most of the instructions.

The grid is (tiles of channels, heads, pieces). Unless STRIDED, the state, B and C are read in aligned vectors, and A is
constant along the states. SINGLE leaves out offsets, `accepted` and the seed, and has the registers for eight.

A DEPENDENT kernel asks L2 for states before they are needed. The first `early` pieces ask for their own while the
kernel ahead still runs, and each piece asks for the one that is `ahead` of it, which keeps the memory busy.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import LOG2_E, await_inputs, code_at, given, narrow, store_any, widen
from ..state_update import common_kernels as common
from ..state_update.common_kernels import fetch, value_of
from ..state_update.vec4_kernel import from_owners, to_owners, with_neighbour
from . import pieces_kernels as pieces
from . import rounding_kernels as rounding


@triton.jit
def ssd_paged_decode(
    state: tl.tensor, B: tl.tensor, C: tl.tensor, x: tl.tensor, dt: tl.tensor, A: tl.tensor,
    D: tl.tensor, z: tl.tensor, bias: tl.tensor, out: tl.tensor, seed: tl.tensor,
    offsets: tl.tensor, slots: tl.tensor, counts: tl.tensor, targets: tl.tensor,
    slots_row: tl.tensor, slots_column: tl.tensor,
    lists: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, pool: tl.tensor, padding: tl.tensor,
    targets_row: tl.tensor, targets_column: tl.tensor, target_columns: tl.tensor,
    state_slot: tl.tensor, state_head: tl.tensor, state_channel: tl.tensor, state_entry: tl.tensor,
    B_token: tl.tensor, B_group: tl.tensor, B_entry: tl.tensor,
    C_token: tl.tensor, C_group: tl.tensor, C_entry: tl.tensor,
    x_token: tl.tensor, x_head: tl.tensor, x_channel: tl.tensor,
    dt_token: tl.tensor, dt_head: tl.tensor, dt_channel: tl.tensor,
    z_token: tl.tensor, z_head: tl.tensor, z_channel: tl.tensor,
    out_token: tl.tensor, out_head: tl.tensor, out_channel: tl.tensor,
    A_head: tl.tensor, A_channel: tl.tensor, A_entry: tl.tensor,
    D_head: tl.tensor, D_channel: tl.tensor, bias_head: tl.tensor, bias_channel: tl.tensor, seed_row: tl.tensor,
    group_factor: tl.tensor, dstate: tl.tensor, dim: tl.tensor, slot_columns: tl.tensor, team_bits: tl.tensor,
    flags: tl.tensor, early: tl.tensor, ahead: tl.tensor, LANES: tl.constexpr, ROWS: tl.constexpr,
    VECTOR: tl.constexpr, STRIDED: tl.constexpr, SINGLE: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    head, piece, lane = tl.program_id(1), tl.program_id(2), tl.arange(0, LANES)
    extent = state_slot, state_head, pool, dim, dstate, ROWS * (LANES >> team_bits)
    if DEPENDENT and piece < early:
        _prefetch(state, _hint(slots, lists, piece * slots_row, True), extent, lane)
    await_inputs(DEPENDENT)
    if DEPENDENT:
        coming = _hint(slots, lists, (piece + ahead) * slots_row, (ahead > 0) & (piece + ahead < sequences))
    listed, entry, column = piece < sequences, piece * slots_row, piece * 0
    if not SINGLE and given(counts):
        accepted = tl.maximum(pieces.count_at(counts, lists, piece, listed), 1)
        column = tl.minimum(accepted - 1, slot_columns).to(tl.int32)
        entry += tl.minimum(column, slot_columns - 1) * slots_column
    slot = pieces.slot_at(slots, lists, pieces.SLOT_WORDS, entry, listed, padding)
    if SINGLE:
        start, count = piece, piece * 0 + 1
    else:
        start, count = pieces.bounds(offsets, lists, piece, sequences, tokens)
    fits = (column < tl.maximum(slot_columns, 1)) & ((target_columns == 0) | (count <= target_columns))
    served = (slot >= 0) & (slot < pool) & fits & (count > 0)

    in_team, group = lane & ((1 << team_bits) - 1), ((head * group_factor) >> 32).to(tl.int32)
    first = ((tl.program_id(0) * LANES + lane) >> team_bits) * ROWS
    n = (in_team * VECTOR)[:, None] + tl.arange(0, VECTOR)[None, :]
    place = (head * state_head + first * state_channel)[:, None] + (n * state_entry if STRIDED else n)
    # A tensor, the offset of this program's part, and the strides of its tokens or slots, and of its channels.
    tensors = (
        (state, place, state_slot, state_channel), (x, head * x_head, x_token, x_channel),
        (dt, head * dt_head, dt_token, dt_channel), (A, head * A_head, A_entry, A_channel),
        (B, group * B_group + (n * B_entry if STRIDED else n), B_token),
        (C, group * C_group + (n * C_entry if STRIDED else n), C_token),
        (D, head * D_head, 0, D_channel), (z, head * z_head, z_token, z_channel),
        (bias, head * bias_head, 0, bias_channel), (out, head * out_head, out_token, out_channel),
    )  # fmt: skip
    table = targets, lists, piece * targets_row, targets_column, target_columns, padding, pool
    tile = lane, first, n, dim, dstate, team_bits, seed, piece * seed_row, flags
    if SINGLE:  # these need no slot, so they start while it is on its way
        fetched = _fetch(start, 0, count, tensors, table, tile, ROWS)
    if not served:
        p = first + lane % ROWS
        for token in range(start, start + count):
            result = token * out_token + (head * out_head + p * out_channel)
            common.store_unserved(out, flags, result, slot, (p < dim) & (in_team < ROWS))
        return

    olds = ()
    for i in tl.static_range(ROWS):
        at, mask = slot * state_slot + i * state_channel + place, (dim - first > i)[:, None] & (n < dstate)
        if STRIDED:
            olds = olds + (value_of(fetch(state, flags, common.STATE_DTYPE, at, mask)),)
        else:
            olds = olds + (tl.load(state + at, mask),)
    tl.debug_barrier()  # or ptxas would start these loads, which take longest, last
    if DEPENDENT:
        _prefetch(state, coming, extent, lane)

    if not STRIDED:  # inside the loop, the first token's loads would not start until the state had come
        if not SINGLE:
            fetched = _fetch(start, 0, count, tensors, table, tile, ROWS)
        olds = _token(olds, fetched, start, 0, tensors, table, tile, ROWS, STRIDED, SINGLE)
    if not SINGLE:
        for index in tl.range(0 if STRIDED else 1, count, disable_licm=True):
            inputs = _fetch(start + index, index, count, tensors, table, tile, ROWS)
            olds = _token(olds, inputs, start + index, index, tensors, table, tile, ROWS, STRIDED, SINGLE)


@triton.jit
def _hint(slots: tl.tensor, lists: tl.tensor, entry: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A slot's low word, or -1. The kernel ahead may yet write it, so it is only a hint, and must not stay in L1."""
    return tl.load(slots + entry * code_at(lists, pieces.SLOT_WORDS), mask, other=-1, volatile=True)


@triton.jit
def _prefetch(state: tl.tensor, slot: tl.tensor, extent: "tuple[tl.tensor, ...]", lane: tl.tensor) -> None:
    """This program's channels of that slot, which the host has found to be contiguous."""
    state_slot, state_head, pool, dim, dstate, channels = extent
    first = tl.program_id(0) * channels
    address = state + slot * state_slot + (tl.program_id(1) * state_head + first * dstate)
    size = tl.minimum(channels, dim - first) * dstate * (state.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [address.to(tl.int64), tl.where((lane == 0) & (slot >= 0) & (slot < pool), size, 0)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def _own(
    tensor: "tuple[tl.tensor, ...]", token: tl.tensor, p: tl.tensor, flags: tl.tensor, POSITION: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    return fetch(tensor[0], flags, POSITION, token * tensor[2] + (tensor[1] + p * tensor[3]), True)


@triton.jit
def _vector(
    tensor: "tuple[tl.tensor, ...]", token: tl.tensor, mask: tl.tensor, flags: tl.tensor, POSITION: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """Eight elements are one vector only in 16 bits, so the host gives no others to a route that takes eight."""
    at = token * tensor[2] + tensor[1]
    if mask.shape[1] == 8:
        fetched = (
            tl.zeros(mask.shape, tl.int32),
            tl.load(tensor[0] + at, mask),
            (flags & (common.FP32 << POSITION)) != 0,
        )
    else:
        fetched = fetch(tensor[0], flags, POSITION, at, mask)
    return fetched


@triton.jit
def _spread(value: tl.tensor, lane: tl.tensor, ROWS: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """The values of ROWS adjacent lanes, in each of them."""
    if ROWS == 8:
        own, low = value.to(tl.int32, bitcast=True), (lane & 4) == 0
        far = (with_neighbour(own, 4) - own).to(tl.float32, bitcast=True)
        values = from_owners(tl.where(low, value, far), lane) + from_owners(tl.where(low, far, value), lane)
    else:
        values = from_owners(value, lane)
    return values


@triton.jit
def _tree(terms: tl.tensor) -> tl.tensor:
    """A sum over an axis of two has one order whatever the layout."""
    if terms.shape[1] == 8:
        terms = tl.sum(tl.reshape(terms, (terms.shape[0], 4, 2)), 2)
    return tl.sum(tl.sum(tl.reshape(terms, (terms.shape[0], 2, 2)), 2), 1)


@triton.jit
def _fetch(
    token: tl.tensor, index: tl.tensor, count: tl.tensor, tensors: "tuple[tl.tensor, ...]",
    table: "tuple[tl.tensor, ...]", tile: "tuple[tl.tensor, ...]", ROWS: tl.constexpr,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    """Starts the loads of the token's destination and inputs."""
    _state, x, dt, A, B, C, D, z, bias, _out = tensors
    targets, lists, first_target, targets_column, target_columns, padding, _pool = table
    lane, first, n, dim, dstate, _team_bits, _seed, _own_seed, flags = tile
    kept, own = (target_columns > 0) | (index + 1 == count), tl.minimum(first + lane % ROWS, dim - 1)
    return (
        pieces.slot_at(targets, lists, pieces.TARGET_WORDS, first_target + index * targets_column, kept, padding),
        _vector(B, token, n < dstate, flags, common.B_DTYPE), _vector(C, token, n < dstate, flags, common.C_DTYPE),
        _own(dt, token, own, flags, common.DT_DTYPE), _own(bias, 0, own, flags, common.BIAS_DTYPE),
        _own(A, 0, own, flags, common.A_DTYPE), _own(x, token, own, flags, common.X_DTYPE),
        _own(D, 0, own, flags, common.D_DTYPE), _own(z, token, own, flags, common.Z_DTYPE),
    )  # fmt: skip


@triton.jit
def _token(
    olds: "tuple[tl.tensor, ...]", fetched: "tuple[tl.tensor, ...]", token: tl.tensor, index: tl.tensor,
    tensors: "tuple[tl.tensor, ...]", table: "tuple[tl.tensor, ...]", tile: "tuple[tl.tensor, ...]",
    ROWS: tl.constexpr, STRIDED: tl.constexpr, SINGLE: tl.constexpr,
) -> "tuple[tl.tensor, ...]":  # fmt: skip
    """Stores the token's output, and its state if that has a destination. Returns the state."""
    target, own_B, own_C, own_dt, own_bias, own_A, own_x, own_D, own_z = fetched
    lane, first, n, dim, dstate, team_bits, seed, own_seed, flags = tile
    state, A, out, pool, in_team = tensors[0], tensors[3], tensors[9], table[6], lane & ((1 << team_bits) - 1)
    keys, queries, code, news = value_of(own_B), value_of(own_C), code_at(flags, common.STATE_DTYPE), ()
    remaining = tl.where((target >= 0) & (target < pool), dim, 0) - first
    step, value = common.step_of(own_dt, own_bias, flags), value_of(own_x)
    decay = step * LOG2_E
    if not STRIDED:
        decay = tl.exp2(common.rate_of(own_A) * decay)
    decays, drives, sums, rows = _spread(decay, lane, ROWS), _spread(step * value, lane, ROWS), (), ()
    for i in tl.static_range(ROWS):
        factor = tl.broadcast_to(decays[i][:, None], n.shape)
        if STRIDED:
            p = first + i
            at, mask = (A[1] + p * A[3])[:, None] + n * A[2], (p < dim)[:, None] & (n < dstate)
            factor = tl.exp2(common.rate_of(fetch(A[0], flags, common.A_DTYPE, at, mask)) * factor)
        new = tl.fma(widen(olds[i]), factor, drives[i][:, None] * keys)
        if STRIDED:
            total = _tree(tl.where(n < dstate, new * queries, 0.0))
        else:
            total = tl.where(in_team * n.shape[1] < dstate, _tree(new * queries), 0.0)
        sums, rows = sums + (total,), rows + (new,)

    if not SINGLE and (STRIDED or olds[0].dtype != tl.float32):
        if given(seed):
            key, noisy = rounding.key(tl.load(seed + own_seed), index), ()
            is_bf16 = code == common.BF16 if STRIDED else olds[0].dtype == tl.bfloat16
            for i in tl.static_range(ROWS):
                element = ((tl.program_id(1) * dim + first + i) * dstate)[:, None] + n
                noisy = noisy + (rounding.rounded(rows[i], key, element, is_bf16),)
            rows = noisy
    for i in tl.static_range(ROWS):
        at = target * state[2] + i * state[3] + state[1]
        mask, new = (remaining > i)[:, None] & (n < dstate), rows[i]
        if STRIDED:
            store_any(state[0], code, at, new, mask)
            half = tl.where(code == common.BF16, widen(narrow(new, tl.bfloat16)), widen(narrow(new, tl.float16)))
            news = news + (tl.where(code == common.FP32, new, half),)
        else:
            news = news + (narrow(new, olds[0].dtype),)
            tl.store(state[0] + at, news[i], mask)

    p = first + lane % ROWS
    total = to_owners(sums[:4], lane, team_bits)
    if ROWS == 8:
        total = tl.where((lane & 4) == 0, total, to_owners(sums[4:], lane, team_bits))
    total = common.finish(total, value, own_D, own_z, flags)
    result, total = token * out[2] + (out[1] + p * out[3]), tl.where(target < pool, total, float("nan"))
    store_any(out[0], code_at(flags, common.X_DTYPE), result, total, (p < dim) & (in_team < ROWS))
    return news
