"""A Mamba-2 layer between its projections, or one step of it: on either side's kernels, and in float64."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .correctness import Results, upstream_for
from .layer_steps import EPS, TAPS, exact_convolution, exact_norm, exact_scan, with_gradients
from .workloads import DTYPES, Part, Scan

PER_TOKEN, PER_HEAD = ("y", "zxbcdt", "x", "z"), ("dt_bias", "A", "D")


def inputs_of(part: Part, device: torch.device) -> tuple[Results, Tensor | None]:
    """The tensors, and the output's gradient if the part has a backward pass. Slices are those of a projection."""
    generator, sizes = torch.Generator(device).manual_seed(0), part.sizes

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[sizes.dtype])

    zxbcdt = normal(sizes.batch, sizes.length, sum(part.widths))
    z, mixed, _ = zxbcdt.split(part.widths, 2)
    conv = {"taps": normal(mixed.shape[2], TAPS) * TAPS**-0.5, "conv_bias": normal(mixed.shape[2]) * 0.1}
    norm = {"norm": 1 + normal(z.shape[2]) * 0.1}
    if part.step == "conv":
        given = {"x": mixed, **conv}
    elif part.step == "norm":
        given = {"x": normal(*z.shape), "z": z, **norm}
    else:
        heads = Scan("", 1, 1, sizes.heads).inputs(device)
        given = {"zxbcdt": zxbcdt, **conv, **{name: heads[name] for name in PER_HEAD}, **norm}
    return given, upstream_for({"x": mixed if part.step == "conv" else z}) if part.backward else None


def run(k: Any, part: Part, given: Results, upstream: Tensor | None, chunk_size: int) -> Results:
    """The output, "y", and given its gradient, that of every tensor."""
    sizes = part.sizes

    def forward(tensors: Results) -> Any:
        if part.step == "conv":
            return k.causal_conv1d_fn(tensors["x"].mT, tensors["taps"], tensors["conv_bias"], activation="silu").mT
        if part.step == "norm":
            size = part.widths[0] // sizes.groups
            return k.rmsnorm_fn(tensors["x"], tensors["norm"], None, tensors["z"], EPS, size, norm_before_gate=False)
        return k.mamba_split_conv1d_scan_combined(
            *(tensors[name] for name in ("zxbcdt", "taps", "conv_bias", *PER_HEAD)),
            chunk_size,
            rmsnorm_weight=tensors["norm"],
            rmsnorm_eps=EPS,
            headdim=sizes.headdim,
            ngroups=sizes.groups,
            norm_before_gate=False,
        )

    return {"y": forward(given)} if upstream is None else with_gradients(forward, given, upstream)


def exact(part: Part, given: Results, upstream: Tensor | None) -> Results:
    """The same in float64, for a few hundred tokens."""
    sizes = part.sizes

    def forward(tensors: Results) -> Tensor:
        if part.step == "conv":
            return exact_convolution(tensors["x"], tensors["taps"], tensors["conv_bias"])
        if part.step == "norm":
            return exact_norm(tensors["x"], tensors["norm"], tensors["z"], sizes.groups)
        z, mixed, dt = tensors["zxbcdt"].split(part.widths, 2)
        x, keys = exact_convolution(mixed, tensors["taps"], tensors["conv_bias"]).tensor_split([z.shape[2]], 2)
        B, C = keys.unflatten(2, (2, sizes.groups, sizes.dstate)).unbind(2)
        y = exact_scan(x=x.unflatten(2, (sizes.heads, -1)), dt=dt, B=B, C=C, **{n: tensors[n] for n in PER_HEAD})
        return exact_norm(y.flatten(2), tensors["norm"], z, sizes.groups)

    wide = {name: tensor.double() for name, tensor in given.items()}
    return {"y": forward(wide)} if upstream is None else with_gradients(forward, wide, upstream.double())
