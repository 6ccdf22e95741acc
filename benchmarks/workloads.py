"""Every workload, declared once, and its random inputs."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Scan:
    """
    packed:   the lengths of the sequences in a packed row, marked by seq_idx, and by cu_seqlens too if `offsets`.
    strided:  x, B, C and dt are slices of one projection, as a Mamba-2 layer makes them.
    gated:    with z and initial_states.
    """

    name: str
    batch: int
    length: int
    heads: int
    groups: int = 1
    headdim: int = 64
    dstate: int = 128
    dtype: str = "bf16"
    packed: tuple[int, ...] = ()
    offsets: bool = True
    strided: bool = False
    gated: bool = False

    @property
    def x_bytes(self) -> int:
        return self.batch * self.length * self.heads * self.headdim * DTYPES[self.dtype].itemsize

    def least_bytes(self, backward: bool) -> int:
        """Forward reads x, B, C and dt and writes y. Backward reads them again, and y's gradient, and writes theirs."""
        others = self.batch * self.length * (2 * self.groups * self.dstate + self.heads) * DTYPES[self.dtype].itemsize
        inputs = self.x_bytes + others
        return 3 * inputs + 2 * self.x_bytes if backward else inputs + self.x_bytes

    def inputs(self, device: torch.device, seed: int = 0) -> Inputs:
        """Keyword arguments of the scan. A is in [-16, -1], and step sizes are in [0.001, 0.1]."""
        generator = torch.Generator(device).manual_seed(seed)
        rows = (self.batch, self.length)

        def normal(*shape: int, dtype: torch.dtype = DTYPES[self.dtype]) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        def uniform(low: float, high: float) -> torch.Tensor:
            return torch.empty(self.heads, device=device).uniform_(low, high, generator=generator)

        widths = [self.heads * self.headdim, self.groups * self.dstate, self.groups * self.dstate, self.heads]
        if self.strided:
            _, x, B, C, dt = normal(*rows, widths[0] + sum(widths)).split([widths[0], *widths], dim=-1)
        else:
            x, B, C, dt = (normal(*rows, width) for width in widths)
        inputs = {
            "x": x.unflatten(-1, (self.heads, self.headdim)),
            "dt": dt.uniform_(-math.log(2), math.log(2), generator=generator),
            "A": uniform(-16, -1),
            "B": B.unflatten(-1, (self.groups, self.dstate)),
            "C": C.unflatten(-1, (self.groups, self.dstate)),
            "D": normal(self.heads, dtype=torch.float32),
            "dt_bias": uniform(math.log(0.002), math.log(0.05)).exp().expm1().log(),
            "dt_softplus": True,
        }
        if self.gated:
            inputs["z"] = normal(*rows, self.heads, self.headdim)
            inputs["initial_states"] = normal(self.batch, self.heads, self.headdim, self.dstate)
        if self.packed:
            lengths = torch.tensor(self.packed)
            inputs["seq_idx"] = torch.repeat_interleave(lengths)[None].to(device, torch.int32)
            if self.offsets:
                inputs["cu_seqlens"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32)
        return inputs


def _uneven(total: int, count: int) -> tuple[int, ...]:
    cuts = sorted(random.Random(0).sample(range(1, total), count - 1))
    return tuple(end - start for start, end in pairwise([0, *cuts, total]))


MODELS = (
    Scan("130m", 8, 2048, 24),
    Scan("2.7b-4k", 4, 4096, 80),
    Scan("2.7b-2k", 16, 2048, 80),
    Scan("2.7b-32k", 1, 32768, 80),
    Scan("grouped-8k", 2, 8192, 128, groups=8),
    Scan("single-2k", 1, 2048, 80),
)

_BASE = MODELS[1]
_PACKED = Scan("packed-64", 1, 32768, 80, packed=_uneven(32768, 64))
SHAPES = (
    replace(_BASE, name="ragged-4001", length=4001),
    replace(_BASE, name="ragged-1000", batch=16, length=1000),
    replace(_BASE, name="strided", strided=True),
    _PACKED,
    replace(_PACKED, name="packed-64-seq_idx", offsets=False),
    Scan("24-heads-64k", 1, 65536, 24),
    replace(_BASE, name="fp16", dtype="fp16"),
    *(
        replace(_BASE, name=f"p{headdim}-n{dstate}", heads=5120 // headdim, headdim=headdim, dstate=dstate)
        for headdim, dstate in ((64, 64), (64, 256), (128, 64), (128, 128), (128, 256))
    ),
)

CORNERS = (
    Scan("shard", 1, 8192, 16),
    Scan("prompt", 1, 384, 64, groups=8),
    Scan("vision", 128, 208, 12, dstate=64),
    Scan("series", 64, 512, 8, headdim=32, dstate=16),
)

FLOAT32 = (replace(MODELS[0], name="130m-fp32", dtype="fp32"),)

LENGTHS = tuple(Scan(f"length-{k}k", 1, k * 1024, 80) for k in (32, 64, 160, 320))

ACCURACY = tuple(
    replace(workload, name=f"{workload.name}-{dtype}", dtype=dtype)
    for dtype in DTYPES
    for workload in (
        Scan("plain-2048", 1, 2048, 16, groups=2),
        Scan("gated-257", 2, 257, 16, groups=2, gated=True),
        Scan("packed", 1, 2100, 16, groups=2, packed=(500, 700, 900)),
    )
)


@dataclass(frozen=True)
class Decode:
    """One token for each of `batch` sequences, in bf16. `windows` are those of the exact caches that run beside it."""

    name: str
    batch: int
    heads: int = 80
    groups: int = 1
    headdim: int = 64
    dstate: int = 128
    state_dtype: str = "fp32"
    windows: tuple[int, ...] = (0,)

    def scan(self, length: int) -> Scan:
        return Scan(self.name, self.batch, length, self.heads, self.groups, self.headdim, self.dstate, strided=True)

    @property
    def least_bytes(self) -> int:
        """The state is read and written."""
        state = self.batch * self.heads * self.headdim * self.dstate * DTYPES[self.state_dtype].itemsize
        return 2 * state + self.scan(1).least_bytes(backward=False)


BATCHES = (1, 16, 64, 256)
DECODES = (
    *(Decode(f"2.7b-b{batch}", batch, windows=(0, 8)) for batch in BATCHES),
    Decode("grouped-b64", 64, heads=128, groups=8),
    Decode("p64-n64-b64", 64, dstate=64),
    Decode("p128-n256-b64", 64, heads=32, headdim=128, dstate=256),
    Decode("bf16-state-b64", 64, state_dtype="bf16", windows=()),
)


@dataclass(frozen=True)
class Layer:
    """A Mamba-2 layer, by default a 2.7B model's. `phase` is "prefill", "decode" or "train"."""

    phase: str
    batch: int
    length: int
    width: int = 2560
    heads: int = 80
    headdim: int = 64
    dstate: int = 128
    dtype: str = "bf16"

    @property
    def name(self) -> str:
        return f"{self.phase}-{self.batch}x{self.length}"


# Sizes that MODELS has too, so that mamba_ssm finds what it compiled and tuned for them.
LAYERS = (
    Layer("prefill", 1, 2048),
    Layer("prefill", 4, 4096),
    *(Layer("decode", batch, 1) for batch in BATCHES),
    Layer("train", 1, 2048),
    Layer("train", 4, 4096),
)


@dataclass(frozen=True)
class Part:
    """A layer between its projections. `step` is "fused" for all of it, or "conv" or "norm" for that alone."""

    step: str
    sizes: Scan
    backward: bool

    @property
    def name(self) -> str:
        return f"{self.step}-{self.sizes.name}{'+backward' * self.backward}"

    @property
    def widths(self) -> list[int]:
        """The channels of z, of x, B and C together, and of dt."""
        inner = self.sizes.heads * self.sizes.headdim
        return [inner, inner + 2 * self.sizes.groups * self.sizes.dstate, self.sizes.heads]

    @property
    def least_bytes(self) -> int:
        """Forward reads the inputs and writes y. Backward reads them again, and y's gradient, and writes theirs."""
        inner, mixed, _ = self.widths
        read, y = {"fused": (sum(self.widths), inner), "conv": (mixed, mixed), "norm": (2 * inner, inner)}[self.step]
        channels = 3 * read + 2 * y if self.backward else read + y
        return channels * self.sizes.batch * self.sizes.length * DTYPES[self.sizes.dtype].itemsize


def _parts(steps: str, names: str) -> tuple[Part, ...]:
    shapes = [shape for shape in MODELS if shape.name in names.split()]
    return tuple(Part(step, shape, backward) for step, shape, backward in product(steps.split(), shapes, (False, True)))


PART_SETS = {
    "fused layer": _parts("fused", "2.7b-4k grouped-8k"),
    "convolution and norm": _parts("conv norm", "2.7b-4k"),
    "fused layer, other shapes": _parts("fused", "130m single-2k"),
    "convolution and norm, other shapes": _parts("conv norm", "130m grouped-8k single-2k"),
}
PARTS = tuple(part for parts in PART_SETS.values() for part in parts)


@dataclass(frozen=True)
class Gemm:
    """`dtype` may also be "tf32": float32 operands on tensor cores. `layer` is empty for the main workloads."""

    op: str
    m: int
    k: int
    n: int
    dtype: str
    layer: str = ""

    @property
    def name(self) -> str:
        return f"{self.dtype}-{self.op}-{self.m}x{self.k}x{self.n}"


PRECISIONS = ("bf16", "fp16", "tf32", "fp32")

_PROJECTIONS = ((2560, 10576), (5120, 2560))
GEMMS = tuple(
    Gemm(op, m, k, n, dtype)
    for dtype in PRECISIONS
    for m, k, n in (*((m, k, n) for k, n in _PROJECTIONS for m in (1, 16, 256, 8192)), (4096, 4096, 4096))
    for op in (("nt", "nn", "tn") if m >= 4096 else ("nt",))
)

# (K, N). The last five have a K or an N that is no multiple of 128, and GPT-2's rows are not even aligned.
_LAYERS = {
    "Llama 3 8B qkv": (4096, 6144),
    "Llama 3 8B down": (14336, 4096),
    "Qwen2.5 7B up": (3584, 18944),
    "Mamba-2 130M in": (768, 3352),
    "Mamba-2 1.3B in": (2048, 8512),
    "Falcon 7B qkv": (4544, 4672),
    "SigLIP 400M down": (4304, 1152),
    "GPT-2 logits": (768, 50257),
}
OTHER_GEMMS = tuple(
    Gemm("nt", m, k, n, dtype, layer)
    for dtype in PRECISIONS
    for layer, (k, n) in _LAYERS.items()
    for m in ((1, 64, 512, 2048) if dtype == "bf16" else (16, 2048))
)

# The layers that torch._scaled_mm takes with block scales: N is a multiple of 16, and K of 512.
FP8_GEMMS = tuple(
    Gemm("nt", m, k, n, "fp8")
    for k, n in (*_PROJECTIONS, *(sizes for sizes in _LAYERS.values() if sizes[0] % 512 == 0 == sizes[1] % 16))
    for m in (1, 16, 64, 256, 1024, 4096, 8192)
)
