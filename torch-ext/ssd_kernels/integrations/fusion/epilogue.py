"""Follows a product through a graph, for as long as its steps fit the GEMM's epilogue.

No choice here may depend on the batch, since a step that is folded saves a rounding.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...runtime.torch_compat import example_of, tree_leaves
from .nodes import Declined, arguments_of, is_in_place, kind_of, name_of, tensor_of
from .products import Product, checked_operand, checked_scale, is_bias, multiply

ORDER = "scale", "bias", "activation", "clamp", "residual"


class Chain(NamedTuple):
    """`product` stands for everything up to the node `last`. `stop` says why it goes no further."""

    product: Product
    last: Node
    stop: str


def steps_of(product: Product) -> list[str]:
    """Those of ORDER that it has."""
    values = product.alpha != 1, product.bias, product.activation, product.clamp, product.residual
    return [step for step, value in zip(ORDER, values) if value]


def follow(start: Node, product: Product) -> Chain:
    last = node = start
    passed = {start}
    while True:
        users = [user for user in node.users if kind_of(user) != "size"]
        if not users or (len(users) == 1 and users[0].op == "output"):
            return Chain(product, last, "")
        if any(user.target is multiply for user in users):
            return Chain(product, last, "the result goes into another product")
        if len(users) > 1:
            return Chain(product, last, f"the result has {len(users)} uses")
        (user,) = users
        try:
            extended = _with_step(product, start, node, user)
            if extended is not product:
                _check_delay(product, start, user, passed)
                product, last = extended, user
        except Declined as reason:
            return Chain(product, last, f"{name_of(user)} follows, but {reason}")
        passed.add(node := user)


def _with_step(product: Product, start: Node, node: Node, user: Node) -> Product:
    """The same object if `user` changes no value."""
    kind = kind_of(user)
    if kind not in ("view", "dropout", "relu", "gelu", "silu", "clamp", "add", "mul", "div"):
        raise Declined("the epilogue has no such step")
    given, before, after = arguments_of(user), checked_operand(node), checked_operand(user)
    if given["input"] is not node and (kind not in ("add", "mul") or is_in_place(user)):
        raise Declined("the product is not its first operand")
    if kind == "view" or kind == "dropout":
        if kind == "dropout" and given.get("training", True) and given.get("p", 0.5) != 0:
            raise Declined("it is active")
        if after.dtype != before.dtype:
            raise Declined("it changes the dtype")
        return product
    if after.shape != before.shape:
        raise Declined("it broadcasts the product")
    if kind == "clamp":
        limits = given.get("min"), given.get("max")
        low, high = (bound if limit is None else limit for limit, bound in zip(limits, (-math.inf, math.inf)))
        if isinstance(low, Node) or isinstance(high, Node) or not low <= high:
            raise Declined("its limits are not constants in ascending order")
        return _extended(product, "clamp", clamp=limits)
    if kind in ("relu", "gelu", "silu"):
        if given.get("approximate", "none") != "none":
            raise Declined("the epilogue's gelu is the one by erf")
        return _extended(product, "activation", activation=kind)
    if given.get("alpha", 1) != 1 or given.get("rounding_mode") is not None:
        raise Declined("it has an `alpha` or a `rounding_mode`")
    other = given["other"] if given["input"] is node else given["input"]
    if other is node:
        raise Declined("the product is both of its operands")
    if tensor_of(other) is None:
        if kind == "add":
            raise Declined("the epilogue adds no number")
        alpha = product.alpha * checked_scale(other) if kind == "mul" else product.alpha / checked_scale(other)
        return _extended(product, "scale", alpha=checked_scale(alpha))
    tensor = checked_operand(other)
    if kind == "div" or tensor.device != before.device:
        raise Declined("it divides by a tensor" if kind == "div" else "its other operand is on another device")
    if after.dtype not in (torch.float32, tensor.dtype) and tensor.dtype != product.dtype:
        raise Declined(f"its other operand is {tensor.dtype}, and the result {after.dtype}")
    first = checked_operand(start)
    # What is added to a flattened product has a bias's shape only if the batch is one row.
    is_row = is_bias(tensor, before) and is_bias(tensor, first) and (before.dim() > 1 or first.dim() == 1)
    if kind == "add" and is_row and tensor.dtype == product.dtype and set(steps_of(product)) <= {"scale"}:
        return product._replace(bias=other)
    return _extended(product, "residual", residual=other, residual_op=kind)


def _extended(product: Product, step: str, **fields: Any) -> Product:
    """Only scales can be merged."""
    later = [each for each in steps_of(product) if each != "scale" and ORDER.index(each) >= ORDER.index(step)]
    if later:
        raise Declined(f"the epilogue has no {step} after its {later[-1]}")
    return product._replace(**fields)


def _check_delay(product: Product, start: Node, end: Node, passed: set[Node]) -> None:
    """The fused product runs at `end`. Nothing on the way may change its operands, or a mode such as `no_grad`."""
    operands = [tensor.untyped_storage() for tensor in map(tensor_of, product) if tensor is not None]
    node = start
    while (node := node.next) is not end:
        if node in passed or node.op in ("placeholder", "get_attr") or node.target is multiply:
            continue
        if example_of(node) is None:
            raise Declined(f"{name_of(node)} comes between them, and may have side effects")
        if kind_of(node) is None or is_in_place(node):
            for tensor in tree_leaves([example_of(each) for each in node.all_input_nodes]):
                is_dense = isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided
                if is_dense and any(tensor.untyped_storage() is storage for storage in operands):
                    raise Declined(f"{name_of(node)} comes between them, and may write to an operand of the product")
