"""The choices that a seed makes, and what a call made from them offers to the checks."""

import abc
import itertools
import random
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from ..cases import Params
from ..subject import Subject
from ..trial import Tensors, Trial

T = TypeVar("T")

Pairs = Iterable[tuple[Tensors, Tensors]]


class Dice(random.Random):
    """A seed such as "usual-7" starts with its size: "tiny", "usual", or "large" for several waves of a GPU.

    An "anchor" is a tiny, dense call for which the bundle selects the route that the case belongs to.
    """

    def __init__(self, operation: str, base: Params, seed: str) -> None:
        super().__init__(f"{operation} {sorted(base.items())} {seed}")
        self.base, self.dtype, self.backward = base, base["dtype"], operation.endswith("_backward")
        size = seed.partition("-")[0]
        self.anchor, self.tiny, self.large = size == "anchor", size in ("anchor", "tiny"), size == "large"

    def flip(self, chance: float = 0.5) -> bool:
        return self.random() < chance

    def sized(self, tiny: T, usual: T, large: T) -> T:
        return tiny if self.tiny else large if self.large else usual

    def extent(self, most: int) -> int:
        """Any size, or whole vectors, or one beside a tile's edge. In a large call it is at least half of `most`."""
        size = self.randint((most + 1) // 2 if self.large else 1, most)
        edge = 1 << size.bit_length() - 1
        return min(most, self.choice((size, size + -size % 8, size + -size % 8, max(1, edge + self.randint(-1, 1)))))

    def offsets(self, length: int, pieces: int) -> list[int]:
        """From 0 to `length`. Pieces are often empty, or end at a multiple of 64."""
        cuts = [self.randint(0, length) for _ in range(pieces - 1)]
        return sorted([0, *(self.choice((cut, cut, cut // 64 * 64, cuts[0])) for cut in cuts), length])

    def runs(self, length: int, labels: Iterable[int]) -> list[list[int]]:
        """`seq_idx` as [label, count] runs."""
        spans = itertools.pairwise(self.offsets(length, self.randint(1, 4)))
        return [[label, end - start] for label, (start, end) in zip(itertools.cycle(labels), spans) if start < end]

    def slots(self, count: int, pool: int) -> list[int]:
        return [-1 if self.flip(0.2) else slot for slot in self.sample(range(pool), count)]

    def index(self) -> str:
        return self.choice(("int32", "int64"))


class Call(abc.ABC):
    """One drawn call. `tensors` holds its inputs and, if it is differentiated, the gradients of its outputs."""

    written: tuple[str, ...] = ()  # the tensors that it changes in place
    remembered = False  # whether the bundle keeps its plan for the next such call
    replayed = False  # whether it records the second such call, and replays that for later ones
    tensors: Tensors
    spec: Any  # shown in a failure's message

    def __init__(self, trial: Trial, dice: Dice) -> None:
        self.trial, self.dice = trial, dice
        self.draw(dice)

    @abc.abstractmethod
    def draw(self, dice: Dice) -> None:
        """Sets `spec` and `tensors`."""

    @abc.abstractmethod
    def run(self, tensors: Tensors) -> Tensors:
        """The outputs and gradients, by name."""

    @abc.abstractmethod
    def judge(self, tensors: Tensors, results: Tensors) -> None:
        """Holds the results to float64."""

    @abc.abstractmethod
    def alone(self, results: Tensors) -> Pairs:
        """The results of some rows or sequences in calls of their own, each with its share of `results`."""

    def ignoring_strides(self, results: Tensors) -> Tensors:
        return results


class OfSubject(Call):
    """A call that its operation's subject makes and judges."""

    subject: Subject[Any]

    def take(self, subject: Subject[Any]) -> None:
        self.subject, self.tensors = subject, subject.tensors

    def run(self, tensors: Tensors) -> Tensors:
        return replace(self.subject, tensors=tensors).call()

    def judge(self, tensors: Tensors, results: Tensors) -> None:
        replace(self.subject, tensors=tensors).judge(results)
