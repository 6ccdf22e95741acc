"""Trains a small Mamba-2 model three times: twice with the bundle's scan, and once with a plain PyTorch scan.

The first two runs must end with identical weights, and their loss must follow the third's.
With --fp8, the first two have FP8 projections, and the third is the same model in bf16.
Usage: python examples/train_small_mamba2.py [BUNDLE] [--fp8]
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kernels
import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY, WIDTH, LAYERS = 32, 128, 2
HEADS, HEADDIM, DSTATE, TAPS = 4, 64, 64, 4
INNER = HEADS * HEADDIM
BATCH = 16
LOSS_GAP = 0.005  # the most that two mean losses over a tenth of the run may differ, as a share of the first loss
FP8_GAP = 0.02  # the most that FP8's mean loss over the last tenth may differ from bf16's, as a share of that

Scan = Callable[..., Tensor]
Linear = Callable[[Tensor, Tensor], Tensor]


def plain_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, **given: Any) -> Tensor:
    """The scan in float32, as one causal matrix for each head. It assumes one group and dt_softplus."""
    with torch.autocast(x.device.type, enabled=False):
        causal = torch.ones(x.shape[1], x.shape[1], device=x.device).tril()
        step = F.softplus(dt.float() + given["dt_bias"]).transpose(1, 2)
        total = (step * A[:, None]) @ causal.T  # a cumulative sum; torch's own is not deterministic on a GPU
        decay = ((total[..., :, None] - total[..., None, :]) * causal).exp() * causal
        scores = C.float().transpose(1, 2) @ B.float().permute(0, 2, 3, 1)
        y = ((scores * decay * step[:, :, None]) @ x.float().transpose(1, 2)).transpose(1, 2)
        return ((y + given["D"][:, None] * x) * F.silu(given["z"].float())).to(x.dtype)


class Block(nn.Module):
    def __init__(self, scan: Scan, linear: Linear) -> None:
        super().__init__()
        self.scan, self.linear = scan, linear
        self.norm, self.inner_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(INNER)
        self.project_in = nn.Linear(WIDTH, 2 * INNER + 2 * DSTATE + HEADS, bias=False)
        self.taps = nn.Parameter(torch.randn(INNER + 2 * DSTATE, TAPS) / TAPS**0.5)
        self.dt_bias = nn.Parameter(torch.logspace(-3, -1, HEADS).expm1().log())
        self.A_log = nn.Parameter(torch.linspace(1, 16, HEADS).log())
        self.D = nn.Parameter(torch.ones(HEADS))
        self.project_out = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.linear(self.norm(hidden), self.project_in.weight)
        z, mixed, dt = projected.split([INNER, INNER + 2 * DSTATE, HEADS], dim=-1)
        windows = F.pad(mixed, (0, 0, TAPS - 1, 0)).unfold(1, TAPS, 1)
        mixed = F.silu((windows * self.taps).sum(-1)).to(z.dtype)  # a causal convolution of each channel
        x, B, C = mixed.split([INNER, DSTATE, DSTATE], dim=-1)
        x, z = (tensor.unflatten(-1, (HEADS, HEADDIM)) for tensor in (x, z))
        A = -self.A_log.exp()
        y = self.scan(
            x, dt, A, B[:, :, None], C[:, :, None], 256, D=self.D, z=z, dt_bias=self.dt_bias, dt_softplus=True
        )
        return hidden + self.linear(self.inner_norm(y.flatten(2).float()), self.project_out.weight)


def text(rows: int, length: int) -> Tensor:
    """Each row walks the vocabulary by one of 8 rules, with slips. Only a model that remembers can tell which."""
    rules, rule = torch.rand(8, VOCABULARY).argsort(), torch.randint(8, (rows,))
    tokens = torch.randint(VOCABULARY, (length, rows))
    for at in range(1, length):
        tokens[at] = torch.where(torch.rand(rows) < 0.2, tokens[at], rules[rule, tokens[at - 1]])
    return tokens.T.contiguous()


def train(scan: Scan, linear: Linear, steps: int, length: int, device: torch.device) -> tuple[Tensor, str]:
    """Each step's loss, and a hash of the final weights."""
    torch.manual_seed(0)
    batches = text(steps * BATCH, length + 1).to(device).split(BATCH)
    blocks = [Block(scan, linear) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    losses = []
    for tokens in batches:
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(tokens[:, :-1])
        loss = -(logits.float().log_softmax(-1) * F.one_hot(tokens[:, 1:], VOCABULARY)).sum(-1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    return torch.stack(losses).cpu(), hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()[:16]


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("bundle", type=Path, nargs="?", default=Path("result"))
    options.add_argument("--steps", type=int, default=200)
    options.add_argument("--length", type=int, default=300, help="tokens in a row")
    options.add_argument("--device", type=torch.device, default="cuda")
    options.add_argument("--fp8", action="store_true", help="compare FP8 projections with bf16")
    given = options.parse_args()
    if min(given.steps, given.length) < 1:
        options.error("--steps and --length must be at least 1")
    if given.device.type == "cuda" and not torch.cuda.is_available():
        options.error("this needs a GPU that torch can use, or --device cpu")
    # The scan is always deterministic. These two lines are for the rest of the model.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)

    backend = "cpu" if given.device.type == "cpu" else "rocm" if torch.version.hip else "cuda"
    variant = given.bundle / f"torch-{backend}"
    if not variant.is_dir():
        options.error(f"there is no {variant}; run `make build`")
    k = kernels.get_local_kernel(variant)
    scan = k.mamba_chunk_scan_combined
    linear: Linear = functools.partial(k.linear, precision="fp8") if given.fp8 else F.linear
    control: tuple[Scan, Linear] = scan if given.fp8 else plain_scan, F.linear
    (losses, weights), (_, again), (plain, _) = (
        train(function, product, given.steps, given.length, given.device)
        for function, product in ((scan, linear), (scan, linear), control)
    )
    span = math.ceil(given.steps / 10)
    ours, theirs = (torch.stack([part.mean() for part in curve.split(span)]) for curve in (losses, plain))
    print("from step{:>14}{:>16}".format(*(("FP8", "bf16") if given.fp8 else ("ssd-kernels", "plain PyTorch"))))
    for index, (first, second) in enumerate(zip(ours, theirs, strict=True)):
        print(f"{index * span:9}{first:14.4f}{second:16.4f}")
    print(f"Weights of two runs: {weights} and {again}, {'identical' if weights == again else 'DIFFERENT'}.")
    if given.fp8:
        gap, allowed = float((ours[-1] / theirs[-1] - 1).abs()), FP8_GAP
        print(f"Gap between the last losses: {gap:.2%}; {allowed:.1%} is allowed.")
    else:
        gap, allowed = float((ours - theirs).abs().max() / plain[0]), LOSS_GAP
        print(f"Largest gap between the losses: {gap:.2%} of the first loss; {allowed:.1%} is allowed.")
    return 0 if weights == again and gap <= allowed else 1


if __name__ == "__main__":
    sys.exit(main())
