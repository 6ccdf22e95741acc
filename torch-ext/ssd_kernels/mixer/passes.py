"""The two passes, on the operations' own and without autograd between them.

Only the scan's output is kept for the backward pass. That repeats the convolution, gets the projection's input back
from the norm's backward kernel, and gathers every gradient of zxbcdt in one buffer.
"""

from __future__ import annotations

from typing import Any

import torch

from ..conv import passes as conv
from ..gemm.api import gemm, linear
from ..norm import passes as norm
from ..scan import op as scan
from .call import DIFFERENTIABLE, Call, gated_mlp

Gradients = dict[str, Any]  # by the name of a Call's field
_unsafe_view = torch.ops.aten._unsafe_view.default


def forward(*arguments: Any) -> list[torch.Tensor]:
    """The output, the final states if they are asked for, and the scan's output if the backward pass reads it."""
    call = Call(*arguments)
    mlp, z, mixed, dt = call.split(call.zxbcdt)
    options = (True, call.dt_min, call.dt_max, call.return_final, None)
    scanned, *final = scan.forward(*call.scan_inputs(z, _convolved(call, mixed), dt), *options)
    # Autograd forbids changing in place a view that a custom function returns, and nothing else holds this memory.
    out = scanned = _unsafe_view(scanned, z.shape)
    if call.norm_weight is not None:
        out, normed = _begin_hidden(call, mlp)
        norm.forward(scanned, *_norm_arguments(call, z), out=normed)
    elif call.mlp:
        out = torch.cat((gated_mlp(mlp), scanned), 2)
    if call.out_weight is not None:
        out = linear(out.to(call.out_weight.dtype), call.out_weight, call.out_bias)
    return [out, *final, scanned] if call.keeps_scanned else [out, *final]


def backward(
    d_out: torch.Tensor,
    d_final: torch.Tensor | None,
    scanned: torch.Tensor | None,
    trains_weight: bool,
    *arguments: Any,
) -> list[torch.Tensor]:
    """The gradients of the Call's floating-point tensors, in order. out_weight's is left out unless it is trained."""
    call = Call(*arguments)
    found: Gradients = {"zxbcdt": _empty(call, call.zxbcdt.shape[2])}
    # Each step is a function so that its temporaries are gone before the next one starts.
    with torch.autocast(d_out.device.type, enabled=False):
        d_mixed = _through_scan(call, _through_output(call, d_out, scanned, trains_weight, found), d_final, found)
        _through_convolution(call, d_mixed, found)
    return [found[name] for name in Call._fields[:DIFFERENTIABLE] if found.get(name) is not None]


def _empty(call: Call, channels: int) -> torch.Tensor:
    return torch.empty((*call.zxbcdt.shape[:2], channels), dtype=call.zxbcdt.dtype, device=call.zxbcdt.device)


def _masked(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if call.mask is None else tensor.masked_fill_(call.mask.unsqueeze(2) == 0, 0)


def _convolved(call: Call, mixed: torch.Tensor) -> torch.Tensor:
    return _masked(call, conv.forward(mixed, call.conv_weight, call.conv_bias, call.seq_idx, None, call.silu)[0])


def _norm_arguments(call: Call, z: torch.Tensor) -> tuple[Any, None, torch.Tensor, float, int, bool, bool]:
    return call.norm_weight, None, z, call.eps, call.inner // call.groups, call.norm_before_gate, True


def _begin_hidden(call: Call, mlp: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The projection's input with the MLP's channels filled in, and a view of the others."""
    hidden = _empty(call, call.mlp + call.inner)
    if not call.mlp:
        return hidden, hidden
    hidden[..., : call.mlp] = gated_mlp(mlp)
    return hidden, hidden[..., call.mlp :]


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
    if call.mlp:
        _through_mlp(mlp, d_hidden[..., : call.mlp], d_mlp)

    d_scanned, hidden = d_hidden[..., call.mlp :], scanned
    if call.norm_weight is not None:
        hidden, normed = _begin_hidden(call, mlp) if trains_weight else (None, None)
        results = norm.backward(d_scanned, scanned, *_norm_arguments(call, z), dz=dz, out=normed)
        d_scanned, found["norm_weight"] = results[:2]
    elif call.mlp and trains_weight:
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
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the gradients of the convolution's output: that of x, and that of B and C together."""
    (_, z, mixed, dt), (_, dz, _, d_dt) = call.split(call.zxbcdt), call.split(found["zxbcdt"])
    inputs = call.scan_inputs(z, _convolved(call, mixed), dt)
    names = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states")
    results = scan.backward(call.by_heads(d_scanned), d_final, *inputs, True, call.dt_min, call.dt_max)
    found.update(zip((name for name, tensor in zip(names, inputs) if tensor is not None), results))
    d_dt.copy_(found.pop("dt"))
    if "z" in found:
        dz.copy_(found.pop("z").flatten(2))
    return found.pop("x").flatten(2), torch.cat((found.pop("B"), found.pop("C")), 2).flatten(2)


def _through_convolution(call: Call, d_mixed: tuple[torch.Tensor, torch.Tensor], found: Gradients) -> None:
    """Channels are independent, so x's go apart from the others, which saves a copy of their gradient."""
    mixed, into = call.split(call.zxbcdt)[2], call.split(found["zxbcdt"])[2]
    parts: list[Any] = []
    for channels, d_part in zip((slice(call.inner), slice(call.inner, None)), d_mixed):
        bias = None if call.conv_bias is None else call.conv_bias[channels]
        inputs = mixed[..., channels], call.conv_weight[channels], bias, call.seq_idx, None, call.silu
        parts.append(conv.backward(_masked(call, d_part), None, *inputs, dx=into[..., channels]))
    found["conv_weight"] = torch.cat([part[1] for part in parts])
    if call.conv_bias is not None:
        found["conv_bias"] = torch.cat([part[2] for part in parts])
