"""One call of `scaled_gemm` or `grouped_scaled_gemm`, and the checks that only they have."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from ..cases import Params
from ..draws import Draws, integers
from ..formats import DTYPES
from ..gemm.oracle import Product
from ..subject import Subject, pick
from ..trial import Tensors, Trial
from . import oracle


@dataclass(frozen=True)
class Spec:
    dtype: str
    sums: str  # as `oracle.reference` takes it
    m: int
    k: int
    n: int
    a_block: str = "lines"
    b_block: str = "squares"
    a_format: str = "e4m3"
    b_format: str = "e4m3"
    counts: Sequence[int] | None = None  # of the groups' rows
    bias: int = 0  # its axes
    alpha: float = 1.0
    beta: float | None = None  # None is a call without `out`
    activation: str | None = None
    clamp: Sequence[float] | None = None
    residual_op: str | None = None
    column_major: bool = False  # the scales are passed so
    whole_numbers: bool = False  # values from 0 to 3, and scales of 1, 2 or 4


class Scaled(Subject[Spec]):
    """FP8 values and MX scales are held as bytes, on which torch has every operator."""

    BATCHED: ClassVar[tuple[str, ...]] = ("a", "a_scale", "residual", "out")

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> Scaled:
        spec = Spec(**described)
        draws, dtype, tensors = Draws(f"{spec.m} {spec.k} {spec.n}", trial.device), DTYPES[spec.dtype], {}
        stack = () if spec.counts is None else (len(spec.counts),)
        for name, shape in (("a", (spec.m, spec.k)), ("b", (*stack, spec.n, spec.k))):
            block, form = getattr(spec, f"{name}_block"), getattr(spec, f"{name}_format")
            if spec.whole_numbers:
                values = draws.uniform(shape, 0, 3.9).floor()
                scales = 1 << draws.uniform(oracle.scale_shape(shape, block), 0, 2.9).int()
            else:
                values = draws.normal(shape, torch.float32) * 64
                scales = draws.uniform(oracle.scale_shape(shape, block), 0.5, 4) / 256
            exponents = (scales.float().view(torch.int32) >> 23).to(torch.uint8)
            tensors[name] = values.to(oracle.FORMATS[form]).view(torch.uint8)
            tensors[f"{name}_scale"] = exponents if block == "mx" else scales.float()
        if spec.counts is not None:
            tensors["row_counts"] = integers(spec.counts, "int64" if spec.m % 2 else "int32", trial.device)
        if spec.bias:
            tensors["bias"] = draws.normal((*stack, spec.n)[-spec.bias :], dtype)
        for name, is_given in (("residual", spec.residual_op is not None), ("out", spec.beta is not None)):
            if is_given:
                tensors[name] = draws.normal((spec.m, spec.n), dtype)
        return cls(trial, spec, tensors)

    @property
    def written(self) -> tuple[str, ...]:
        return () if self.spec.beta is None else ("out",)

    def rows(self, tensors: Tensors, index: Any) -> Tensors:
        shares_scale = self.spec.a_block == "tensor"
        return pick(tensors, (name for name in self.BATCHED if not (shares_scale and name == "a_scale")), index)

    def _options(self) -> Params:
        spec = self.spec
        return {
            **{"alpha": spec.alpha, "beta": spec.beta or 0.0, "activation": spec.activation},
            **{"clamp": spec.clamp and tuple(spec.clamp), "residual_op": spec.residual_op or "add"},
            "out_dtype": DTYPES[spec.dtype],
        }

    def invoke(self) -> Tensors:
        spec, given, bundle = self.spec, dict(self.tensors), self.trial.bundle
        for name, form in (("a", spec.a_format), ("b", spec.b_format)):
            given[name] = given[name].view(oracle.FORMATS[form])
            if spec.column_major:
                given[f"{name}_scale"] = given[f"{name}_scale"].mT.contiguous().mT
            if given[f"{name}_scale"].dtype == torch.uint8:
                given[f"{name}_scale"] = given[f"{name}_scale"].view(torch.float8_e8m0fnu)
        function = bundle.scaled_gemm if spec.counts is None else bundle.grouped_scaled_gemm
        return {"out": function(**given, **self._options())}

    def groups(self) -> list[slice]:
        """The rows of each."""
        counts = (max(count, 0) for count in (self.spec.counts or [0])[:-1])
        edges = [0, *(min(end, self.spec.m) for end in itertools.accumulate(counts)), self.spec.m]
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        spec, given = self.spec, self.trial.for_oracle(self.tensors)
        return (
            oracle.dequantized(given["a"], given["a_scale"], spec.a_block, spec.a_format),
            oracle.dequantized(given["b"], given["b_scale"], spec.b_block, spec.b_format),
        )

    def judge(self, results: Tensors) -> None:
        spec, given, (a, b) = self.spec, self.trial.for_oracle(self.tensors), self.operands()
        for group, rows in enumerate(self.groups()):
            terms: Params = pick(given, ("residual", "out"), rows) | pick(
                given, ["bias"], group if spec.bias == 2 else ...
            )
            product = Product(a[:, rows], b if spec.counts is None else b[:, group], **terms, **self._options())
            got = self.trial.for_oracle(results)["out"][rows]
            self.trial.expect_close("out", got, DTYPES[spec.dtype], *oracle.reference(product, spec.sums))


def promotion(trial: Trial, call: Scaled) -> None:
    """A long sum of small whole numbers is exact, which it would not be in the 14 bits of Hopper's FP8 sums."""
    (a, _), (b, _) = call.operands()
    exact = (a @ b.mT).to(DTYPES[call.spec.dtype])
    trial.expect_same("is not the exact sum", trial.for_oracle(call.run()), {"out": exact})


def codes(trial: Trial, call: Scaled) -> None:
    """Each of the 256 codes is read as its format defines it, and a NaN reaches its own row or column alone."""
    spec, every = call.spec, torch.arange(256, device=trial.device)
    lone = torch.zeros(256, spec.k, dtype=torch.uint8, device=trial.device)
    lone[every, every % spec.k] = every.to(torch.uint8)
    for name, other in ("ab", "ba"):
        form, other_form = getattr(spec, f"{name}_format"), getattr(spec, f"{other}_format")
        ones = oracle.encoded(torch.ones(8, spec.k, device=trial.device), other_form)
        operands = {name: lone, other: ones}
        for each in "ab":
            shape = oracle.scale_shape(operands[each].shape, getattr(spec, f"{each}_block"))
            operands[f"{each}_scale"] = torch.ones(shape, device=trial.device)
        got = call.changed(**operands).guarded()["out"].double()
        got, exact = got if name == "a" else got.T, oracle.table(form, trial.device)[:, None].expand(-1, 8)
        wrong = (got != exact) & ~(got.isnan() & exact.isnan())
        trial.expect_none(wrong, f"a code of {name} is misread", got=got, expected=exact)


def groups(trial: Trial, call: Scaled) -> None:
    """Each group has the bits of a call of its own, and wrong row counts are clamped."""
    spec, whole = call.spec, call.verified()
    for group, rows in enumerate(call.groups()):
        own = call.rows(call.tensors, rows) | pick(call.tensors, ("b", "b_scale", *["bias"] * (spec.bias == 2)), group)
        tensors = {name: tensor for name, tensor in (call.tensors | own).items() if name != "row_counts"}
        alone = Scaled(trial, replace(spec, counts=None), tensors).guarded()
        trial.expect_same(f"differs from group {group} alone", call.rows(whole, rows), alone)
