"""One call of a row-wise function. In a backward check it is differentiated too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from ..cases import Params
from ..draws import Draws
from ..formats import DTYPES, ROUNDOFF, smallest_subnormal
from ..subject import Subject
from ..trial import Tensors, Tolerance, Trial
from . import oracle

SUMS, SOFTMAXES = ("row_sum", "row_mean"), ("softmax", "log_softmax", "token_logprobs")


@dataclass(frozen=True)
class Spec:
    """`other` is the dtype of a reduction's result, or of the experts' weights. With None there is no such argument."""

    function: str
    dtype: str
    backward: bool
    rows: int
    width: int
    other: str | None = None
    index: str = "int64"
    activation: str = "silu"
    gated: bool = True
    temperature: float = 1.0
    ranks: int = 3
    values: str = "typical"  # "extreme": large values, and masked logits or repeated and negative indices


class Rowwise(Subject[Spec]):
    BATCHED: ClassVar[tuple[str, ...]] = ("x", "value", "tokens", "dy", "out", "dx", "dvalue")

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> Rowwise:
        spec = Spec(**described)
        draws, dtype = Draws(f"{spec.function} {spec.rows} {spec.width}", trial.device), DTYPES[spec.dtype]
        if spec.function == "combine_experts":
            return _Combination(trial, spec, _choices(spec, draws))
        shape, is_extreme = (spec.rows, spec.width), spec.values == "extreme"
        x = draws.normal(shape, torch.float32) * draws.uniform((spec.rows, 1), 0.5, 3)
        if is_extreme:
            x = x * 4 + (torch.linspace(-60, 60, spec.width, device=x.device) if spec.function in SOFTMAXES else 0)
        if is_extreme and spec.function in ("softmax", "token_logprobs"):
            x[::2, : spec.width * 3 // 4] = -math.inf
        tensors = {"x": x.to(dtype)}
        if spec.function == "gated_activation" and spec.gated:
            tensors["value"] = draws.normal(shape, dtype)
        if spec.function == "token_logprobs":
            tokens = (
                draws.uniform(shape[:1], spec.width * 3 // 4 * is_extreme, spec.width).long().clamp(max=spec.width - 1)
            )
            tokens[2::3] = -100
            tensors["tokens"] = tokens.to(getattr(torch, spec.index))
        if spec.backward:
            is_column = spec.function in (*SUMS, "token_logprobs")
            tensors["dy"] = draws.normal(shape[:1] if is_column else shape, _result_dtype(spec))
        return cls(trial, spec, tensors)

    def invoke(self) -> Tensors:
        spec, function = self.spec, getattr(self.trial.bundle, self.spec.function)
        options: Params = {"temperature": spec.temperature} if spec.function in SOFTMAXES else {}
        if spec.function == "gated_activation":
            options["activation"] = spec.activation
        elif spec.other and spec.function not in ("token_logprobs", "combine_experts"):
            options["dtype"] = DTYPES[spec.other]
        first = "outputs" if "outputs" in self.tensors else "x"
        return oracle.differentiated(lambda **given: function(given.pop(first), **given, **options), self.tensors)

    def judge(self, results: Tensors) -> None:
        spec, given = self.spec, {name: t.double() if t.is_floating_point() else t for name, t in self.tensors.items()}
        if spec.function in SOFTMAXES:
            exact, errors = oracle.softmax(given, spec.function, spec.temperature)
        elif spec.function in SUMS:
            exact, errors = oracle.total(given, spec.function == "row_mean")
        else:
            exact, errors = oracle.combination(given) if "rows" in given else oracle.activation(given, spec.activation)
        for name, reference in exact.items():
            dtype = _result_dtype(spec) if name == "out" else self.tensors[name[1:]].dtype
            floor = max(smallest_subnormal(dtype), 2.0**-120)
            bound = errors[name] + ROUNDOFF[dtype] * (reference.abs() + errors[name]) + floor
            self.trial.expect_close(name, results[name], dtype, reference, Tolerance(bound, None))


class _Combination(Rowwise):
    BATCHED = ("weights", "rows", "dy", "out", "dweights")


def _choices(spec: Spec, draws: Draws) -> Tensors:
    count, dtype = spec.rows * spec.ranks, DTYPES[spec.dtype]
    if spec.values == "extreme":
        rows = draws.uniform((count,), -0.2 * count - 1, count).long().clamp(-1, count - 1)
    else:
        rows = draws.uniform((count,), 0, 1).sort(stable=True).indices
    tensors = {"outputs": draws.normal((count, spec.width), dtype)}
    tensors["rows"] = rows.view(spec.rows, spec.ranks).to(getattr(torch, spec.index))
    if spec.other:
        tensors["weights"] = draws.normal((spec.rows, spec.ranks), DTYPES[spec.other])
    if spec.backward:
        tensors["dy"] = draws.normal((spec.rows, spec.width), dtype)
    return tensors


def _result_dtype(spec: Spec) -> torch.dtype:
    if spec.function == "token_logprobs":
        return torch.float32
    return DTYPES[spec.other if spec.other and spec.function in (*SUMS, *SOFTMAXES) else spec.dtype]
