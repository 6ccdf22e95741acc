"""Serves a small random Mamba-2 model from StreamCaches, and shows that its logits have the bits of the training pass.

Usage: python examples/serve_with_stream_cache.py [BUNDLE]
"""

from __future__ import annotations

import argparse
import sys
from itertools import accumulate
from pathlib import Path
from typing import Any

import kernels
import torch
from torch import Tensor

VOCABULARY, WIDTH, LAYERS, SLOTS = 100, 64, 2, 4
HEADS, HEADDIM, DSTATE, TAPS = 2, 64, 64, 4
INNER, MIXED = HEADS * HEADDIM, HEADS * HEADDIM + 2 * DSTATE


class Layer:
    def __init__(self, k: Any, device: torch.device) -> None:
        self.k = k
        self.project_in, self.taps = weights(INNER + MIXED + HEADS, WIDTH, device), weights(MIXED, TAPS, device)
        self.norm, self.project_out = torch.ones(INNER, device=device), weights(WIDTH, INNER, device)
        self.A, self.D = -torch.rand(HEADS, device=device), torch.ones(HEADS, device=device)
        self.dt_bias = torch.full((HEADS,), -3.0, device=device)
        sizes = (SLOTS, HEADS, HEADDIM, 1, DSTATE)
        self.cache = k.StreamCache(*sizes, dtype=torch.bfloat16, device=device, conv_width=TAPS, window=4)

    def whole(self, hidden: Tensor) -> Any:
        """A sequence in one call, as in training."""
        return self.k.mamba_split_conv1d_scan_combined(
            *(self.k.linear(hidden, self.project_in), self.taps, None, self.dt_bias, self.A, self.D, 256),
            rmsnorm_weight=self.norm,
            outproj_weight=self.project_out,
            headdim=HEADDIM,
        )

    def streamed(self, hidden: Tensor, slots: list[int], offsets: list[int]) -> Any:
        """New tokens for several sequences, packed into one row."""
        z, mixed, dt = self.k.linear(hidden, self.project_in).split([INNER, MIXED, HEADS], 2)
        mixed = self.cache.conv(mixed, self.taps, None, slots, offsets, activation="silu")
        x, B, C = mixed.split([INNER, DSTATE, DSTATE], 2)
        x, B, C = x.unflatten(2, (HEADS, HEADDIM)), B[:, :, None], C[:, :, None]
        y = self.cache.scan(x, dt, self.A, B, C, slots, offsets, D=self.D, dt_bias=self.dt_bias, dt_softplus=True)
        return self.k.linear(self.k.rmsnorm_fn(y.flatten(2), self.norm, None, z), self.project_out)


def weights(rows: int, columns: int, device: torch.device) -> Tensor:
    return (torch.randn(rows, columns, device=device) * columns**-0.5).bfloat16()


def serve(k: Any, device: torch.device) -> bool:
    torch.manual_seed(0)
    embedding, layers = weights(VOCABULARY, WIDTH, device), [Layer(k, device) for _ in range(LAYERS)]
    texts: dict[int, list[int]] = {}  # by slot: its tokens so far,
    logits: dict[int, list[Tensor]] = {}  # and what the model gave for each

    def model(tokens: list[int], *pieces: list[int]) -> Any:
        hidden = embedding[torch.tensor([tokens], device=device)]
        for layer in layers:
            normed = k.rmsnorm_fn(hidden, None, None)
            hidden = hidden + (layer.streamed(normed, *pieces) if pieces else layer.whole(normed))
        return k.linear(hidden, embedding)[0]

    def step(new: dict[int, list[int]]) -> None:
        counts = [len(tokens) for tokens in new.values()]
        packed = model([token for tokens in new.values() for token in tokens], list(new), [0, *accumulate(counts)])
        for slot, rows in zip(new, packed.split(counts), strict=True):
            texts[slot], logits[slot] = [*texts.get(slot, ()), *new[slot]], [*logits.get(slot, ()), *rows]

    def sampled(slot: int) -> list[int]:
        return logits[slot][-1].float().softmax(0).multinomial(1).tolist()

    step({0: torch.randint(VOCABULARY, (60,)).tolist()})  # a prompt,
    for layer in layers:  # which a second sample shares
        layer.cache.copy([0], [1])
    texts[1], logits[1] = texts[0], logits[0]
    step({0: sampled(0), 1: sampled(1), 2: torch.randint(VOCABULARY, (90,)).tolist()})  # prefill beside decoding
    step({0: [5, 6, 7, 8], 2: sampled(2)})  # four draft tokens,
    for layer in layers:  # of which three are rejected
        layer.cache.rewind([0], [3])
    texts[0], logits[0] = texts[0][:-3], logits[0][:-3]
    for _ in range(5):
        step({slot: sampled(slot) for slot in texts})

    same = {slot: torch.equal(torch.stack(logits[slot]), model(text)) for slot, text in texts.items()}
    for slot, text in texts.items():
        print(f"Slot {slot}, {len(text)} tokens: {'the bits of' if same[slot] else 'DIFFERENT from'} the training pass")
    return all(same.values())


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("bundle", type=Path, nargs="?", default=Path("result"))
    bundle = options.parse_args().bundle
    gpu = torch.cuda.is_available()
    variant = bundle / ("torch-cpu" if not gpu else "torch-rocm" if torch.version.hip else "torch-cuda")
    if not variant.is_dir():
        options.error(f"there is no {variant}; run `make build`")
    return 0 if serve(kernels.get_local_kernel(variant), torch.device("cuda" if gpu else "cpu")) else 1


if __name__ == "__main__":
    sys.exit(main())
