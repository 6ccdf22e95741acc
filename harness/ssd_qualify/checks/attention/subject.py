"""One call of attention. In a backward check it is differentiated too."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..cases import Params
from ..draws import Draws, integers
from ..formats import DTYPES, smallest_subnormal
from ..subject import Subject, pick, with_gradients
from ..trial import Tensors, Tolerance, Trial
from . import oracle

BY_QUERY, BY_KEY = ("q", "dy", "out", "dq"), ("k", "v", "dk", "dv")
INDICES = ("key_starts", "key_ends", "cu_seqlens", "cu_seqlens_k", "block_table")


@dataclass(frozen=True)
class Spec:
    """`lengths` has each sequence's queries and keys. Sequences in rows must have equally many queries.

    margin:  unused tokens before and after packed sequences, or before the keys of a row.
    page:    the size of a page, or 0.
    stale:   what the tokens hold that belong to no sequence, or None for ordinary values.
    values:  "typical", "steep" for scores in the hundreds, or "rising" for ones that grow along the keys.
    """

    dtype: str
    backward: bool
    lengths: Sequence[Sequence[int]]
    headdim: int
    key_heads: int = 1
    group: int = 1
    causal: bool = True
    window: int | None = None
    scale: float | None = None
    packed: bool = False
    margin: int = 0
    page: int = 0
    index: str = "int32"
    into: bool = False
    stale: str | None = "nan"
    values: str = "typical"

    @property
    def settings(self) -> oracle.Settings:
        return oracle.Settings(self.causal, self.scale, self.window)


class Arrangement(NamedTuple):
    """The first two axes of q and of k, each sequence's index into those, and the call's index arguments."""

    shapes: list[tuple[int, int]]
    places: list[list[Any]]
    indices: dict[str, list[Any]]


def arrangement(spec: Spec, device: torch.device) -> Arrangement:
    queries, keys = zip(*spec.lengths, strict=True)

    def in_one_row(counts: Sequence[int]) -> tuple[tuple[int, int], list[Any], list[int]]:
        edges = list(itertools.accumulate(counts, initial=spec.margin))
        return (1, edges[-1] + spec.margin), [(0, slice(*span)) for span in itertools.pairwise(edges)], edges

    indices: dict[str, list[Any]] = {}
    q_shape, q_places = (len(queries), queries[0]), [(row, slice(None)) for row in range(len(queries))]
    if spec.packed:
        q_shape, q_places, indices["cu_seqlens"] = in_one_row(queries)
    if spec.page:
        width = max(keys) // spec.page + 1
        pages = random.Random(0).sample(range(len(keys) * width), len(keys) * width)
        table = [pages[row * width :][:width] for row in range(len(keys))]
        tokens = [torch.arange(count, device=device) for count in keys]
        k_shape, rows = (len(pages), spec.page), integers(table, "int64", device)
        k_places: list[Any] = [(row[at // spec.page], at % spec.page) for row, at in zip(rows, tokens, strict=True)]
        indices.update(block_table=table, key_ends=list(keys))
    elif spec.packed:
        k_shape, k_places, edges = in_one_row(keys)
        indices.update({"cu_seqlens_k": edges} if keys != queries else {})
    else:
        starts = [spec.margin * (row + 1) for row in range(len(keys))]
        ends = [start + count for start, count in zip(starts, keys, strict=True)]
        k_shape = len(keys), max(ends) + spec.margin
        k_places = [(row, slice(*span)) for row, span in enumerate(zip(starts, ends, strict=True))]
        indices.update({"key_starts": starts} if spec.margin else {})
        indices.update({"key_ends": ends} if min(ends) < k_shape[1] else {})
    return Arrangement([q_shape, k_shape], [list(pair) for pair in zip(q_places, k_places, strict=True)], indices)


class Attention(Subject[Spec]):
    BATCHED = (*BY_QUERY, *BY_KEY)

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> Attention:
        spec = Spec(**described)
        draws = Draws(f"{spec.lengths} {spec.key_heads} {spec.group} {spec.headdim}", trial.device)
        (shapes, places, indices), tensors = arrangement(spec, trial.device), {}
        for name in ("q", "k", "v", *["dy"] * spec.backward):
            side = name in BY_KEY
            values = draws.normal((*shapes[side], spec.key_heads * (side or spec.group), spec.headdim), torch.float32)
            if spec.values == "steep" and name in "qk":
                values *= 8
            elif spec.values == "rising" and name in "qk":
                ramp = torch.arange(values.shape[1], device=trial.device)[:, None] / 16
                values[..., 0] = ramp if side else spec.headdim**0.5
            tensor = values = values.to(DTYPES[spec.dtype])
            if spec.stale:
                tensor = torch.full_like(values, torch.nan if spec.stale == "nan" else torch.finfo(values.dtype).max)
                for place in places:
                    tensor[place[side]] = values[place[side]]
            tensors[name] = tensor
        if spec.into:
            tensors["out"] = torch.full_like(tensors["q"], torch.nan)
        return cls(
            trial, spec, tensors | {name: integers(at, spec.index, trial.device) for name, at in indices.items()}
        )

    @property
    def written(self) -> tuple[str, ...]:
        return ("out",) if self.spec.into else ()

    def invoke(self) -> Tensors:
        spec, given = self.spec, self.tensors
        leaves = {name: given[name].detach().requires_grad_(spec.backward) for name in "qkv"}
        others = {name: given[name] for name in (*INDICES, "out") if name in given}
        out = self.trial.bundle.attention(**leaves, **others, **spec.settings._asdict())
        return with_gradients({"out": out}, leaves, {"out": given["dy"]} if spec.backward else {})

    def sequences(self, tensors: Tensors) -> list[Tensors]:
        """Each sequence's tokens of these inputs or results."""
        places = arrangement(self.spec, tensors[next(iter(tensors))].device).places
        return [pick(tensors, BY_QUERY, queries) | pick(tensors, BY_KEY, keys) for queries, keys in places]

    def alone(self, tokens: Tensors) -> Attention:
        """A plain call on one sequence."""
        lengths = [[len(tokens["q"]), len(tokens["k"])]]
        spec = replace(self.spec, lengths=lengths, packed=False, margin=0, page=0, into=False)
        return Attention(self.trial, spec, pick(tokens, ("q", "k", "v", "dy"), None))

    def judge(self, results: Tensors) -> None:
        spec, dtype, given = self.spec, DTYPES[self.spec.dtype], self.trial.for_oracle(self.tensors)
        results = self.trial.for_oracle(results)
        exact = {name: torch.zeros_like(given[name.lstrip("d") if name != "out" else "q"]).double() for name in results}
        bounds = {name: torch.full_like(zeros, smallest_subnormal(dtype) / 2) for name, zeros in exact.items()}
        for tokens, place in zip(self.sequences(given), arrangement(spec, given["q"].device).places, strict=True):
            if tokens["q"].numel() and tokens["k"].numel():
                for wholes, parts in zip((exact, bounds), oracle.expectations(tokens, spec.settings), strict=True):
                    for name, part in parts.items():
                        wholes[name][place[name in BY_KEY]] = part
        # With few keys or channels, a gradient is mostly what cancels, and few elements give no stable norm.
        most = max(min(queries * (1 if spec.backward else 8), keys) for queries, keys in spec.lengths)
        is_stable = spec.values == "typical" and not spec.scale and min(most, spec.window or most, spec.headdim) >= 16
        for name, expected in exact.items():
            tolerance = Tolerance(bounds[name], oracle.whole_bound(dtype) if is_stable else None)
            self.trial.expect_close(name, results[name], dtype, expected, tolerance)
