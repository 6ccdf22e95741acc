"""One Mamba-2 layer, from its input projection to its output projection: on either side's kernels, and in float64."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import peer
from .correctness import Results
from .decode import update_arguments
from .workloads import DTYPES, Layer, Scan

TAPS, EPS = 4, 1e-5
Step = Callable[[], Results]


def tensors_of(layer: Layer, device: torch.device) -> Results:
    """The input, "u", and the parameters. Those of the heads are float32, as in the scan's workloads."""
    generator = torch.Generator(device).manual_seed(0)
    inner = layer.heads * layer.headdim
    mixed = inner + 2 * layer.dstate

    def normal(*shape: int, scale: float) -> Tensor:
        return (torch.randn(shape, generator=generator, device=device) * scale).to(DTYPES[layer.dtype])

    heads = Scan("", 1, 1, layer.heads).inputs(device)
    return {
        "u": normal(layer.batch, layer.length, layer.width, scale=1),
        "in": normal(inner + mixed + layer.heads, layer.width, scale=layer.width**-0.5),
        "taps": normal(mixed, TAPS, scale=TAPS**-0.5),
        "conv_bias": normal(mixed, scale=0.1),
        **{name: heads[name] for name in ("dt_bias", "A", "D")},
        "norm": 1 + normal(inner, scale=0.1),
        "out": normal(layer.width, inner, scale=inner**-0.5),
    }


def peer_kernels(k: Any) -> SimpleNamespace:
    """mamba_ssm's functions and cuBLAS, under the bundle's names."""
    convolution = peer.convolution(k)
    return SimpleNamespace(
        linear=F.linear,
        causal_conv1d_fn=convolution.causal_conv1d_fn,
        causal_conv1d_update=convolution.causal_conv1d_update,
        mamba_chunk_scan_combined=peer.scan(),
        selective_state_update=peer.state_update(),
        rmsnorm_fn=peer.module("layernorm_gated").rmsnorm_fn,
        mamba_split_conv1d_scan_combined=peer.module("ssd_combined").mamba_split_conv1d_scan_combined,
    )


def _through(k: Any, layer: Layer, given: Results, convolve: Callable[..., Any], scan: Callable[..., Any]) -> Results:
    inner = layer.heads * layer.headdim
    z, mixed, dt = k.linear(given["u"], given["in"]).split([inner, inner + 2 * layer.dstate, layer.heads], 2)
    x, B, C = convolve(mixed, given["taps"], given["conv_bias"]).split([inner, layer.dstate, layer.dstate], 2)
    heads = {name: given[name] for name in ("A", "D", "dt_bias")}
    y = scan(x=x.unflatten(2, (layer.heads, -1)), dt=dt, B=B[:, :, None], C=C[:, :, None], **heads, dt_softplus=True)
    y = k.rmsnorm_fn(y.reshape(z.shape), given["norm"], None, z=z, eps=EPS, norm_before_gate=False)
    return {"y": k.linear(y, given["out"])}


def prefill(k: Any, layer: Layer, given: Results, chunk_size: int) -> Step:
    """It also gives the two states that decoding would start from."""

    def convolve(x: Tensor, *parameters: Tensor) -> Any:
        return k.causal_conv1d_fn(x.mT, *parameters, return_final_states=True, activation="silu")[0].mT

    def scan(**inputs: Any) -> Any:
        return k.mamba_chunk_scan_combined(**inputs, chunk_size=chunk_size, return_final_states=True)[0]

    return partial(_through, k, layer, given, convolve, scan)


def in_fp8(k: Any, given: Results) -> SimpleNamespace:
    """The bundle, with projections that read stored FP8 weights. One quantises its input, and the norm the other's."""
    stored = {id(given[name]): k.quantize(given[name], (128, 128)) for name in ("in", "out")}

    def linear(x: Any, weight: Tensor) -> Any:
        values, scales = stored[id(weight)]
        if isinstance(x, Tensor):
            return k.linear(x, values, precision="fp8", weight_scale=scales)
        return k.scaled_gemm(x[0], values, x[1], scales).view_as(given["u"])

    changed = {"linear": linear, "rmsnorm_fn": getattr(k, "quantized_rmsnorm", k.rmsnorm_fn)}
    return SimpleNamespace(**{name: getattr(k, name) for name in k.__all__} | changed)


def decode(k: Any, layer: Layer, given: Results) -> Step:
    history = given["u"].new_zeros(layer.batch, TAPS - 1, len(given["taps"])).mT
    state = given["A"].new_zeros(layer.batch, layer.heads, layer.headdim, layer.dstate)

    def convolve(x: Tensor, *parameters: Tensor) -> Any:
        return k.causal_conv1d_update(x[:, 0], history, *parameters, "silu")[:, None]

    def scan(**inputs: Any) -> Any:
        return k.selective_state_update(state, **update_arguments(inputs))

    return partial(_through, k, layer, given, convolve, scan)


def streamed(k: Any, layer: Layer, given: Results) -> tuple[Step, Any]:
    """Prefill or decode through a StreamCache, and the cache. A prefill empties it first."""
    u = given["u"]
    sizes = (layer.batch, layer.heads, layer.headdim, 1, layer.dstate)
    cache = k.StreamCache(*sizes, dtype=u.dtype, device=u.device, conv_width=TAPS)
    slots = torch.arange(layer.batch, dtype=torch.int32, device=u.device)
    convolve, scan = partial(cache.conv, slots=slots, activation="silu"), partial(cache.scan, slots=slots)

    def step() -> Results:
        if layer.phase == "prefill":
            cache.reset()
        return _through(k, layer, given, convolve, scan)

    return step, cache


def train(k: Any, layer: Layer, given: Results, upstream: Tensor, chunk_size: int) -> Results:
    """The output, and the gradients of the input and of every parameter."""

    def forward(leaves: Results) -> Any:
        return k.mamba_split_conv1d_scan_combined(
            k.linear(leaves["u"], leaves["in"]),
            *(leaves[name] for name in ("taps", "conv_bias", "dt_bias", "A", "D")),
            chunk_size,
            rmsnorm_weight=leaves["norm"],
            rmsnorm_eps=EPS,
            outproj_weight=leaves["out"],
            headdim=layer.headdim,
            norm_before_gate=False,
        )

    return with_gradients(forward, given, upstream)


def with_gradients(forward: Callable[[Results], Tensor], given: Results, upstream: Tensor) -> Results:
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in given.items()}
    y = forward(leaves)
    gradients = torch.autograd.grad(y, list(leaves.values()), upstream)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def exact_convolution(x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
    return F.silu((F.pad(x, (0, 0, TAPS - 1, 0)).unfold(1, TAPS, 1) * taps).sum(3) + bias)


def exact_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor, **_: Any) -> Tensor:
    step = F.softplus(dt + dt_bias).mT
    total = (step * A[:, None]).cumsum(2)
    weights = (total[..., None] - total[:, :, None]).tril().exp().tril() * step[:, :, None]
    scores = torch.einsum("btgn,bsgn->bgts", C, B).repeat_interleave(len(A) // B.shape[2], 1)
    return torch.einsum("bhts,bshp->bthp", scores * weights, x) + D[:, None] * x


def exact_norm(y: Tensor, weight: Tensor, z: Tensor, groups: int) -> Tensor:
    gated = (y * F.silu(z)).unflatten(-1, (groups, -1))
    return F.rms_norm(gated, gated.shape[-1:], eps=EPS).flatten(-2) * weight


def exact(layer: Layer, given: Results, upstream: Tensor | None = None) -> Results:
    """The layer in float64, for a few hundred tokens."""
    kernels = SimpleNamespace(linear=F.linear, rmsnorm_fn=lambda y, weight, _, z, **__: exact_norm(y, weight, z, 1))

    def forward(tensors: Results) -> Tensor:
        return _through(kernels, layer, tensors, exact_convolution, exact_scan)["y"]

    wide = {name: tensor.double() for name, tensor in given.items()}
    return {"y": forward(wide)} if upstream is None else with_gradients(forward, wide, upstream.double())
