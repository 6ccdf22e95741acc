"""The public row-wise functions."""

from __future__ import annotations

import torch

from ..runtime import tensors
from ..runtime.tensors import check_floats, check_integers, check_rank, check_shape, checked_device
from . import op
from .call import Activation, Combination, Reduction
from .routes import ACTIVATIONS

MAX_WIDTH = 2**30
MAX_USES = 2**31 - 2  # of `combine_experts`' rows, and of its outputs


def gated_activation(gate: torch.Tensor, value: torch.Tensor | None = None, activation: str = "silu") -> torch.Tensor:
    """activation(gate)·value, in float32 and rounded once. Without `value` it is activation(gate).

    Args:
        gate, value: (..., width), of one shape and dtype. The halves of one projection are read in place.
        activation: "silu", "gelu" (by erf), "gelu_tanh", "relu", "relu2" (its square) or "sigmoid".
    """
    check_floats(_checked_rows("gate", gate), required={}, optional={"value": value})
    if value is not None:
        check_shape("value", value, "gate's", gate.shape)
        if value.dtype != gate.dtype:
            raise ValueError(f"value is {value.dtype}, but must have gate's dtype, {gate.dtype}")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but must be one of {', '.join(ACTIVATIONS)}")
    return op.activate(Activation(gate, value, activation))


def row_sum(x: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The sum over the last axis of x, added in float32 and rounded once to `dtype`, by default x's."""
    return _reduce(x, "sum", 1.0, dtype)


def row_mean(x: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """As `row_sum`, but the mean."""
    return _reduce(x, "mean", 1.0, dtype)


def softmax(x: torch.Tensor, *, temperature: float = 1.0, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The softmax of x / temperature over the last axis, in float32 and rounded once to `dtype`, by default x's."""
    return _reduce(x, "softmax", temperature, dtype)


def log_softmax(x: torch.Tensor, *, temperature: float = 1.0, dtype: torch.dtype | None = None) -> torch.Tensor:
    """As `softmax`, but its logarithm. In float32 it has the bits of `token_logprobs`."""
    return _reduce(x, "log_softmax", temperature, dtype)


def token_logprobs(logits: torch.Tensor, tokens: torch.Tensor, *, temperature: float = 1.0) -> torch.Tensor:
    """The float32 log-probability of each token under softmax(logits / temperature), with no copy of the logits.

    Args:
        logits: (..., vocabulary). Half-precision logits and a float32 copy of them give the same bits.
        tokens: (...), int32 or int64. A negative one, such as -100, gives 0 and no gradient, and one too large NaN.
    """
    check_integers("tokens", tokens, _checked_rows("logits", logits))
    check_shape("tokens", tokens, "that of logits without its last axis", logits.shape[:-1])
    if logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, but its vocabulary must not be empty")
    return op.reduce(Reduction(logits, tokens, "token_logprobs", _checked_temperature(temperature), torch.float32))


def combine_experts(outputs: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """out[t] = Σ_j weights[t, j]·outputs[rows[t, j]], added in float32 in order of j, and rounded once.

    Args:
        outputs: (count, width), such as `grouped_gemm` gives for tokens that were sorted by expert.
        rows: (..., ranks), int32 or int64: where each of a token's experts left its output. A negative one is
            skipped, and one past the end gives NaN.
        weights: of rows' shape, in any float dtype. The default is 1.

    Returns:
        (..., width), in outputs' dtype.
    """
    device = _checked_rows("outputs", outputs)
    check_rank("outputs", outputs, 2, "(count, width)")
    check_integers("rows", rows, device)
    check_floats(device, required={}, optional={"weights": weights})
    if not rows.dim():
        raise ValueError("rows has no axes, but must be (..., ranks)")
    if weights is not None:
        check_shape("weights", weights, "that of rows", rows.shape)
    for name, count in (("outputs", outputs.shape[0]), ("rows", rows.numel())):
        if count > MAX_USES:
            raise ValueError(f"{name} has {count} entries, but may have at most {MAX_USES}; split the call")
    return op.combine(Combination(outputs, rows, weights))


def _reduce(x: torch.Tensor, kind: str, temperature: float, dtype: torch.dtype | None) -> torch.Tensor:
    _checked_rows("x", x)
    if dtype is not None:
        tensors.check_dtype("dtype", dtype)
    return op.reduce(Reduction(x, None, kind, _checked_temperature(temperature), dtype or x.dtype))


def _checked_rows(name: str, tensor: torch.Tensor) -> torch.device:
    device = checked_device(name, tensor)
    if not tensor.dim() or tensor.shape[-1] > MAX_WIDTH:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be (..., width), at most {MAX_WIDTH} wide")
    return device


def _checked_temperature(temperature: float) -> float:
    if not tensors.is_real(temperature) or not 1e-30 <= temperature <= 1e30:
        raise ValueError(f"temperature is {temperature!r}, but must be a number from 1e-30 to 1e30")
    return float(temperature)
