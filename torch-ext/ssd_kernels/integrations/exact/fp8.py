"""The FP8 projections of an exact model. A row's bits ignore its batch on a CPU too.

A module either has plain weights, which precision="fp8" quantises, or is transformers' own for an FP8 checkpoint. That
holds each weight's scales beside it, and both are frozen, as they are in transformers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from ...fp8 import api
from ...fp8.call import BLOCKS, FORMATS, scale_shape
from ..recasting import is_bare
from .memory import Memory

STORED = ("FP8Linear", "FP8Experts")
_SCALES = "_scale_inv"  # after a weight's name. Despite the name, a value is multiplied by its scale.
_GATE_OPTIONS = ("swiglu_alpha", "limit", "gate_softcap", "up_softcap")

_filling: ContextVar[Memory | None] = ContextVar("filling", default=None)


@contextlib.contextmanager
def filling(memory: Memory) -> Iterator[None]:
    """For a pass that fills a cache. That serves one set of weights, so they are quantised only once."""
    token = _filling.set(memory)
    try:
        yield
    finally:
        _filling.reset(token)


def _operand(module: Any, name: str) -> Sequence[Any]:
    """A weight and its scales, or None for those if the product is to quantise it."""
    weight = getattr(module, name)
    if weight.dtype in FORMATS:
        return weight.detach(), getattr(module, name + _SCALES).detach()
    if hasattr(module, name + _SCALES):  # its values mean nothing without their scales
        raise ValueError(f"this {type(module).__name__} cannot run: {_was_cast(name, weight)}")
    memory = None if torch.is_grad_enabled() else _filling.get()
    return (weight, None) if memory is None else memory.quantized(weight, lambda: api.quantize(weight, (128, 128)))


def _was_cast(name: str, weight: torch.Tensor) -> str:
    return f"its {name} is {weight.dtype}, not FP8; an FP8 model must not be cast after loading"


def by_expert(experts: Any, name: str, x: torch.Tensor, row_counts: torch.Tensor) -> torch.Tensor:
    weight, scales = _operand(experts, name)
    return api.project(x, weight, None, scales, row_counts)


def linear(self: Any, input: torch.Tensor) -> torch.Tensor:
    weight, scales = _operand(self, "weight")
    return api.project(input, weight, self.bias, scales)


def takes_quantized(module: Any, x: torch.Tensor) -> bool:
    """Whether `linear_of_quantized` is as good as a call of the module, in a pass that fills a cache."""
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type))
    return type(module).forward is linear and is_plain and is_bare(module, type(module))


def linear_of_quantized(module: Any, rows: tuple[torch.Tensor, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    weight, scales = _operand(module, "weight")
    return api.scaled_gemm(rows[0], weight, rows[1], scales, bias=module.bias, out_dtype=dtype)


def stored_parameters(module: Any) -> dict[str, torch.Tensor]:
    """The weights and the scales of a module of STORED."""
    every = dict(module.named_parameters(recurse=False))
    return {name: each for name, each in every.items() if name.endswith(_SCALES) or name + _SCALES in every}


def objections(module: Any) -> Iterator[str]:
    """Why a module of STORED cannot be made exact."""
    sides = tuple(module.block_size or BLOCKS["tensor"])
    block = next((name for name in BLOCKS if BLOCKS[name] == sides), None)
    if block is None:
        yield f"its weights have blocks of {sides}, not (128, 128), (1, 128) or (1, 32)"
        return
    if module.activation_scheme != "dynamic":
        yield f"its activation_scheme is {module.activation_scheme!r}, but inputs are always quantised dynamically"
    yield from (f"its experts have a {name}" for name in _GATE_OPTIONS if getattr(module, name, None) is not None)
    stored = stored_parameters(module)
    for name in (name for name in stored if name + _SCALES in stored):
        weight, scales = stored[name], stored[name + _SCALES]
        if weight.dtype not in FORMATS:
            yield _was_cast(name, weight)
        if name == "gate_up_proj" and (not sides[0] or weight.shape[1] // 2 % sides[0]):
            yield f"the {weight.shape[1] // 2} rows of each expert's gate are not whole blocks of scales"
        if scales.shape != scale_shape(weight.shape, block) and (block != "tensor" or scales.numel() != 1):
            yield f"its {name + _SCALES} has shape {tuple(scales.shape)}, not {scale_shape(weight.shape, block)}"
