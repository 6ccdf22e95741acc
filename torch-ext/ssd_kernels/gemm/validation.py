"""Checks the arguments of the public products, before any launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.tensors import FLOAT32_MAX, check_integers, check_tensor, checked_device, is_real
from .call import ACTIVATIONS, RESIDUAL_OPS, Call, Options, Tensors
from .operands import extents
from .routes import OPS

MAX_K = 2**31 - 1024  # kernels count terms in 32 bits, and look a few blocks ahead

_SHAPES = {"nn": "(M, K) and (K, N)", "tn": "(K, M) and (K, N)", "nt": "(M, K) and (N, K)"}


class Form(NamedTuple):
    """How many axes the factors of a public function have, and what it calls them."""

    a_axes: int
    b_axes: int
    a: str = "a"
    b: str = "b"


SINGLE, BATCHED, GROUPED = Form(2, 2), Form(3, 3), Form(2, 3)


def check_devices(form: Form, tensors: Sequence[Any]) -> None:
    a, b, bias, residual, row_counts, out = tensors
    device = checked_device(form.a, a)
    check_tensor(form.b, b, device)
    if bias is not None:
        check_tensor("bias", bias, device)
    if residual is not None:
        check_tensor("residual", residual, device)
    if form.a_axes != form.b_axes:
        check_tensor("row_counts", row_counts, device)
    if out is not None:
        check_tensor("out", out, device)


def checked(form: Form, tensors: Tensors, given: Sequence[Any]) -> Call:
    """Of tensors that share a device. `given` is in the order of `Options`."""
    call = Call(*tensors, checked_options(tensors[0].dtype, tensors[-1] is not None, given))
    _check_agreement(form, call)
    return call


def checked_options(dtype: torch.dtype, has_out: bool, given: Sequence[Any]) -> Options:
    op, precision, alpha, beta, activation, clamp, residual_op, out_dtype = given
    if op not in OPS:
        raise ValueError(f"op is {op!r}, but must be 'nn' (a·b), 'tn' (aᵀ·b) or 'nt' (a·bᵀ)")
    check_precision(precision)
    if dtype is not torch.float32:
        precision = "exact"  # products of half-precision numbers lose nothing
    alpha, beta = _scalar("alpha", alpha), _scalar("beta", beta)
    if beta != 0 and not has_out:
        raise ValueError(f"beta is {beta}, but there is no out to scale; pass out, or leave beta at 0")
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation is {activation!r}, but must be 'relu', 'gelu', 'silu' or None")
    if not (isinstance(residual_op, str) and residual_op in RESIDUAL_OPS):
        raise ValueError(f"residual_op is {residual_op!r}, but must be 'add' or 'mul'")
    if out_dtype is None:
        out_dtype = dtype
    elif out_dtype not in (dtype, torch.float32):
        raise ValueError(f"out_dtype is {out_dtype!r}, but must be torch.float32 or the inputs' dtype, {dtype}")
    limits = None if clamp is None else _limits(clamp)
    return Options(op, precision, alpha, beta, activation, limits, residual_op, out_dtype)


def check_precision(precision: str) -> None:
    if precision not in ("exact", "tf32"):
        raise ValueError(f"precision is {precision!r}, but must be 'exact' or 'tf32'; linear also takes 'fp8'")


def _scalar(name: str, value: float) -> float:
    if not is_real(value):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a Python number")
    if FLOAT32_MAX < abs(value) < math.inf:
        raise ValueError(f"{name} is {value}, which float32 cannot hold")
    return float(value)


def _limits(clamp: Any) -> tuple[float, float]:
    if not isinstance(clamp, (tuple, list)) or len(clamp) != 2:
        raise TypeError(f"clamp is {clamp!r}, but must be a pair, (low, high)")
    low = -math.inf if clamp[0] is None else _scalar("clamp[0]", clamp[0])
    high = math.inf if clamp[1] is None else _scalar("clamp[1]", clamp[1])
    if not low <= high:
        raise ValueError(f"clamp is {clamp!r}, but must have low <= high")
    return low, high


def _check_agreement(form: Form, call: Call) -> None:
    a, b, bias, residual, row_counts, out, (op, *_, out_dtype) = call
    dtype, a_shape, b_shape = a.dtype, a.shape, b.shape
    for name, tensor in ((form.b, b), ("bias", bias)):
        if tensor is not None and tensor.dtype is not dtype:
            raise ValueError(f"{name} is {tensor.dtype}, but must have {form.a}'s dtype, {dtype}")
    for name, shape, axes in ((form.a, a_shape, form.a_axes), (form.b, b_shape, form.b_axes)):
        if len(shape) != axes:
            wanted = "a matrix; flatten any batch axes" if axes == 2 else "3-D, a stack of matrices"
            raise ValueError(f"{name} has shape {tuple(shape)}, but must be {wanted}")
    if row_counts is not None:
        check_groups(row_counts, b_shape[0], op)
    elif form.a_axes == 3 and a_shape[0] != b_shape[0]:
        raise ValueError(f"a has {a_shape[0]} matrices and b has {b_shape[0]}; to share one, use expand")
    k = a_shape[-2 if op == "tn" else -1]
    if b_shape[-1 if op == "nt" else -2] != k:
        raise ValueError(f"a is {tuple(a_shape)} and b is {tuple(b_shape)}, but op={op!r} needs {_SHAPES[op]}")
    if k > MAX_K:
        raise ValueError(f"{form.a} and {form.b} have K = {k}, but K must be at most {MAX_K}")
    if bias is None and residual is None and out is None:
        return

    m, n, _ = extents(a, b, op)
    if bias is not None and bias.shape != (n,) and bias.shape != (*b_shape[:-2], n):
        each = f" or {(b_shape[0], n)}" if form.b_axes == 3 else ""
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but must have shape (N,) = ({n},){each}")
    for name, tensor in (("residual", residual), ("out", out)):
        if tensor is not None and tensor.dtype is not out_dtype:
            wanted = f"a's dtype, {dtype}" if out_dtype is dtype else f"the out_dtype, {out_dtype}"
            advice = "; or pass out_dtype=torch.float32" if tensor.dtype is torch.float32 else ""
            raise ValueError(f"{name} is {tensor.dtype}, but must have {wanted}{advice}")
        if tensor is not None and tensor.shape != (*a_shape[:-2], m, n):
            wanted = f"{'(batch, M, N)' if form.a_axes == 3 else '(M, N)'} = {(*a_shape[:-2], m, n)}"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have shape {wanted}")


def check_groups(row_counts: torch.Tensor, groups: int, op: str) -> None:
    if op == "tn":
        raise ValueError("op is 'tn', but groups are made of a's rows, which needs 'nn' or 'nt'")
    if groups == 0:
        raise ValueError("b has no matrices, but there must be at least one group")
    check_integers("row_counts", row_counts)
    if row_counts.shape != (groups,):
        raise ValueError(f"row_counts has shape {tuple(row_counts.shape)}, but b has {groups} matrices")
