"""One 2-D convolution, drawn by a plan or at random. In a backward check it is differentiated too."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..cases import Params
from ..draws import Draws
from ..formats import DTYPES
from ..memory import Guard
from ..public.call import Dice, OfSubject, Pairs
from ..subject import Layout, Subject, pick, with_gradients
from ..trial import Tensors, Trial
from .oracle import Spec, expectations, sums


class Conv2d(Subject[Spec]):
    """Tensors and results are kept with their channels last, so the layout "dense" is torch's channels-last."""

    BATCHED = ("x", "dy", "out", "dx")

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> Conv2d:
        spec = Spec(**described)
        draws, dtype, outputs = Draws(repr(spec), trial.device), DTYPES[spec.dtype], spec.groups * spec.outputs
        weight = draws.normal((outputs, *spec.kernel, spec.channels), torch.float32)
        tensors = {
            "x": draws.normal((spec.batch, *spec.size, spec.groups * spec.channels), dtype),
            "weight": (weight * 2.0 ** -(math.prod(weight.shape[1:]).bit_length() // 2)).to(dtype),
        }
        if spec.bias:
            tensors["bias"] = draws.normal((outputs,), dtype)
        if spec.backward:
            tensors["dy"] = draws.normal((spec.batch, spec.extent(0), spec.extent(1), outputs), dtype)
        return cls(trial, spec, tensors)

    def place(self, guard: Guard, layout: Layout) -> Tensors:
        if layout != "channels_first":
            return super().place(guard, layout)
        return {name: _last(guard.place(name, _first(tensor), "dense")) for name, tensor in self.tensors.items()}

    def invoke(self) -> Tensors:
        spec, given = self.spec, pick(self.tensors, ("x", "weight", "bias"))
        leaves = {name: _first(tensor).detach().requires_grad_(spec.backward) for name, tensor in given.items()}
        options = spec.stride, spec.padding, spec.dilation, spec.groups
        with torch.set_grad_enabled(spec.backward):
            out = self.trial.bundle.conv2d(leaves["x"], leaves["weight"], leaves.get("bias"), *options)
        results = with_gradients({"out": out}, leaves, {"out": _first(self.tensors["dy"])} if spec.backward else {})
        return {name: _last(result) for name, result in results.items()}

    def judge(self, results: Tensors) -> None:
        found = self.trial.for_oracle(results)
        for name, value, tolerance in expectations(self.spec, self.trial.for_oracle(self.tensors)):
            self.trial.expect_close(name, found[name], self.tensors["x"].dtype, value, tolerance)

    def reached_by(self, marked: torch.Tensor) -> torch.Tensor:
        """The elements of the result whose sums hold any marked element of x."""
        ones = torch.ones_like(self.tensors["weight"], dtype=torch.float64)
        return sums(self.spec, {"x": marked.double(), "weight": ones})["out"] > 0


def _first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(3, 1) if tensor.dim() == 4 else tensor


def _last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, 3) if tensor.dim() == 4 else tensor


class RandomConv2d(OfSubject):
    """An anchor is depthwise, which has one route for each dtype."""

    replayed = True
    spec: Spec

    def draw(self, dice: Dice) -> None:
        def pair(*choices: int) -> tuple[int, int]:
            return dice.choice(choices), dice.choice(choices)

        kernel, dilation = pair(1, 2) if dice.tiny else pair(1, 1, 2, 3, 3, 5), pair(1, 1, 1, 2, 3)
        stride, padding = pair(1, 1, 2, 3) if dice.flip() else (1, 1), pair(0, 0, 1, 2)
        size = [
            (taps - 1) * hop + dice.extent(dice.sized(3, 20, 56)) for taps, hop in zip(kernel, dilation, strict=True)
        ]
        groups, most = dice.choice((1, 1, 2, 3)), dice.sized(9, dice.choice((9, 150)), 100)
        channels, outputs = dice.extent(most), dice.extent(most)
        if dice.anchor or dice.flip(0.2):
            groups, channels, outputs = 1 + dice.extent(most), 1, 1
        margins: Any = "same" if stride == (1, 1) and dice.flip(0.3) else padding
        sizes = dice.extent(dice.sized(2, 5, 24)), size, channels, outputs
        self.spec = Spec(dice.dtype, dice.backward, *sizes, kernel, stride, margins, dilation, groups, dice.flip())
        self.take(Conv2d.draw(self.trial, vars(self.spec)))

    def alone(self, results: Tensors) -> Pairs:
        image = slice(index := self.dice.randrange(self.spec.batch), index + 1)
        yield self.run(self.tensors | self.subject.rows(self.tensors, image)), self.subject.rows(results, image)
