"""out = f(gate)·value, and its gradients. Without `value` it is f(gate).

silu and both gelus are f(u) = u·s(u), for a step s that rises from 0 to 1. Rows are whole vectors, `pitch` wide.
"""

import triton
import triton.language as tl

from ..runtime.triton_math import LOG2_E, given, narrow, program_id, sigmoid, widen
from .routes import ACTIVATIONS

_GELU, _GELU_TANH = tl.constexpr(ACTIVATIONS.index("gelu")), tl.constexpr(ACTIVATIONS.index("gelu_tanh"))
_RELU, _RELU2 = tl.constexpr(ACTIVATIONS.index("relu")), tl.constexpr(ACTIVATIONS.index("relu2"))
_SIGMOID = tl.constexpr(ACTIVATIONS.index("sigmoid"))

# (1 + tanh(√(2/π)·(u + 0.044715·u³))) / 2 = sigmoid(u·(LINEAR + CUBIC·u²))
_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


@triton.jit
def _activated(u: tl.tensor, activation: tl.tensor) -> tuple:
    """f(u) and f'(u)."""
    if activation == _RELU:
        f, slope = tl.where(u < 0, 0.0, u), tl.where(u <= 0, 0.0, 1.0)
    elif activation == _RELU2:
        positive = tl.where(u < 0, 0.0, u)
        f, slope = positive * positive, 2.0 * positive
    elif activation == _GELU:
        step = 0.5 + 0.5 * tl.erf(u * 0.7071067811865476)
        f, slope = u * step, step + u * 0.3989422804014327 * tl.exp2(u * u * (-0.5 * LOG2_E))
    else:
        step = sigmoid(tl.where(activation == _GELU_TANH, u * (_LINEAR + _CUBIC * u * u), u))
        bell = step * (1.0 - step)
        stretched = tl.where(activation == _GELU_TANH, bell * _LINEAR + bell * u * u * (3.0 * _CUBIC), bell)
        f = tl.where(activation == _SIGMOID, step, u * step)
        slope = tl.where(activation == _SIGMOID, bell, step + u * stretched)
    return f, slope


@triton.jit
def _tile(
    first_program: tl.tensor, rows: tl.tensor, pitch: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    program, across = program_id(first_program), tl.cdiv(pitch, COLUMNS)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, at, (row < rows) & (at < pitch)


@triton.jit
def _read(matrix: tl.tensor, stride: tl.tensor, row: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return widen(tl.load(matrix + row * stride + at, inside, 0.0))


@triton.jit
def activation_forward(
    gate: tl.tensor, gate_row: tl.tensor, value: tl.tensor, value_row: tl.tensor, out: tl.tensor, out_row: tl.tensor,
    rows: tl.tensor, pitch: tl.tensor, activation: tl.tensor, first_program: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, at, inside = _tile(first_program, rows, pitch, ROWS, COLUMNS)
    u, factor = _read(gate, gate_row, row, at, inside), _read(value, value_row, row, at, inside & given(value))
    f, _ = _activated(u, activation)
    tl.store(out + row * out_row + at, narrow(tl.where(given(value), f * factor, f), out.dtype.element_ty), inside)


@triton.jit
def activation_backward(
    gate: tl.tensor, gate_row: tl.tensor, value: tl.tensor, value_row: tl.tensor, dy: tl.tensor, dy_row: tl.tensor,
    d_gate: tl.tensor, d_gate_row: tl.tensor, d_value: tl.tensor, d_value_row: tl.tensor,
    rows: tl.tensor, pitch: tl.tensor, activation: tl.tensor, first_program: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, at, inside = _tile(first_program, rows, pitch, ROWS, COLUMNS)
    u, factor = _read(gate, gate_row, row, at, inside), _read(value, value_row, row, at, inside & given(value))
    upstream = _read(dy, dy_row, row, at, inside)
    f, slope = _activated(u, activation)
    dtype: tl.constexpr = gate.dtype.element_ty
    through = tl.where(given(value), upstream * factor, upstream)
    tl.store(d_gate + row * d_gate_row + at, narrow(through * slope, dtype), inside)
    tl.store(d_value + row * d_value_row + at, narrow(upstream * f, dtype), inside & given(value))
