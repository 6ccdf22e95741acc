"""The gradients of b and bias in one call of `grouped_gemm`, and random such calls."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch

from ..cases import Params
from ..draws import Draws, integers
from ..formats import DTYPES, ROUNDOFF, smallest_subnormal
from ..public.call import Dice, OfSubject, Pairs
from ..subject import Subject, with_gradients
from ..trial import Tensors, Tolerance, Trial


@dataclass(frozen=True)
class Spec:
    dtype: str
    counts: list[int]
    rows: int
    k: int
    n: int
    op: str = "nt"
    bias: bool = True
    alpha: float = 1.0
    index: str = "int64"

    def groups(self) -> list[slice]:
        ends = [min(end, self.rows) for end in itertools.accumulate(max(count, 0) for count in self.counts[:-1])]
        return [slice(start, end) for start, end in itertools.pairwise([0, *ends, self.rows])]


class Groups(Subject[Spec]):
    BATCHED = ("a", "dy")

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> Groups:
        spec = Spec(**described)
        draws, groups = Draws(f"{spec.rows} {spec.k} {spec.n}", trial.device), len(spec.counts)
        shapes = {"a": (spec.rows, spec.k), "b": (groups, *((spec.k, spec.n)[:: 1 if spec.op == "nn" else -1]))}
        shapes |= {"dy": (spec.rows, spec.n), **({"bias": (groups, spec.n)} if spec.bias else {})}
        tensors = {name: draws.normal(shape, DTYPES[spec.dtype]) for name, shape in shapes.items()}
        return cls(trial, spec, {**tensors, "row_counts": integers(spec.counts, spec.index, trial.device)})

    def invoke(self) -> Tensors:
        given, options = self.tensors, {"op": self.spec.op, "alpha": self.spec.alpha}
        leaves: Tensors = {name: given[name].detach().requires_grad_() for name in ("b", "bias") if name in given}
        out = self.trial.bundle.grouped_gemm(given["a"], row_counts=given["row_counts"], **leaves, **options)
        results = with_gradients({"out": out}, leaves, {"out": given["dy"]})
        return {name: tensor for name, tensor in results.items() if name != "out"}

    def judge(self, results: Tensors) -> None:
        """By the product's own bound: 2(K + 2)·2⁻²⁴ times the formula on absolute values, and the last rounding."""
        spec, a, dy = self.spec, self.tensors["a"].double(), self.tensors["dy"].double()

        def gradients(a: torch.Tensor, dy: torch.Tensor, alpha: float) -> Tensors:
            db = alpha * torch.stack([a[rows].T @ dy[rows] for rows in spec.groups()])
            return {
                "db": db if spec.op == "nn" else db.mT,
                "dbias": torch.stack([dy[rows].sum(0) for rows in spec.groups()]),
            }

        exact, sizes, dtype = (
            gradients(a, dy, spec.alpha),
            gradients(a.abs(), dy.abs(), abs(spec.alpha)),
            DTYPES[spec.dtype],
        )
        terms = max(rows.stop - rows.start for rows in spec.groups())
        for name in ("db", "dbias")[: 1 + spec.bias]:
            error = 2 * (terms + 2) * 2.0**-24 * sizes[name]
            bound = error + ROUNDOFF[dtype] * (exact[name].abs() + error) + smallest_subnormal(dtype)
            self.trial.expect_close(name, results[name], dtype, exact[name], Tolerance(bound, None))

    def only(self, group: int) -> Tensors:
        """The tensors of a call with that group alone."""
        single = {name: tensor[group : group + 1] for name, tensor in self.tensors.items()}
        return single | self.rows(self.tensors, self.spec.groups()[group])


class RandomGroups(OfSubject):
    spec: Spec
    subject: Groups

    def draw(self, dice: Dice) -> None:
        rows, most = dice.extent(dice.sized(40, 500, 4000)), dice.sized(20, 300, 1200)
        counts = [
            end - start for start, end in itertools.pairwise(dice.offsets(rows, dice.randint(1, dice.sized(3, 9, 9))))
        ]
        self.spec = Spec(
            *(dice.dtype, counts, rows, dice.extent(most), dice.extent(most)),
            *(dice.choice(("nn", "nt")), dice.flip(), dice.choice((1.0, -0.5)), dice.index()),
        )
        self.take(Groups.draw(self.trial, vars(self.spec)))

    def alone(self, results: Tensors) -> Pairs:
        group = self.dice.choice([group for group, count in enumerate(self.spec.counts) if count])
        yield self.run(self.subject.only(group)), {name: tensor[group : group + 1] for name, tensor in results.items()}
