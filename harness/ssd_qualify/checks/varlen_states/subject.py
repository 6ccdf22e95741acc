"""One call of causal_conv1d_varlen_states. It only copies, so its oracle is a loop over sequences, and exact."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..cases import Params
from ..draws import Draws, integers
from ..formats import DTYPES
from ..public.call import Dice, OfSubject, Pairs
from ..subject import Subject, pick, with_gradients
from ..trial import Tensors, Trial


@dataclass(frozen=True)
class Spec:
    dtype: str
    backward: bool
    length: int
    dim: int
    offsets: Sequence[int]
    state_len: int = 4
    index: str = "int32"

    @property
    def spans(self) -> list[tuple[int, int]]:
        """An offset counts as the largest so far, within the row."""
        return list(
            itertools.pairwise(itertools.accumulate((min(max(at, 0), self.length) for at in self.offsets), max))
        )


class VarlenStates(Subject[Spec]):
    BATCHED = ("x", "d_states")

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> VarlenStates:
        spec = Spec(**described)
        draws, dtype = Draws(f"{spec.length} {spec.dim}", trial.device), DTYPES[spec.dtype]
        tensors = {"x": draws.normal((spec.length, spec.dim), dtype)}
        tensors["offsets"] = integers(spec.offsets, spec.index, trial.device)
        if spec.backward:
            tensors["d_states"] = draws.normal((len(spec.offsets) - 1, spec.dim, spec.state_len), dtype)
        return cls(trial, spec, tensors)

    def invoke(self) -> Tensors:
        spec, given = self.spec, self.tensors
        x = given["x"].detach().requires_grad_(spec.backward)
        states = self.trial.bundle.causal_conv1d_varlen_states(x, given["offsets"], spec.state_len)
        return with_gradients({"states": states}, {"x": x}, {"states": given["d_states"]} if spec.backward else {})

    def judge(self, results: Tensors) -> None:
        spec, x = self.spec, self.tensors["x"]
        copies = [
            (sequence, place, end - spec.state_len + place)
            for sequence, (start, end) in enumerate(spec.spans)
            for place in range(max(0, spec.state_len - (end - start)), spec.state_len)
        ]
        sequences, places, tokens = integers(copies, "int64", x.device).view(-1, 3).T
        expected = {"states": x.new_zeros((len(spec.spans), spec.dim, spec.state_len))}
        expected["states"][sequences, :, places] = x[tokens]
        if spec.backward:
            expected["dx"] = x.new_zeros(x.shape)
            expected["dx"][tokens] = self.tensors["d_states"][sequences, :, places]
        self.trial.expect_same("is not a copy of the sequences' last tokens, with zeros elsewhere", results, expected)


class RandomVarlenStates(OfSubject):
    spec: Spec

    def draw(self, dice: Dice) -> None:
        length, dim = dice.extent(dice.sized(9, 600, 2000)), dice.extent(dice.sized(9, 2500, 5000))
        offsets = dice.offsets(length, dice.extent(dice.sized(3, dice.choice((5, 300)), 400)))
        self.spec = Spec(dice.dtype, dice.backward, length, dim, offsets, dice.randint(1, 8), dice.index())
        self.take(VarlenStates.draw(self.trial, vars(self.spec)))

    def alone(self, results: Tensors) -> Pairs:
        sequence = slice(at := self.dice.randrange(len(self.spec.spans)), at + 1)
        tokens = slice(*self.spec.spans[at])
        offsets = integers([0, tokens.stop - tokens.start], self.spec.index, self.trial.device)
        given = {"offsets": offsets, **pick(self.tensors, ["x"], tokens), **pick(self.tensors, ["d_states"], sequence)}
        yield self.run(given), pick(results, ["states"], sequence) | pick(results, ["dx"], tokens)
