"""The backward pass, in the terms of tile_kernel.py. With e = dy·s if the gate comes last, else dy, and g = e·weight:

    du = (g - n·PROJECTION - DRIFT)·r        PROJECTION = ⟨g·n⟩, DRIFT = ⟨g⟩ if centred, else 0
    gate first:  dx = du·s,  dz = du·x·silu'(z)
    gate last:   dx = du,    dz = dy·(n·weight + bias)·silu'(z)

A warp walks a strip: every `strips`th row. d_weight and d_bias, (strips, groups·pitch), receive its Σ e·n and Σ e.
`out`, if given, receives the forward pass's result.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import code_at, given, quick_sigmoid, widen
from . import tile_kernel as tile
from .tile_kernel import ACCESS, CENTRED, DRIFT, GATE_FIRST, GATE_LAST, PROJECTION, WEIGHT_DTYPE

_SECTOR = tl.constexpr(16)  # half-precision elements that one load brings into the cache
_WARP = tl.constexpr(32)


@triton.jit
def norm_backward(
    x: tl.tensor, x_row: tl.tensor, z: tl.tensor, z_row: tl.tensor, dy: tl.tensor, dy_row: tl.tensor,
    dx: tl.tensor, dx_row: tl.tensor, dz: tl.tensor, dz_row: tl.tensor, out: tl.tensor, out_row: tl.tensor,
    d_weight: tl.tensor, d_bias: tl.tensor, strips: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, moments: tl.tensor, pitch: tl.tensor, share: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, spread: tl.tensor, flags: tl.tensor,
    WARPS: tl.constexpr, COLUMNS: tl.constexpr, LEAN: tl.constexpr,
) -> None:  # fmt: skip
    width = (tl.num_programs(1) * pitch).to(tl.int64)
    weight_total = tl.zeros((triton.next_power_of_2(COLUMNS // ACCESS), WARPS, ACCESS), tl.float32)
    for first in range(0, rows, strips):
        # This is `spread`. If the compiler knew, it would keep a dozen addresses in registers and spill.
        varying = spread | (first >> 31)
        strip, at, within = tile.place(tl.program_id(0), pitch, varying, WARPS, COLUMNS, 1, ACCESS)
        row = first + strip
        live = (strip < strips) & (row < rows)
        inside = live & within
        xs, zs, dys = x + row * x_row + at, z + row * z_row + at, dy + row * dy_row + at
        u = widen(tl.load(xs, inside, other=0.0))
        gate = widen(tl.load(zs, inside & given(z), other=0.0))
        e = widen(tl.load(dys, inside, other=0.0))
        if not LEAN:
            # Registers hold one row, so the next is drawn into the cache meanwhile, by one element of each sector.
            _, sector_at, sector_within = tile.place(tl.program_id(0), pitch, varying, WARPS, COLUMNS, _SECTOR, _WARP)
            ahead = live & (row + strips < rows) & sector_within
            next_x = tl.load(x + (row + strips) * x_row + sector_at, ahead)
            next_z = tl.load(z + (row + strips) * z_row + sector_at, ahead & given(z))
            next_dy = tl.load(dy + (row + strips) * dy_row + sector_at, ahead)

        s, slope = _silu_and_slope(gate)
        if (flags & GATE_FIRST) != 0:
            slope *= u
            u *= s
        elif (flags & GATE_LAST) != 0:
            slope *= e
            e *= s
        if given(d_bias):  # a second total would not fit in registers
            bias_total = d_bias + strip * width + at
            tl.store(bias_total, tl.load(bias_total, inside & (first > 0), other=0.0) + e, inside)

        group = (moments, row, live, spread, share, COLUMNS)
        n, r = tile.normalised(u, inside, group, eps, flags)
        g = e
        if given(weight):  # outside a branch, the compiler would add to the total last, and keep e in registers
            weight_total = tl.fma(e, n, weight_total)
            # Either mask is right. With the other one, each kind of tile spills on a Blackwell GPU.
            g *= tile.load_coded(weight, code_at(flags, WEIGHT_DTYPE), at, within if LEAN else inside, 1.0)

        projection = tile.average(g * n, group, PROJECTION)
        if (flags & CENTRED) != 0:
            g -= tile.average(g, group, DRIFT)
        du = tl.fma(n, -projection, g) * r
        if (flags & GATE_FIRST) != 0:
            if LEAN:
                s, slope = _silu_and_slope(widen(tl.load(zs, inside)))
            tile.store(dx + row * dx_row + at, du * s, inside)
            if LEAN:
                slope *= widen(tl.load(xs, inside))
            tile.store(dz + row * dz_row + at, du * slope, inside)
        else:
            tile.store(dx + row * dx_row + at, du, inside)

        if given(out) | ((flags & GATE_LAST) != 0):
            w = tile.load_coded(weight, code_at(flags, WEIGHT_DTYPE), at, inside, 1.0)
            y = tile.affine(n, w, bias, at, inside, flags)
            if (flags & GATE_LAST) != 0:
                if LEAN:
                    s, slope = _silu_and_slope(widen(tl.load(zs, inside)))
                    slope *= widen(tl.load(dys, inside))
                tile.store(dz + row * dz_row + at, slope * y, inside)
                y *= s
            tile.store(out + row * out_row + at, y, inside & given(out))
        if not LEAN and flags < 0:  # never, but unused loads would be dropped
            tile.store(dx + tl.zeros_like(sector_at), widen(next_x) + widen(next_z) + widen(next_dy), ahead)
    strip, at, within = tile.place(tl.program_id(0), pitch, spread, WARPS, COLUMNS, 1, ACCESS)
    tl.store(d_weight + strip * width + at, weight_total, (strip < strips) & within & given(d_weight))


@triton.jit
def _silu_and_slope(gate: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    opened = quick_sigmoid(gate)
    s = gate * opened
    return s, tl.fma(s, 1.0 - opened, opened)
