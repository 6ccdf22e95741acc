"""One call of `quantize`, and one of `linear` in FP8 with its gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ..cases import Params
from ..draws import Draws
from ..formats import DTYPES, ROUNDOFF, smallest_subnormal
from ..gemm.oracle import Product
from ..subject import Subject, pick, with_gradients
from ..trial import Tensors, Tolerance, Trial
from . import oracle


@dataclass(frozen=True)
class Spec:
    dtype: str
    rows: int
    columns: int
    block: str = "lines"
    format: str = "e4m3"
    matrices: int | None = None
    transposed: bool = False  # x is held as its transpose
    # Or "ties" between all codes, "special": zeros, Inf, NaN and both ends of the range, or "maxima": every bf16.
    values: str = "typical"


def _values(spec: Spec, device: torch.device) -> torch.Tensor:
    shape, draws = (*filter(None, [spec.matrices]), spec.rows, spec.columns), Draws(str(spec), device)
    x = draws.normal(shape, torch.float32) * draws.uniform(shape, 0, 1) ** 8 * draws.uniform((spec.rows, 1), 0.1, 50)
    if spec.values == "ties":
        sizes = oracle.table(spec.format, device)[:0x7F]
        sizes = sizes[: 0x7F if spec.format == "e4m3" else 0x7C].float()
        choices = torch.cat((sizes, (sizes[1:] + sizes[:-1]) / 2))
        x = choices[draws.uniform(shape, 0, len(choices) - 0.01).long()].copysign(x)
        x[..., ::32] = sizes[-1]  # so every scale is 1
    if spec.values == "maxima":
        largest = (torch.arange(spec.rows, dtype=torch.int32, device=device) << 16).view(torch.float32)
        x = largest[:, None] * draws.uniform(shape, -1, 1)
        x[:, 0] = largest
    if spec.values == "special":
        limits = torch.finfo(DTYPES[spec.dtype])
        x[..., :128, :128] *= 0
        x[..., 1::7, :] *= limits.tiny
        x[..., 2, -1], x[..., -2, 0], x[..., -1, -1] = limits.max, torch.nan, -torch.inf
    return x.to(DTYPES[spec.dtype])


class Quantized(Subject[Spec]):
    BATCHED: ClassVar[tuple[str, ...]] = ("x", "out", "scales")

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> Quantized:
        spec = Spec(**described)
        x = _values(spec, trial.device)
        return cls(trial, spec, {"x": x.mT.contiguous() if spec.transposed else x})

    @property
    def x(self) -> torch.Tensor:
        return self.tensors["x"].mT if self.spec.transposed else self.tensors["x"]

    def invoke(self) -> Tensors:
        """The results are widened, which loses nothing, since torch has few operators for FP8."""
        sides = oracle.BLOCKS[self.spec.block]
        block, dtype = sides if sides[1] else self.spec.block, oracle.FORMATS[self.spec.format]
        values, scales = self.trial.bundle.quantize(self.x, block, dtype=dtype)
        assert (values.dtype, scales.dtype) == (dtype, torch.float8_e8m0fnu if sides[1] == 32 else torch.float32)
        return {"out": values.float(), "scales": scales.float().contiguous()}

    def judge(self, results: Tensors) -> None:
        x = self.trial.for_oracle({"x": self.x})["x"]
        codes, scales = oracle.quantized(x, self.spec.block, self.spec.format)
        exact = {"out": oracle.table(self.spec.format, x.device)[codes.long()].float(), "scales": scales}
        got, exact = (
            {name: tensor.nan_to_num(-1e9, torch.inf, -torch.inf) for name, tensor in each.items()}
            for each in (self.trial.for_oracle(results), exact)
        )
        self.trial.expect_same("is not correctly rounded", got, exact)


@dataclass(frozen=True)
class LinearSpec:
    dtype: str
    sums: str  # as `oracle.reference` takes it
    m: int
    k: int
    n: int
    bias: bool


class Linear(Subject[LinearSpec]):
    BATCHED: ClassVar[tuple[str, ...]] = ("x", "dy", "out", "dx")

    @classmethod
    def draw(cls, trial: Trial, described: Params) -> Linear:
        spec = LinearSpec(**described)
        shapes: dict[str, Any] = {"x": (spec.m, spec.k), "weight": (spec.n, spec.k), "dy": (spec.m, spec.n)}
        draws, shapes = Draws(str(spec), trial.device), shapes | ({"bias": (spec.n,)} if spec.bias else {})
        return cls(trial, spec, {name: draws.normal(shape, DTYPES[spec.dtype]) for name, shape in shapes.items()})

    def invoke(self) -> Tensors:
        leaves = {name: t.detach().requires_grad_() for name, t in pick(self.tensors, ("x", "weight", "bias")).items()}
        out = self.trial.bundle.linear(**leaves, precision="fp8")
        return with_gradients({"out": out}, leaves, {"out": self.tensors["dy"].contiguous()})

    def judge(self, results: Tensors) -> None:
        dtype, (x, weight, dy) = DTYPES[self.spec.dtype], (self.tensors[name] for name in ("x", "weight", "dy"))
        for name, left, right, block in (
            ("out", x, weight, "squares"),
            ("dx", dy, weight.T, "squares"),
            ("dweight", dy.T, x.T, "lines"),
        ):
            a, b = (oracle.dequantized(*oracle.quantized(*each), each[1]) for each in ((left, "lines"), (right, block)))
            product = Product(a, b, bias=self.tensors.get("bias") if name == "out" else None, out_dtype=dtype)
            self.trial.expect_close(name, results[name], dtype, *oracle.reference(product, self.spec.sums))
        if self.spec.bias:
            exact, error = dy.double().sum(0), dy.double().abs().sum(0) * len(dy) * 2.0**-24
            bound = error + (exact.abs() + error) * ROUNDOFF[dtype] + smallest_subnormal(dtype)
            self.trial.expect_close("dbias", results["dbias"], dtype, exact, Tolerance(bound, None))
