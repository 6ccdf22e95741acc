"""Reads the nodes of a graph that torch.compile has captured, whichever way the model spelled them."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from ...fp8 import op as fp8
from ...gemm.op import gemm, gemm_into
from ...runtime.torch_compat import example_of, unsafe_view

# What else multiplies matrices, by its name without outer underscores. The first five stand for `torch.ops.aten`'s.
_OTHER_PRODUCTS = {
    *("linear", "matmul", "mm", "bmm", "addmm", "rmatmul", "einsum", "tensordot", "baddbmm", "addbmm", "bilinear"),
    *("mv", "addmv", "inner", "dot", "vdot", "linalg_vecdot", "linalg_multi_dot", "chain_matmul"),
    *("matrix_power", "linalg_matrix_power", "scaled_mm", "grouped_mm", "scaled_grouped_mm", "int_mm"),
    *("multi_head_attention_forward", "native_multi_head_attention", "transformer_encoder_layer_fwd"),
    *(name + end for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for end in ("", "_cell")),
}
_AT = operator.matmul, operator.imatmul  # a tensor's `@=` makes a new one
_INTO = gemm_into.operator, fp8.multiply_into.operator
_NUMPY_NAMES = {"x": "input", "a": "input", "x1": "input", "x2": "other"}  # which torch's functions take too
# For each kind of node: its parameters, and then the functions and the tensors' methods that spell it.
_SPELLINGS: dict[str, tuple[Any, ...]] = {
    "linear": ("input weight bias", functional.linear),
    "matmul": ("input other", *_AT, torch.matmul, torch.linalg.matmul, "matmul", "__matmul__"),
    "mm": ("input mat2", torch.mm, torch.bmm, "mm", "bmm"),
    "addmm": ("input mat1 mat2", torch.addmm, "addmm"),
    "gemm": (" ".join(each.split()[1] for each in gemm.signature.parameters.split(", ")), gemm.operator),
    "fp8": ("", fp8.multiply.operator, fp8.project.operator),
    "into": ("", *_INTO),
    "other product": ("",),
    "add": ("input other", operator.add, operator.iadd, torch.add, "add", "add_"),
    "mul": ("input other", operator.mul, operator.imul, torch.mul, "mul", "mul_"),
    "div": ("input other", operator.truediv, operator.itruediv, torch.div, "div", "div_"),
    "relu": ("input inplace", functional.relu, torch.relu, torch.relu_, "relu", "relu_"),
    "gelu": ("input approximate", functional.gelu),
    "silu": ("input inplace", functional.silu),
    "clamp": ("input min max", torch.clamp, torch.clip, "clamp", "clamp_", "clip"),
    "dropout": ("input p training inplace", functional.dropout),
    "view": (
        "input",
        torch.reshape,
        torch.flatten,
        unsafe_view,
        "view",
        "reshape",
        "flatten",
        "unflatten",
        "contiguous",
    ),
    "size": ("input", "size", "stride", "numel", "dim"),
}
_KINDS = {target: kind for kind, (_, *targets) in _SPELLINGS.items() for target in targets}
_IN_PLACE = operator.iadd, operator.imul, operator.itruediv, *_INTO
PRODUCTS = "linear", "matmul", "mm", "addmm", "gemm", "fp8", "into", "other product"


class Declined(Exception):
    """Says why a node is left as it is."""


def kind_of(node: Node) -> str | None:
    if node.op not in ("call_function", "call_method"):
        return None
    return _KINDS.get(node.target) or ("other product" if name_of(node).strip("_") in _OTHER_PRODUCTS else None)


def name_of(node: Node) -> str:
    """Without an operator's overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def arguments_of(node: Node) -> dict[str, Any]:
    if "out" in node.kwargs:
        raise Declined("it writes to `out`")
    names = _SPELLINGS[str(kind_of(node))][0].split()
    named = {name if name in names else _NUMPY_NAMES.get(name, name): value for name, value in node.kwargs.items()}
    return {**dict(zip(names, node.args)), **named}


def is_in_place(node: Node) -> bool:
    """Of a node whose kind is known."""
    if "out" in node.kwargs or node.target in _IN_PLACE or re.search("[a-z]_$", name_of(node)):
        return True
    return bool(arguments_of(node).get("inplace"))


def tensor_of(argument: Any) -> torch.Tensor | None:
    """The tensor without values that stands for an argument, if that is one."""
    example = example_of(argument) if isinstance(argument, Node) else None
    return example if isinstance(example, torch.Tensor) else None


def place_of(node: Node) -> str:
    """The innermost line of the model's source that is not torch's or this package's."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    libraries = torch.__path__[0], __file__.rpartition("integrations")[0]
    path, line = next((frame for frame in reversed(frames) if not frame[0].startswith(libraries)), ("", ""))
    return f"{path.rpartition('/')[2]}:{line}" if path else ""
