"""Refuses a bad call of a residual norm before anything is launched. norm/validation.py checks x, weight and bias."""

from __future__ import annotations

import math

import torch

from ..runtime.tensors import check_floats, check_shape, is_real


def check_residual(x: torch.Tensor, residual: torch.Tensor) -> None:
    check_floats(x.device, {"residual": residual}, {})
    check_shape("residual", residual, "that of x", x.shape)


def check_extras(
    x: torch.Tensor,
    x1: torch.Tensor | None,
    weight1: torch.Tensor | None,
    bias1: torch.Tensor | None,
    rowscale: torch.Tensor | None,
) -> None:
    check_floats(x.device, {}, {"x1": x1, "weight1": weight1, "bias1": bias1, "rowscale": rowscale})
    if x1 is not None:
        check_shape("x1", x1, "that of x", x.shape)
    for name, parameter in (("weight1", weight1), ("bias1", bias1)):
        if parameter is not None:
            check_shape(name, parameter, "(width,)", x.shape[-1:])
    if bias1 is not None and weight1 is None:
        raise ValueError("bias1 is given without weight1, which is what asks for a second output")
    if rowscale is not None:
        if x1 is not None:
            raise ValueError("rowscale is given together with x1; scale x yourself")
        check_shape("rowscale", rowscale, "one number for each row of x", x.shape[:-1], (math.prod(x.shape[:-1]),))


def checked_chance(dropout_p: float) -> float:
    if not is_real(dropout_p) or not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p!r}, but must be a number from 0 to below 1")
    return float(dropout_p)
