"""One call of a residual norm, drawn by a plan or at random. In a backward check it is differentiated too."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..cases import Params
from ..draws import Draws
from ..formats import DTYPES, FLOATS
from ..norm.oracle import result_dtype
from ..public.call import Dice, OfSubject, Pairs
from ..subject import Subject, pick, with_gradients
from ..trial import Tensors, Trial
from .oracle import expectations, total_of

_LEAVES = ("x", "residual", "weight", "bias")


@dataclass(frozen=True)
class Spec:
    """The residual is float32 if `single`, and else has x's dtype. `weight` and `bias` name a dtype, or are None."""

    dtype: str
    backward: bool
    rows: int
    width: int
    single: bool = True
    prenorm: bool = True
    centred: bool = False
    weight: str | None = "fp32"
    bias: str | None = None
    eps: float = 1e-5
    values: str = "typical"


class ResidualNorm(Subject[Spec]):
    BATCHED = ("x", "residual", "dy", "d_total", "out", "total", "dx", "dresidual")

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> ResidualNorm:
        spec = Spec(**described)
        draws, shape = Draws(f"{spec.rows} {spec.width}", trial.device), (spec.rows, spec.width)
        dtype, stream = DTYPES[spec.dtype], "fp32" if spec.single else spec.dtype
        # Each row has a scale of its own, so that a neighbour's average cannot pass for its own.
        residual = (draws.normal(shape, torch.float32) + 0.25) * draws.uniform((spec.rows, 1), 0.25, 4)
        x = draws.normal(shape, dtype)
        if spec.values == "offset":
            residual += {"fp32": 1e6, "fp16": 1e3, "bf16": 200}[stream]
        elif spec.values == "cancelling":
            residual[0], residual[1] = -x[0], residual[1] * 1e-3 - x[1]
        tensors = {"x": x, "residual": residual.to(DTYPES[stream])}
        for name, kind in (("weight", spec.weight), ("bias", spec.bias)):
            if kind:
                tensors[name] = draws.normal((spec.width,), DTYPES[kind])
        if spec.backward:
            tensors["dy"] = draws.normal(shape, dtype)
            if spec.prenorm:
                tensors["d_total"] = draws.normal(shape, DTYPES[stream])
        return cls(trial, spec, tensors)

    def invoke(self) -> Tensors:
        spec, leaves = self.spec, self._leaves()
        options = {"eps": spec.eps, "prenorm": spec.prenorm, "is_rms_norm": not spec.centred}
        with torch.set_grad_enabled(spec.backward):
            found = self.trial.bundle.layer_norm_fn(**{"weight": None, "bias": None, **leaves}, **options)
        return self._differentiated(leaves, *(found if spec.prenorm else (found, None)))

    def in_steps(self) -> Tensors:
        """The same results from torch's add and the gated norm."""
        spec, leaves = self.spec, self._leaves()
        total, parameters = leaves["x"] + leaves["residual"], (leaves.get("weight"), leaves.get("bias"))
        out = self.trial.bundle.layernorm_fn(total, *parameters, eps=spec.eps, is_rms_norm=not spec.centred)
        return self._differentiated(leaves, out.to(leaves["x"].dtype), total if spec.prenorm else None)

    def judge(self, results: Tensors) -> None:
        spec, tensors = self.spec, self.tensors
        if spec.prenorm:
            self.trial.expect_same("is not the rounded sum", results, {"total": total_of(tensors)})
        typical = spec.values == "typical" and spec.width >= 64
        for name, expected in expectations(tensors, spec.eps, not spec.centred, typical).items():
            self.trial.expect_close(name, results[name], result_dtype(name, tensors), *expected)

    def _leaves(self) -> Tensors:
        return {name: t.detach().requires_grad_(self.spec.backward) for name, t in pick(self.tensors, _LEAVES).items()}

    def _differentiated(self, leaves: Tensors, out: torch.Tensor, total: torch.Tensor | None) -> Tensors:
        ends = ("out", "dy"), ("total", "d_total")
        incoming = {name: self.tensors[gradient] for name, gradient in ends if gradient in self.tensors}
        results = with_gradients({"out": out} if total is None else {"out": out, "total": total}, leaves, incoming)
        if incoming and results["dresidual"].dtype == results["dx"].dtype:  # one tensor, and checks wipe results
            results["dresidual"] = results["dresidual"].clone()
        return results


class RandomResidualNorm(OfSubject):
    """Some widths are no whole vectors or are beyond a tile, and so take separate steps."""

    spec: Spec

    def draw(self, dice: Dice) -> None:
        width = dice.extent(dice.sized(70, dice.choice((70, 600, 2100, 9000)), dice.choice((2048, 5120, 8192))))
        self.spec = Spec(
            *(dice.dtype, dice.backward, dice.extent(dice.sized(3, 100, 1200))),
            width + -width % 4 if dice.anchor or dice.large else width,
            single=dice.flip(),
            prenorm=dice.flip(0.75),
            centred=dice.flip(),
            weight=dice.choice((*FLOATS, None)),
            bias=dice.choice((*FLOATS, None, None)),
            eps=dice.choice((1e-6, 1e-5, 1e-2)),
        )
        self.take(ResidualNorm.draw(self.trial, vars(self.spec)))

    def alone(self, results: Tensors) -> Pairs:
        rows = slice(row := self.dice.randrange(self.spec.rows), row + 1)
        yield self.run(self.tensors | self.subject.rows(self.tensors, rows)), self.subject.rows(results, rows)
