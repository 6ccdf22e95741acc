"""What the layers of a model remember of a batch of sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...stream.cache import StreamCache

_LEAST_CAPACITY = 256  # tokens


class Memory:
    """Row i of a batch has slot i. A layer allocates on its first call, and is known by its place among the calls.

    Tensors keep their addresses, so that a CUDA graph can serve every step, until the keys outgrow `capacity`.
    """

    def __init__(self, rows: int, window: int, device: torch.device) -> None:
        self.rows, self.window, self.device, self.capacity = rows, window, device, _LEAST_CAPACITY
        with torch.inference_mode(False):  # or it could be changed only in that mode
            self.slots = torch.arange(rows, device=device)
            self.lengths = torch.zeros_like(self.slots)
        self.streams: list[tuple[StreamCache, torch.Tensor]] = []  # each with its layer's A
        self.keys: list[torch.Tensor] = []  # and values: (2, rows, capacity, heads, headdim)
        self.graphs: dict[Any, Any] = {}
        self.fp8: dict[int, Sequence[torch.Tensor]] = {}  # by a weight's id: its values, its scales and itself
        self.outdated: set[int] = set()  # those of them that an earlier cache quantised

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "graphs": {}, "fp8": {}, "outdated": set()}

    def stream(self, place: int, make: Callable[..., StreamCache]) -> tuple[StreamCache, torch.Tensor]:
        if place == len(self.streams):
            stream = make(self.rows, device=self.device, window=self.window)
            self.streams.append((stream, self._empty((stream.heads,), torch.float32)))
        return self.streams[place]

    def keys_and_values(self, place: int, like: torch.Tensor) -> torch.Tensor:
        if place == len(self.keys):
            self.keys.append(self._empty((2, self.rows, self.capacity, *like.shape[2:]), like.dtype))
        return self.keys[place]

    def quantized(self, weight: torch.Tensor, make: Callable[[], Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
        key = id(weight)
        if key not in self.fp8:
            with torch.inference_mode(False), torch.no_grad():
                self.fp8[key] = *make(), weight
        elif key in self.outdated:
            for kept, new in zip(self.fp8[key], make()):
                kept.copy_(new)
            self.outdated.remove(key)
        return self.fp8[key][:2]

    def reserve(self, tokens: int) -> None:
        if tokens <= self.capacity:
            return
        capacity = -(-(tokens + tokens // 2) // _LEAST_CAPACITY) * _LEAST_CAPACITY
        for place, old in enumerate(self.keys):
            self.graphs.clear()
            self.keys[place] = self._empty((2, self.rows, capacity, *old.shape[3:]), old.dtype)
            self.keys[place][:, :, : old.shape[2]] = old
        self.capacity = capacity

    def reset(self) -> None:
        self.lengths.zero_()
        self.outdated = set(self.fp8)
        for stream, _ in self.streams:
            stream.reset()

    def reorder(self, sources: list[int], tokens: int) -> None:
        """Row i becomes what row sources[i] was. None has more than `tokens`."""
        written = [row for row, source in enumerate(sources) if source != row]
        if not written:
            return
        read = [sources[row] for row in written]
        for stream, _ in self.streams:
            stream.copy(read, written)
        into, out_of = torch.tensor([written, read], device=self.device)
        self.lengths[into] = self.lengths[out_of]
        for keys in self.keys:
            keys[:, into, :tokens] = keys[:, out_of, :tokens]

    def rewind(self, counts: torch.Tensor) -> None:
        listed = counts.tolist()
        for stream, _ in self.streams:
            stream.rewind(list(range(self.rows)), listed)
        self.lengths -= counts

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=dtype, device=self.device)
