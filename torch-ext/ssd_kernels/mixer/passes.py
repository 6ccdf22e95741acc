"""The two passes, on the operations' own and without autograd between them.

Only the scan's output is kept for the backward pass. That repeats the convolution, gets the projection's input back
from the norm's backward kernel, and gathers every gradient of zxbcdt in one buffer.
"""

from __future__ import annotations

from typing import Any

import torch

from ..conv import passes as conv
from ..conv.call import Call as ConvCall
from ..gemm.api import gemm, linear
from ..norm import passes as norm
from ..norm.call import Call as NormCall
from ..runtime.torch_compat import unsafe_view
from ..scan import op as scan
from .call import DIFFERENTIABLE, Call, gated_mlp

Gradients = dict[str, Any]  # by the name of a Call's field


def forward(call: Call) -> list[torch.Tensor]:
    """The output, the final states if they are asked for, and the scan's output if the backward pass reads it."""
    mlp, z, mixed, dt = call.split(call.zxbcdt)
    scanned, *final = scan.scan.run(call.scan(z, _convolved(call, mixed), dt))
    # Autograd forbids changing in place a view that a custom function returns, and nothing else holds this memory.
    out = scanned = unsafe_view(scanned, z.shape)
    if call.norm_weight is not None:
        out, normed = _begin_hidden(call, mlp)
        norm.forward(_norm_call(call, scanned, z), out=normed)
    elif call.mlp():
        out = torch.cat((gated_mlp(mlp), scanned), 2)
    if call.out_weight is not None:
        out = linear(out.to(call.out_weight.dtype), call.out_weight, call.out_bias)
    return [out, *final, scanned] if call.keeps_scanned() else [out, *final]


def backward(
    call: Call, d_out: torch.Tensor, d_final: torch.Tensor | None, scanned: torch.Tensor | None, trains_weight: bool
) -> list[torch.Tensor]:
    """The gradients of the Call's floating-point tensors, in order. out_weight's is left out unless it is trained."""
    found: Gradients = {"zxbcdt": _empty(call, call.zxbcdt.shape[2])}
    # Each step is a function so that its temporaries are gone before the next one starts.
    with torch.autocast(d_out.device.type, enabled=False):
        d_mixed = _through_scan(call, _through_output(call, d_out, scanned, trains_weight, found), d_final, found)
        _through_convolution(call, d_mixed, found)
    return [found[name] for name in Call._fields[:DIFFERENTIABLE] if found.get(name) is not None]


def _empty(call: Call, channels: int) -> torch.Tensor:
    return torch.empty((*call.zxbcdt.shape[:2], channels), dtype=call.zxbcdt.dtype, device=call.zxbcdt.device)


def _convolved(call: Call, mixed: torch.Tensor) -> torch.Tensor:
    return conv.forward(_conv_call(call, mixed), call.mask)[0]


def _conv_call(call: Call, mixed: torch.Tensor) -> ConvCall:
    return ConvCall(mixed, call.conv_weight, call.conv_bias, call.seq_idx, None, call.silu)


def _norm_call(call: Call, y: torch.Tensor, z: torch.Tensor) -> NormCall:
    return NormCall(y, call.norm_weight, None, z, call.eps, call.inner() // call.groups, call.norm_before_gate, True)


def _begin_hidden(call: Call, mlp: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The projection's input with the MLP's channels filled in, and a view of the others."""
    hidden = _empty(call, call.mlp() + call.inner())
    if not call.mlp():
        return hidden, hidden
    hidden[..., : call.mlp()] = gated_mlp(mlp)
    return hidden, hidden[..., call.mlp() :]


def _through_output(
    call: Call, d_out: torch.Tensor, scanned: Any, trains_weight: bool, found: Gradients
) -> torch.Tensor:
    """Back through the projection, the norm and the MLP's gate. Returns the gradient of the scan's output."""
    (mlp, z, _, _), (d_mlp, dz, _, _) = call.split(call.zxbcdt), call.split(found["zxbcdt"])
    d_hidden, rows = d_out, d_out.flatten(0, 1)
    if call.out_weight is not None:
        d_hidden = gemm(rows, call.out_weight).to(z.dtype).unflatten(0, z.shape[:2])
    if call.out_bias is not None:
        found["out_bias"] = rows.sum(0)
    if call.mlp():
        _through_mlp(mlp, d_hidden[..., : call.mlp()], d_mlp)

    d_scanned, hidden = d_hidden[..., call.mlp() :], scanned
    if call.norm_weight is not None:
        hidden, normed = _begin_hidden(call, mlp) if trains_weight else (None, None)
        results = norm.backward(_norm_call(call, scanned, z), d_scanned, dz=dz, out=normed)
        d_scanned, found["norm_weight"] = results[:2]
    elif call.mlp() and trains_weight:
        hidden = torch.cat((gated_mlp(mlp), scanned), 2)
    if trains_weight:
        found["out_weight"] = gemm(rows, hidden.flatten(0, 1).to(rows.dtype), op="tn")
    return d_scanned


def _through_mlp(channels: torch.Tensor, d_out: torch.Tensor, d_channels: torch.Tensor) -> None:
    (gate, value), (d_gate, d_value) = channels.float().chunk(2, 2), d_channels.chunk(2, 2)
    opening = gate.sigmoid()
    d_opened = d_out * opening
    d_value.copy_(d_opened * gate)
    d_gate.copy_(d_opened * value * (1 + gate * (1 - opening)))


def _through_scan(
    call: Call, d_scanned: torch.Tensor, d_final: torch.Tensor | None, found: Gradients
) -> list[torch.Tensor]:
    """Returns the gradients of the convolution's output: those of x, B and C."""
    (_, z, mixed, dt), (_, dz, _, d_dt) = call.split(call.zxbcdt), call.split(found["zxbcdt"])
    inputs = call.scan(z, _convolved(call, mixed), dt)
    results = scan.gradient.backward.run(inputs, call.by_heads(d_scanned), d_final)
    found.update(zip((name for name, tensor in zip(inputs._fields, inputs.floats()) if tensor is not None), results))
    d_dt.copy_(found.pop("dt"))
    if "z" in found:
        dz.copy_(found.pop("z").flatten(2))
    return [found.pop(name).flatten(2) for name in "xBC"]


def _through_convolution(call: Call, d_mixed: list[torch.Tensor], found: Gradients) -> None:
    mixed, into = call.split(call.zxbcdt)[2], call.split(found["zxbcdt"])[2]
    results = conv.backward(_conv_call(call, mixed), d_mixed, None, dx=into, mask=call.mask)
    found["conv_weight"], found["conv_bias"] = results[1:3]
