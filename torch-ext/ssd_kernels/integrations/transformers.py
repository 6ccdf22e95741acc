"""Moves one loaded transformers model to this bundle, and back.

A mixer finds the five functions among its module's globals. `kernelize` reaches them only if transformers accepts the
installed `kernels`, and transformers kernelizes again on `train()`. So a switched mixer instead gets a subclass whose
`forward` is the same code over a private copy of those globals. Nothing that other models see is changed.
exact/ does the like for every module of the model.
"""

from __future__ import annotations

import functools
import inspect
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

from .. import layers
from ..conv.validation import is_silu
from ..runtime.tensors import checked_flag
from .exact import model as exact_model
from .exact import rules
from .packing import OFFSETS, sequence_labels
from .recasting import ORIGINAL, check_own_forward, is_bare, original, recast, with_globals

Model = TypeVar("Model", bound=nn.Module)

_FUSED = "mamba2_split_conv1d_scan_combined"
_fused_layer = layers.mamba_split_conv1d_scan_combined()


def switch(model: Model, *, exact: bool = False, graphs: bool = False, precision: str | None = None) -> Model:
    """Makes every Mamba-2 mixer of a transformers model use this bundle, in training and evaluation. Returns it.

    It downloads nothing, needs no `kernels`, and affects no other model. `switch_back` undoes it.

    Args:
        exact: move all of the model, so that the logits of generation have the bits of a training pass. A module
            that cannot be made exact raises ValueError, and nothing changes.
        graphs: replay each decoding step as a CUDA graph. This implies `exact`.
        precision: "fp8" runs the projections and experts as `linear` does with that precision, but not the head or
            the routers. This implies `exact`. Weights that were loaded as FP8 stay so in any exact model.
    """
    if precision is not None and precision != "fp8":
        raise ValueError(f"precision is {precision!r}, but must be 'fp8' or None")
    modules, exact, graphs = _modules(model), checked_flag("exact", exact), checked_flag("graphs", graphs)
    mixers = [(name, module) for name, module in modules if _defining_class(original(module))]
    if not mixers:
        raise ValueError(
            f"model is a {type(model).__name__} with no Mamba-2 mixer to switch; it must hold a Mamba2, Bamba, Zamba2, "
            "NemotronH, FalconH1 or GraniteMoeHybrid mixer of transformers 5.17 or later, not one from remote code"
        )
    for name, mixer in mixers:
        _check(name, mixer)
    if exact or graphs or precision:
        rules.check(modules)
        in_fp8 = rules.in_fp8(modules) if precision else set()
        classes = [(module, rules.exact_class(original(module), graphs, module in in_fp8)) for _, module in modules]
    else:
        classes = [(mixer, _switched(original(mixer))) for _, mixer in mixers]
    switch_back(model)
    for module, cls in classes:
        recast(module, cls)
    return model


def switch_back(model: Model) -> Model:
    """Gives a model's modules back the code that they had before `switch`. Returns the model."""
    for _, module in _modules(model):
        if original(module) is not type(module):
            exact_model.release(module)
            recast(module, original(module))
    return model


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    modules = list(model.named_modules(prefix="model"))
    for name, module in modules:
        if hasattr(type(module), ORIGINAL) and original(module) is type(module):
            raise ValueError(f"{name} was switched and then made a {type(module).__name__}, so it has to stay as it is")
    return modules


def _defining_class(cls: type) -> Any:
    """The class among `cls` and its bases whose `forward` is a Mamba-2 mixer's, or None."""
    for base in cls.__mro__:
        forward = inspect.unwrap(vars(base).get("forward"))  # type: ignore[arg-type]
        if ORIGINAL not in vars(base) and isinstance(forward, FunctionType) and _FUSED in forward.__code__.co_names:
            return base
    return None


def _check(name: str, mixer: nn.Module) -> None:
    try:
        is_silu(mixer.activation)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"{name} cannot be switched: {error}") from None
    check_own_forward(name, mixer)


@functools.cache
def _switched(cls: Any) -> type:
    """A subclass of the same name. If `cls` is a user's own subclass, its `super().forward` is switched."""
    base = _defining_class(cls)
    stock = _with_our_functions(base.forward)

    def forward(self: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if any(kwargs.get(name) is not None for name in OFFSETS):
            labels = sequence_labels(kwargs, "hidden_states", hidden_states, 1)
            kwargs = {name: value for name, value in kwargs.items() if name not in OFFSETS}
            kwargs["seq_idx"] = labels
        if self.training:
            # The mixer passes on any keyword that it does not know.
            kwargs["ssd_caller"] = (self, args[1] if len(args) > 1 else kwargs.get("attention_mask"))
        return stock(self, hidden_states, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {"__module__": cls.__module__, "__reduce_ex__": __reduce_ex__, ORIGINAL: cls}
    switched = type(base.__name__, (base,), {**members, "forward": forward})
    return switched if cls is base else type(cls.__name__, (cls, switched), members)


def _blank(cls: Any) -> object:
    """What a copy or a pickle starts from, since a switched class cannot be imported by name."""
    return object.__new__(_switched(cls))


def _fused(*args: Any, ssd_caller: tuple[Any, torch.Tensor | None], **kwargs: Any) -> torch.Tensor | None:
    """The training path, told what transformers does not tell it. None makes the mixer take its steps one by one."""
    mixer, mask = ssd_caller
    if not is_bare(mixer.out_proj, nn.Linear):  # such as an adapter, or quantised or offloaded weights
        return None
    if kwargs["rmsnorm_weight"] is not None:
        norm = mixer.norm
        # transformers 5.17 gives three families one norm over all groups.
        grouped = kwargs["ngroups"] == 1 or hasattr(norm, "group_size") or hasattr(norm, "n_groups")
        if not (grouped and is_bare(norm, type(norm))):
            return None
        kwargs["norm_before_gate"] = getattr(norm, "norm_before_gate", False)
    return _fused_layer.forward(*args, attention_mask=mask, **kwargs)


def _with_our_functions(forward: Any) -> FunctionType:
    ours = {
        "causal_conv1d_fn": layers.causal_conv1d_fn().forward,
        "causal_conv1d_update": layers.causal_conv1d_update().forward,
        "mamba2_chunk_scan": layers.mamba_chunk_scan_combined().forward,
        "mamba2_selective_state_update": layers.selective_state_update().forward,
        _FUSED: _fused,
    }
    return with_globals(forward, ours)
