"""Where the sequences of one pass lie. Layers see whole rows, or else one row that holds all tokens and no padding."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any

import torch

from ...runtime.tensors import check_shape, check_tensor
from ..packing import sequence_labels
from .memory import Memory

KEYWORD = "ssd_batch"  # under which the layers pass it on


class Batch:
    """Made for whole rows. `arrange` changes that if it must."""

    def __init__(self, rows: int, length: int, device: torch.device) -> None:
        self.rows, self.length, self.device = rows, length, device
        self.present: torch.Tensor | None = None  # (rows, length): which places hold tokens, unless all do
        self.is_packed = False  # whether a row holds several sequences
        # Only if the tokens are gathered into one row:
        self.kept: Any = None  # their places in the flattened batch
        self.labels: Any = None  # (1, tokens): the sequence of each
        self.offsets: Any = None
        # Set by the model:
        self.memory: Memory | None = None
        self.is_captured = False  # in a CUDA graph
        self.defers_residuals = False
        self.mixers, self.attentions = itertools.count(), itertools.count()  # give each its place in `memory`

    def arrange(self, mask: Any, keywords: dict[str, Any], *, continues: bool) -> None:
        """From the model's arguments. It waits for the device if one of them may mark padding or packing."""
        like = torch.empty((self.rows, self.length), device="meta")
        present = None if mask is None else self._present(mask)
        labels, positions = sequence_labels(keywords, "the input", like, 1), keywords.get("position_ids")
        if labels is None and self.length == 1:  # a decoding step, which must not wait
            self.present = present
            return
        starts = None
        if labels is not None:
            check_tensor("seq_idx", labels)
            check_shape("seq_idx", labels, "the input's (batch, length)", like.shape)
            labels = labels.to(self.device)
            present, starts = labels >= 0 if present is None else present & (labels >= 0), labels.diff(dim=1) != 0
        elif positions is not None and present is None and not continues:
            starts = positions.to(self.device).expand(like.shape).diff(dim=1) != 1
        self.is_packed = starts is not None and bool((starts if present is None else starts & present[:, 1:]).any())
        if self.is_packed or (present is not None and not present.all()):
            self._gather(present, starts if self.is_packed else None)

    def _present(self, mask: Any) -> torch.Tensor:
        check_tensor("attention_mask", mask)
        if mask.dim() != 2 or mask.shape[0] != self.rows or mask.shape[1] < self.length:
            raise ValueError(
                f"attention_mask has shape {tuple(mask.shape)}, but an exact model needs (batch, past + length)"
                f" = ({self.rows}, at least {self.length})"
            )
        return mask[:, -self.length :].to(self.device, torch.bool)  # type: ignore[no-any-return]

    def _gather(self, present: torch.Tensor | None, starts: torch.Tensor | None) -> None:
        places = torch.arange(self.rows * self.length, device=self.device)
        self.present, self.kept = present, places if present is None else places[present.flatten()]
        if starts is None:
            labels, count = self.kept // self.length, self.rows
        else:
            labels = torch.nn.functional.pad(starts, (1, 0), value=True).flatten().cumsum(0)[self.kept]
            distinct, labels = labels.unique_consecutive(return_inverse=True)
            count = len(distinct)
        self.offsets = torch.searchsorted(labels, torch.arange(count + 1, device=self.device))
        if not len(labels):  # the layers cannot take an empty row, so they get a token outside every sequence
            self.kept = labels = places[:1]
        self.labels = labels[None]

    def gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        """(rows, length, ...), as the layers take it."""
        return tensor if self.kept is None else tensor.flatten(0, 1).index_select(0, self.kept)[None]

    def scattered(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse, with zeros for padding. A router's logits have one axis for the tokens, before and after."""
        if self.kept is None:
            return tensor
        tokens = tensor.flatten(0, -2)
        whole = tokens.new_zeros((self.rows * self.length, tokens.shape[1])).index_copy(0, self.kept, tokens)
        return whole if tensor.dim() == 2 else whole.view(self.rows, self.length, -1)

    @cached_property
    def positions(self) -> torch.Tensor:
        """Of each token in its sequence, as the layers' (rows, length)."""
        if self.kept is None:
            within = torch.arange(self.length, device=self.device).expand(self.rows, -1)
        else:
            within = torch.arange(len(self.kept), device=self.device) - self.offsets[self.labels]
        return within if self.memory is None else within + self.memory.lengths[self.owners]

    @cached_property
    def owners(self) -> Any:
        """Each token's slot in `memory`."""
        return self.labels if self.memory is None or self.kept is not None else self.memory.slots[:, None]

    @cached_property
    def slots(self) -> Any:
        """Of each sequence. That of a step's padding is -1."""
        assert self.memory is not None
        if self.kept is not None or self.present is None:
            return self.memory.slots
        return torch.where(self.present[:, 0], self.memory.slots, -1)

    @cached_property
    def key_ends(self) -> torch.Tensor:
        """A step's padding attends like a token, but the next token overwrites its key."""
        assert self.memory is not None
        return self.memory.lengths + (self.length if self.kept is None else self.offsets.diff())

    def finish(self) -> None:
        if self.memory is not None:
            self.memory.lengths += self.length if self.present is None else self.present.sum(1)
