"""The cache of an exact model, with the methods that transformers' `generate` calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ...runtime.torch_compat import tree_leaves
from ...stream.cache import MAX_WINDOW
from .memory import Memory


class Contents:
    """A shallow copy of a cache shares these. Once nothing holds them, another cache may take over their memory."""

    def __init__(self, refusal: str | None = None) -> None:
        self.memory: Memory | None = None
        self.length = 0  # in columns of the batch, with their padding
        self.window = 0
        self.recent: torch.Tensor | None = None  # which of the last `window` columns hold tokens
        self.refusal = refusal

    def check(self) -> None:
        if self.refusal:
            raise ValueError(f"this cache cannot be continued, because {self.refusal}")

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        self.check()
        self.refusal = "a call failed when it had changed only some layers; reset it"
        yield
        self.refusal = None

    def advance(self, rows: int, columns: int, present: torch.Tensor | None) -> None:
        self.length += columns
        if self.window and self.memory:
            new = self.memory.lengths.new_ones(rows, columns) if present is None else present.long()
            self.recent = (new if self.recent is None else torch.cat((self.recent, new), 1))[:, -self.window :]


class ExactCache:
    is_compileable, is_croppable = False, True

    def __init__(self, refusal: str | None = None) -> None:
        self.contents = Contents(refusal)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.contents.length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def reset(self) -> None:
        self.contents = Contents()

    def activate_past_recording(self, **_: Any) -> None:
        """Lets `crop` drop up to 64 tokens."""
        if self.contents.length and not self.contents.window:
            raise ValueError(
                "this cache cannot drop draft tokens, because it was filled without room for that; "
                "call its activate_past_recording() while it is empty"
            )
        self.contents.window = MAX_WINDOW

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number drops that many tokens, and a positive one keeps that many."""
        contents, count = self.contents, int(tokens_to_remove)
        count = contents.length - count if count > 0 else -count
        if count <= 0:
            return
        most = 0 if contents.recent is None else contents.recent.shape[1]
        if count > most or contents.recent is None or contents.memory is None:
            raise ValueError(
                f"this cache can drop {most} tokens, not {count}; it keeps its last {MAX_WINDOW} "
                "if activate_past_recording() was called while it was empty"
            )
        with contents.changing():
            contents.memory.rewind(contents.recent[:, -count:].sum(1))
            contents.recent, contents.length = contents.recent[:, :-count], contents.length - count

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        contents, sources = self.contents, beam_idx.tolist()
        if contents.memory is None:
            return
        rows = contents.memory.rows
        if len(sources) != rows or not all(0 <= source < rows for source in sources):
            raise ValueError(f"beam_idx is {sources}, but must name one of the cache's {rows} rows for each of them")
        with contents.changing():
            contents.memory.reorder(sources, contents.length)
            contents.recent = None if contents.recent is None else contents.recent[sources]

    def batch_repeat_interleave(self, repeats: int) -> None:
        raise ValueError("an exact model's cache keeps its number of rows; repeat the prompts instead")

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        raise ValueError("an exact model's cache keeps its number of rows; use reorder_cache, or mask finished rows")


def adopted(cache: Any) -> ExactCache:
    """A caller's empty DynamicCache becomes an ExactCache in place, since the caller expects to find it filled."""
    if isinstance(cache, ExactCache):
        return cache
    kind = type(cache).__name__
    if kind != "DynamicCache" or cache.offloading:
        raise ValueError(
            f"the cache is a {kind}, but an exact model takes its own, or a DynamicCache that does not offload"
        )
    held = tree_leaves([vars(layer) for layer in cache.layers])
    if any(isinstance(each, torch.Tensor) and each.is_floating_point() and each.numel() for each in held):
        raise ValueError("the cache was filled by a model that was not exact; start from an empty one")
    is_recording = any(getattr(layer, "record_past", False) for layer in cache.layers)
    cache.__class__, cache.contents = _joined(cache.__class__), Contents()
    if is_recording:
        cache.activate_past_recording()
    return cache  # type: ignore[no-any-return]


@functools.cache
def _joined(cls: type) -> type:
    def __reduce_ex__(self: ExactCache, protocol: int) -> tuple[Any, ...]:
        return ExactCache, (), {"contents": self.contents}

    return type(cls.__name__, (ExactCache, cls), {"__reduce_ex__": __reduce_ex__})
