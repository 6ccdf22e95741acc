"""A pool of states as an engine keeps it, and the lists of one call on it."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..draws import Draws, integers
from ..memory import Guard
from ..trial import Trial

PADDING = 0  # the slot that stands for none
_GAP = 24  # elements between one slot and the next


class Pool:
    """`states` lie in pages, between gaps. A check writes what should become of them into `expected`.

    The padding slot holds NaN. With `flipped`, a slot's last two axes lie in the other order.
    """

    def __init__(self, guard: Guard, values: torch.Tensor, flipped: bool = False) -> None:
        values = values.mT if flipped else values
        self._shape, self._flipped = values.shape[1:], flipped
        self._expected = torch.nn.functional.pad(values.flatten(1), (0, _GAP), value=7.0)
        self._expected[PADDING] = torch.nan
        self._pages = guard.place("pages", self._expected, "dense", written=True)
        self.states, self.expected = self._states_in(self._pages), self._states_in(self._expected)

    def _states_in(self, pages: torch.Tensor) -> torch.Tensor:
        states = pages[:, : math.prod(self._shape)].unflatten(1, self._shape)
        return states.mT if self._flipped else states

    def spoil(self, slot: int) -> None:
        self.states[slot] = self.expected[slot] = torch.nan

    def verify(self, trial: Trial) -> None:
        trial.expect_same(
            "differ from what they should hold", {"pages": self._pages.clone()}, {"pages": self._expected.clone()}
        )
        trial.record({"pages": self._pages[PADDING + 1 :]})


class Piece(NamedTuple):
    slot: int
    tokens: slice

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(self.tokens.stop - self.tokens.start)


class Batch:
    """The given slots and counts, shuffled among strays: padding, a negative slot, one past the pool, and margins.

    Without `packed`, every count is 1 and there are no offsets. Without `strays`, there is only padding.
    """

    def __init__(
        self,
        trial: Trial,
        draw: random.Random,
        counts: dict[int, int],
        pool: int,
        packed: bool = True,
        strays: bool = True,
    ) -> None:
        self._trial, self._pool, self._index = trial, pool, draw.choice(("int32", "int64"))
        others = (PADDING, -3, pool if self._index == "int32" else 2**32 + 1)[: 3 if strays else 1]
        pairs = [*counts.items(), *((slot, 1 + packed) for slot in others)]
        draw.shuffle(pairs)
        margin = int(packed and strays)
        edges = list(itertools.accumulate((count for _, count in pairs), initial=margin))
        self.pieces = [
            Piece(slot, slice(*ends)) for (slot, _), ends in zip(pairs, itertools.pairwise(edges), strict=True)
        ]
        self.tokens = edges[-1] + 2 * margin
        self.slots, self.offsets = self.listed([slot for slot, _ in pairs]), self.listed(edges) if packed else None

    def listed(self, values: Sequence[object]) -> torch.Tensor:
        return integers(values, self._index, self._trial.device)

    def mask(self, values: Sequence[bool]) -> torch.Tensor:
        return integers(values, "bool", self._trial.device)

    def served(self) -> list[Piece]:
        return [piece for piece in self.pieces if PADDING < piece.slot < self._pool and piece.count]

    def verify(self, out: torch.Tensor, parts: Sequence[torch.Tensor]) -> None:
        """`parts` are the outputs of the pieces that are served."""
        expected, out = torch.zeros_like(out), out.clone()
        for piece, part in zip(self.served(), parts, strict=True):
            expected[piece.tokens] = part
        for piece in self.pieces:
            if piece.slot >= self._pool:
                self._trial.expect_none(~out[piece.tokens].isnan(), "out is not NaN past the pool")
                out[piece.tokens] = 0
        self._trial.expect_same("differs from that of each piece alone", {"out": out}, {"out": expected})
        self._trial.expect_none(~out.isfinite(), "out is not finite")
        self._trial.record({"out": out})


def layer(draws: Draws, tokens: int, sizes: Sequence[int], dtype: torch.dtype, gated: bool) -> dict[str, torch.Tensor]:
    """A scan's inputs with no axis of the batch, cut from one projection. A state remembers hundreds of tokens."""
    heads, headdim, groups, dstate = sizes
    widths = [heads * headdim, heads * headdim, groups * dstate, groups * dstate, heads + -heads % 8]
    z, x, B, C, dt = draws.normal([tokens, sum(widths)], dtype).split(widths, 1)
    inputs = {"x": x.unflatten(1, (heads, headdim)), "dt": dt[:, :heads], "A": draws.uniform([heads], -0.5, -0.02)}
    inputs.update(B=B.unflatten(1, (groups, dstate)), C=C.unflatten(1, (groups, dstate)))
    inputs.update(D=draws.normal([heads], torch.float32), dt_bias=draws.uniform([heads], -5, -3))
    return {**inputs, "z": z.unflatten(1, (heads, headdim))} if gated else inputs


PER_TOKEN = ("x", "dt", "B", "C", "z")


def cut(inputs: dict[str, torch.Tensor], *index: object) -> dict[str, torch.Tensor]:
    return {name: tensor[index] if name in PER_TOKEN else tensor for name, tensor in inputs.items()}  # type: ignore[index]
