"""The checks of a GEMM route. Each takes the route's `op` and `precision` and shapes as [M, N, K]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from . import replay
from .draws import Draws, upload
from .formats import DTYPES
from .gemm_oracle import Product, classify, exact_twin, reference
from .memory import LARGE_POISON, NAN_POISON, FarApart, Guard
from .trial import Tensors, Trial

Shape = Sequence[int]

_LAYOUTS = ("dense", "aligned", "padded", "offset", "transposed")
_OPTIONS = ("alpha", "beta", "activation", "clamp", "residual_op", "out_dtype")

# alpha, beta, whether `out` is given, whether `bias` is. With beta = 0 a given `out` holds NaN.
_PLAIN = (1.0, 0.0, False, False)
_FULL = (-0.75, 0.3, True, True)
_EPILOGUES = (_PLAIN, _FULL, (1.0, 0.0, True, False), (-1.7, 0.0, False, True), (0.6, 1.0, True, False))


class Gemm:
    """Makes and runs the products of one case."""

    def __init__(self, trial: Trial, op: str, precision: str) -> None:
        self.trial, self.op, self.precision = trial, op, precision
        self.dtype = DTYPES[precision]
        self.remark = ""  # what messages add to the shape

    def draw(self, shape: Shape, epilogue: tuple[float, float, bool, bool] = _PLAIN) -> Product:
        (m, n, k), (alpha, beta, has_out, has_bias) = shape, epilogue
        draws = Draws(f"{m} {n} {k}", self.trial.device)
        a, b = draws.normal((m, k), self.dtype), draws.normal((k, n), self.dtype)
        out = draws.normal((m, n), self.dtype) if has_out else None
        if out is not None and not beta:
            out.fill_(torch.nan)
        return Product(a, b, alpha, beta, out, draws.normal((n,), self.dtype) if has_bias else None)

    def stored(self, product: Product) -> Tensors:
        """The tensors as the call takes them."""
        tensors = {
            "a": product.a.mT.contiguous() if self.op == "tn" else product.a,
            "b": product.b.mT.contiguous() if self.op == "nt" else product.b,
            "out": None if product.out is None else product.out.clone(),
            "bias": product.bias,
            "residual": product.residual,
            "row_counts": product.row_counts,
        }
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def options(self, product: Product) -> dict[str, Any]:
        given = {name: getattr(product, name) for name in _OPTIONS}
        return {**given, "op": self.op, "precision": "tf32" if self.precision == "tf32" else "exact"}

    def call(self, product: Product, tensors: Tensors) -> Tensors:
        name = "grouped_gemm" if "row_counts" in tensors else "batched_gemm" if product.a.ndim == 3 else "gemm"
        with self.trial.forced():
            result = getattr(self.trial.bundle, name)(**tensors, **self.options(product))
        return {"out": tensors.get("out", result)}

    def run(
        self, product: Product, layout: str | None = "dense", poison: int = NAN_POISON, tensors: Tensors | None = None
    ) -> Tensors:
        """One guarded call, which enters the digest."""
        (m, k), n = product.a.shape[-2:], product.b.shape[-1]
        self.trial.subject = f"M={m} N={n} K={k} alpha={product.alpha} beta={product.beta} {layout or 'as given'}"
        self.trial.subject += self.remark
        guard = Guard(self.trial, poison)
        tensors = tensors or self.stored(product)
        placed = {name: guard.place(name, tensor, layout, written=name == "out") for name, tensor in tensors.items()}
        with guard.watching():
            result = self.call(product, placed)
        self.trial.record(result)
        return result

    def judge(self, product: Product, result: Tensors) -> Tensors:
        self.trial.expect_close("out", result["out"], product.result_dtype, *reference(product, self.precision))
        return result

    def verified(self, product: Product, layout: str | None = "dense") -> Tensors:
        return self.judge(product, self.run(product, layout))


def boundaries(trial: Trial, op: str, precision: str, k: int, rows: list[int], columns: list[int]) -> None:
    gemm = Gemm(trial, op, precision)
    for index, (m, n) in enumerate(zip(rows, columns, strict=True)):
        product = gemm.draw((m, n, k), _EPILOGUES[(index + 1) % len(_EPILOGUES)])
        gemm.verified(product, ("aligned", "dense", "padded")[index % 3])


def epilogue(trial: Trial, op: str, precision: str, shape: Shape) -> None:
    gemm = Gemm(trial, op, precision)
    for variant in (*_EPILOGUES, (0.0, -2.5, True, True)):
        gemm.verified(gemm.draw(shape, variant))


def empty_k(trial: Trial, op: str, precision: str, shape: Shape) -> None:
    gemm = Gemm(trial, op, precision)
    for variant in (_PLAIN, (-2.0, 0.0, True, False), _FULL, (1.0, 0.0, False, True)):
        product = gemm.draw(shape, variant)
        null = torch.empty(0, dtype=gemm.dtype, device=trial.device)
        product = replace(product, a=null.view(shape[0], 0), b=null.view(0, shape[1]))
        expected = upload(exact_twin(product), trial.device)
        trial.expect_same("is not the exact epilogue", gemm.run(product), {"out": expected})
    for m, n in ((0, shape[1]), (shape[0], 0)):
        gemm.verified(gemm.draw((m, n, 8), _FULL))


def probe(trial: Trial, op: str, precision: str, shape: Shape) -> None:
    gemm, (m, n, k) = Gemm(trial, op, precision), shape
    for row, column, step in ((m - 1, 1, 2), (0, n - 1, k - 1), (m // 2, n // 3, 0)):
        a, b, expected = (torch.zeros(size, dtype=gemm.dtype) for size in ((m, k), (k, n), (m, n)))
        a[row, step], b[step, column], expected[row, column] = 3, -5, -15
        result = gemm.run(Product(upload(a, trial.device), upload(b, trial.device)))
        what = f"is wrong for the one term a[{row}, {step}]·b[{step}, {column}]"
        trial.expect_none(result["out"] != upload(expected, trial.device), f"out {what}", got=result["out"])


def special_values(trial: Trial, op: str, precision: str, rows: int) -> None:
    gemm = Gemm(trial, op, precision)
    info = torch.finfo(gemm.dtype)
    specials = [-0.0, info.tiny / 4, -info.tiny / 4, info.max, -info.max, torch.inf, -torch.inf, torch.nan, 1.0]
    values = torch.tensor(specials, dtype=gemm.dtype)
    sparse = torch.zeros(len(values), 17, dtype=gemm.dtype)
    sparse[range(len(values)), range(0, 17, 2)] = values
    factors = torch.tensor([1.0, -1.0, 0.5, 2.0, 8.0, 0.0], dtype=gemm.dtype).repeat(17, 1)
    zeros = torch.zeros(17, len(values), dtype=gemm.dtype)
    for product in (
        Product(sparse[:rows], factors),
        Product(factors.T[:rows].contiguous(), sparse.T.contiguous(), alpha=-1.0),
        Product(sparse[:1], zeros, alpha=-1.0, bias=values),
        Product(sparse[:1], zeros, alpha=-1.0, beta=0.5, out=values[None]),
    ):
        expected = upload(reference(product, precision)[0].float().to(gemm.dtype), trial.device)
        tensors = {name: upload(tensor, trial.device) for name, tensor in gemm.stored(product).items()}
        got = gemm.run(product, tensors=tensors)["out"]
        wrong = classify(got) != classify(expected)
        if precision != "fp32":
            wrong &= (got != 0) | (expected != 0)  # matrix units leave the sign of a zero sum open
        trial.expect_none(wrong, "out is in the wrong class", got=got, expected=expected)


def poison(trial: Trial, op: str, precision: str, shapes: list[Shape], layouts: list[str]) -> None:
    gemm = Gemm(trial, op, precision)
    for shape in shapes:
        product = gemm.draw(shape, _FULL)
        for layout in layouts:
            first = gemm.run(product, layout, LARGE_POISON)
            trial.expect_same("depends on what the padding holds", gemm.run(product, layout, NAN_POISON), first)
            gemm.judge(product, first)


def layouts(trial: Trial, op: str, precision: str, shapes: list[Shape]) -> None:
    gemm = Gemm(trial, op, precision)
    for shape in shapes:
        product = gemm.draw(shape, _FULL)
        dense = gemm.verified(product)
        for layout in _LAYOUTS[1:]:
            result = gemm.verified(product, layout)
            if op != "tn":
                trial.expect_same("depends on the layout", result, dense)
        # Every result shares one sum, so the rounding of TF32 operands would not average out. bf16 values have none.
        a, b = (factor[:1].bfloat16().to(factor.dtype).expand_as(factor) for factor in (product.a, product.b))
        gemm.verified(replace(product, a=a, b=b))


def row_invariance(trial: Trial, op: str, precision: str, rows: list[int], n: int, depths: list[int]) -> None:
    gemm = Gemm(trial, op, precision)
    for k in depths:
        product = gemm.draw((max(rows), n, k))
        whole = gemm.run(product)["out"]
        for m in rows[:-1]:
            # The last rows, so that each also moves to another place in its tile.
            part = gemm.run(replace(product, a=product.a[-m:]))
            trial.expect_same(f"differs from the same rows at M={max(rows)}", part, {"out": whole[-m:]})


def agreement(trial: Trial, op: str, precision: str, shapes: list[Shape], peers: list[str]) -> None:
    gemm = Gemm(trial, op, precision)
    for shape, peer in zip(shapes, peers, strict=True):
        product = gemm.draw(shape, _FULL)
        with trial.instead(peer):
            expected = gemm.run(product)
        trial.expect_same(f"differs from that of {peer}", gemm.run(product), expected)


def cpu_twin(trial: Trial, op: str, precision: str, shapes: list[Shape]) -> None:
    gemm = Gemm(trial, op, precision)
    for index, shape in enumerate(shapes):
        product = gemm.draw(shape, (_FULL, _PLAIN)[index % 2])
        expected = upload(exact_twin(product), trial.device)
        trial.expect_same("differs from the CPU twin", gemm.run(product), {"out": expected})


def repeat(trial: Trial, op: str, precision: str, shape: Shape, count: int) -> None:
    gemm = Gemm(trial, op, precision)
    product = gemm.draw(shape, (0.5, 0.0, False, True))
    tensors = gemm.stored(product)
    replay.expect_repeats(trial, lambda: gemm.call(product, tensors), gemm.verified(product), count)


def graph(trial: Trial, op: str, precision: str, shape: Shape) -> None:
    gemm = Gemm(trial, op, precision)
    product = gemm.draw(shape, _FULL)
    replay.expect_graph_replay(trial, lambda: gemm.call(product, gemm.stored(product)))


def model(trial: Trial, op: str, precision: str, shape: Shape) -> None:
    gemm = Gemm(trial, op, precision)
    product = gemm.draw(shape)
    gemm.verified(product)
    tensors = gemm.stored(product)
    replay.measure(trial, lambda: gemm.call(product, tensors))


def far_strides(trial: Trial, op: str, precision: str, shape: Shape) -> None:
    gemm = Gemm(trial, op, precision)
    product, far = gemm.draw(shape, _FULL), FarApart(gemm.dtype, trial.device)
    for name in ("a", "b", "out"):
        tensors = gemm.stored(product)
        tensors.update(far.spread({name: tensors[name]}, axis=0))
        result = gemm.run(product, None, tensors=tensors)
        trial.subject += f", rows of {name} far apart"
        gemm.judge(product, result)
    trial.settle()


def huge(trial: Trial, op: str, precision: str, shape: Shape) -> None:
    gemm = Gemm(trial, op, precision)
    product = gemm.draw(shape)
    with Guard(trial).watching():
        out = gemm.call(product, gemm.stored(product))["out"]
    for start in (0, shape[0] // 2, shape[0] - 512):
        trial.subject = f"M={shape[0]} N={shape[1]} K={shape[2]}, rows from {start}"
        rows = slice(start, start + 512)
        trial.record(gemm.judge(replace(product, a=product.a[rows]), {"out": out[rows]}))
