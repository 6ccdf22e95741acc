"""Finds the factors of a product in a graph, and computes it with its epilogue."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...gemm.api import batched_gemm, gemm
from ...runtime.device import require_gpu
from ...runtime.tensors import DTYPE_NAMES, FLOAT32_MAX
from ...runtime.torch_compat import is_plain_example, unsafe_view
from .nodes import Declined, arguments_of, kind_of, name_of, tensor_of


class Product(NamedTuple):
    """The arguments of `multiply`, with nodes for its tensors."""

    a: Node
    b: Node
    op: str
    dtype: torch.dtype
    precision: str
    alpha: float = 1.0
    bias: Node | None = None
    activation: str | None = None
    clamp: tuple[float | None, float | None] | None = None
    residual: Node | None = None
    residual_op: str = "add"


def multiply(
    like: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    op: str,
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    **options: Any,
) -> torch.Tensor:
    """What a fused node calls. `like` is the result that it replaces, whose values nothing then reads or computes.

    `a` is never passed as a transpose, since only "nn" and "nt" keep a row's bits.
    """
    if op == "nn" and b.stride(-2) == 1 != b.stride(-1):
        b, op = b.mT, "nt"
    a, b, bias = a.to(dtype), b.to(dtype), None if bias is None else bias.to(dtype)
    if b.dim() == 2:
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    else:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (each.expand(*batch, -1, -1).reshape(math.prod(batch), *each.shape[-2:]) for each in (a, b))
    if residual is not None:
        columns = b.shape[-2 if op == "nt" else -1]
        residual = residual.to(like.dtype).expand(like.shape).reshape(*a.shape[:-1], columns)
    function = gemm if b.dim() == 2 else batched_gemm
    wider = None if like.dtype == dtype else like.dtype
    out: torch.Tensor = unsafe_view(
        function(a, b, op=op, bias=bias, residual=residual, out_dtype=wider, **options), like.shape
    )
    return out if like.is_contiguous() else out.new_empty_strided(like.shape, like.stride()).copy_(out)


def checked_operand(argument: Any) -> torch.Tensor:
    tensor = tensor_of(argument)
    if tensor is None or not is_plain_example(tensor):
        raise Declined("an operand is sparse, nested or of a subclass of Tensor")
    if tensor.dtype not in DTYPE_NAMES:
        raise Declined(f"an operand is {tensor.dtype}, and the GEMM takes float32, bfloat16 and float16")
    return tensor


def checked_scale(value: Any) -> float:
    if not isinstance(value, (int, float)):
        raise Declined("the factor is no constant of the graph")
    if not 1 / FLOAT32_MAX <= abs(value) <= FLOAT32_MAX:
        raise Declined(f"the factor {value} is zero or beyond float32's range")
    return float(value)


def is_bias(tensor: torch.Tensor, product: torch.Tensor) -> bool:
    """A single row is none, since it would be told from a residual only by the batch."""
    return tensor.dim() == 1 and product.dim() > 0 and bool(tensor.shape[0] == product.shape[-1])


def why_complete(node: Node) -> str:
    """Why it is a product of this package's that takes no further step. That is empty for any other."""
    kind = kind_of(node)
    if kind != "gemm":
        reasons = {"fp8": "an FP8 product has only the epilogue that it is given", "into": "it writes to `out`"}
        return reasons.get(str(kind), "")
    given, (a, result) = arguments_of(node), map(checked_operand, (node.args[0], node))
    own = [name for name in ("residual", "row_counts", "activation", "clamp") if given[name] is not None]
    own += ['op="tn"'] * (given["op"] == "tn") + ["out_dtype"] * (result.dtype != a.dtype)
    return f"a product with `{own[0]}` has only the epilogue that it is given" if own else ""


def product_at(node: Node, precision: str) -> Product:
    kind, given = kind_of(node), arguments_of(node)
    if kind == "other product":
        raise Declined(f"{name_of(node)} is not served; write it with matmul")
    result = checked_operand(node)
    if kind == "gemm":
        fields = "a", "b", "op", "precision", "alpha", "bias"
        return Product(dtype=result.dtype, **{name: given[name] for name in fields})
    if kind == "addmm":
        if given.get("beta", 1) != 1:
            raise Declined("its beta is not 1")
        product = Product(
            given["mat1"], given["mat2"], "nn", result.dtype, precision, checked_scale(given.get("alpha", 1))
        )
    else:
        b = given[{"linear": "weight", "matmul": "other"}.get(str(kind), "mat2")]
        product = Product(given["input"], b, "nt" if kind == "linear" else "nn", result.dtype, precision)
    left, right = checked_operand(product.a), checked_operand(product.b)
    if right.dim() < 2 or (right.dim() > 2 and left.dim() < 2):
        raise Declined("it multiplies a vector by several matrices, or a matrix by a vector")
    if "out_dtype" in given or len(node.args) > (3 if kind in ("linear", "addmm") else 2):
        raise Declined("it has an `out_dtype`")
    try:
        require_gpu("an operand", left)
    except ValueError as refusal:
        raise Declined(str(refusal)) from None
    addend = given["input"] if kind == "addmm" else given.get("bias")
    if addend is None:
        return product
    return (
        product._replace(bias=addend) if is_bias(checked_operand(addend), result) else product._replace(residual=addend)
    )
