"""Attention's launches, without autograd."""

from __future__ import annotations

from typing import Any

import torch

from ..common.operands import Operand, operand, unpadded
from ..runtime.device import Device, device_of
from ..runtime.dispatch import Selector
from ..runtime.launcher import launch
from ..runtime.tape import empty
from ..runtime.tensors import DTYPE_NAMES, VECTOR, ceil_div, dtype_code, padded
from . import portable, sm80, sm90
from .call import Call
from .problem import LOG2_E, Sequences, Tiling, pack_of, pages_of, sequences_of
from .routes import COMBINE, FORWARD, MEANS, OF_KEYS, OF_QUERIES, PIECE, ROUTES

FAMILIES: dict[str, Any] = {"portable": portable, "sm80": sm80, "sm90": sm90}
MAX_PARTIALS = 2**25  # floats in the workspace of a split call. One that would need more has tiles enough as it is.

_select = Selector(ROUTES)


def _tiling(sequences: Sequences, rows: int, device: Device) -> Tiling:
    """Pieces go to different SMs when decoding, where lengths may differ widely, or if SMs would be idle."""
    queries = sequences.mean_queries()
    pack = pack_of(sequences.group, queries, rows)
    tokens, packs, pieces = rows // pack, sequences.heads // pack, ceil_div(sequences.capacity, PIECE)
    is_short = queries * pack <= 32 or 2 * sequences.sequences * packs * ceil_div(queries, tokens) <= device.sm_count
    fits = sequences.batch * sequences.queries * sequences.heads * sequences.width * pieces <= MAX_PARTIALS
    slots = sequences.slots(sequences.queries, tokens)
    return Tiling(pack, tokens, sequences.batch * packs, slots, pieces if is_short and fits and pieces else 1)


def _is_direct(out: torch.Tensor) -> bool:
    """Whether kernels can store to it in vectors."""
    steps = (stride for size, stride in zip(out.shape[:3], out.stride()) if size > 1)
    return out.stride(3) == 1 and not out.data_ptr() % 16 and not any(n % VECTOR for n in (out.shape[3], *steps))


def forward(call: Call) -> list[torch.Tensor]:
    q, given = call.q, call.out
    (batch, queries, heads, headdim), place = q.shape, q.device
    is_direct = given is not None and _is_direct(given)
    out = given if given is not None and is_direct else empty((batch, queries, heads, padded(headdim)), q.dtype, place)
    lse = empty((batch, heads, queries), torch.float32, place) if given is None else None
    if q.numel():
        _attend(call, operand(out), lse)
    if lse is not None:
        return [unpadded(out, headdim), lse]
    assert given is not None
    return [given if is_direct else given.copy_(out[..., :headdim])]


def _attend(call: Call, out: Operand, lse: torch.Tensor | None) -> None:
    place, dtype = call.q.device, DTYPE_NAMES[call.q.dtype]
    device, sequences = device_of(place), sequences_of(call)
    route = _select(device, FORWARD, dtype=dtype, headdim=call.q.shape[3])
    family, tiling = FAMILIES[route.family], _tiling(sequences, route.tile["rows"], device)
    sums = totals = None
    if tiling.pieces > 1:
        shape = sequences.batch * sequences.queries * sequences.heads, tiling.pieces
        sums = empty((*shape, sequences.width), torch.float32, place)
        totals = empty((*shape, ceil_div(sequences.width, route.tile["channels"]), 2), torch.float32, place)
    shared = {"sequences": sequences, "out": out, "lse": lse, "partial_sums": sums, "partial_totals": totals}
    family.launch_forward(
        route, device, tiling, [operand(each) for each in call[:3]], pages_of(call),
        scale=call.score_scale() * LOG2_E, pack=tiling.pack, pieces=tiling.pieces, **shared,
    )  # fmt: skip
    if tiling.pieces > 1:
        combine = _select(device, COMBINE, dtype=dtype, language="triton" if family is portable else "cuda")
        family.launch_combine(combine, route, device, pieces=tiling.pieces, **shared)


def backward(call: Call, d_out: torch.Tensor, result: torch.Tensor, lse: torch.Tensor) -> list[torch.Tensor]:
    (batch, queries, heads, headdim), place, width = call.q.shape, call.q.device, padded(call.q.shape[3])
    dq, dk, dv = gradients = [empty((*each.shape[:3], width), each.dtype, place) for each in call[:3]]
    is_empty = not dq.numel() or not dk.numel()
    is_zeroed = is_empty or _may_leave_tokens_out(call)
    if is_zeroed:
        for gradient in gradients:
            gradient.zero_()
    if not is_empty:
        device, sequences, lse = device_of(place), sequences_of(call), lse.contiguous()
        q, k, v, dy, out = map(operand, (*call[:3], d_out, result))
        means, route = empty(lse.shape, torch.float32, place), _select(device, MEANS)
        sizes = {"queries": queries, "heads": heads, "width": width, "code": dtype_code(dq)}
        grid = batch * ceil_div(queries, route.tile["rows"]) * heads, 1, 1
        launch(route, device, grid, route.bind(d_out=dy, out=out, means=means, **sizes))
        scales = {"scale": call.score_scale() * LOG2_E, "gradient_scale": call.score_scale()}
        for slot, pairs, gradient, of_v in ((OF_KEYS, (k, v, q, dy), dk, dv), (OF_QUERIES, (q, dy, k, v), dq, None)):
            route = _select(device, slot, dtype=DTYPE_NAMES[dq.dtype], headdim=headdim)
            FAMILIES[route.family].launch_backward(
                route, device, sequences, pairs, is_zeroed, gradient=gradient, dv=of_v, lse=lse, means=means, **scales
            )
    return [unpadded(gradient, headdim) for gradient in gradients]


def _may_leave_tokens_out(call: Call) -> bool:
    """Whether a query may see no key, or a key be seen by none. The kernels need not write their gradients."""
    is_cut = call.key_starts is not None or call.key_ends is not None or call.cu_seqlens is not None
    behind, ahead = call.reach()
    return is_cut or not -ahead <= call.k.shape[1] - call.q.shape[1] <= behind
