"""Gives one module other code without touching what other modules see: a subclass, over private globals."""

from __future__ import annotations

import inspect
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..runtime.torch_compat import has_hooks

ORIGINAL = "_class_before_ssd_kernels"  # the same in every bundle, so that one can take over from another


def original(module: nn.Module) -> Any:
    return vars(type(module)).get(ORIGINAL, type(module))


def recast(module: nn.Module, cls: Any) -> None:
    # accelerate's hooks keep the bound method under these names.
    for name in ("forward", "_old_forward"):
        if _is_own_forward(module, vars(module).get(name)):
            vars(module)[name] = MethodType(cls.forward, module)
    module.__class__ = cls


def check_own_forward(name: str, module: nn.Module) -> None:
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    if forward is not None and not _is_own_forward(module, forward):
        raise ValueError(f"{name} has had its forward replaced by {forward!r}; switch the model before that is done")


def _is_own_forward(module: nn.Module, forward: object) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward


def is_bare(module: nn.Module, cls: type) -> bool:
    """Whether to use the module's weights is as good as to call it. Some quantisers change only the weight's class."""
    patched = "forward" in vars(module) and not _is_own_forward(module, module.forward)
    if type(module) is not cls or has_hooks(module) or patched or hasattr(module, "_hf_hook"):
        return False
    return type(module.weight) in (nn.Parameter, torch.Tensor)


def with_globals(function: Any, replacements: dict[str, Any]) -> FunctionType:
    """A copy of a function that finds `replacements` among its module's globals."""
    shared = inspect.unwrap(function).__globals__
    private = {**shared, **replacements}
    del private["__name__"]  # or torch.compile would look names up in the real module
    return _rebound(function, shared, private)


def _rebound(function: Any, shared: dict[str, Any], private: dict[str, Any]) -> FunctionType:
    """A copy of a function, of the decorators round it and of the helpers that it calls, over the private globals."""
    closure, names = function.__closure__, private if function.__globals__ is shared else function.__globals__
    if hasattr(function, "__wrapped__"):
        inner = function.__wrapped__
        closure = tuple(CellType(_rebound(inner, shared, private)) if _holds(cell, inner) else cell for cell in closure)
    code = function.__code__.replace()  # torch.compile keeps its results with the code object
    copy = FunctionType(code, names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in code.co_names if names is private else ():
        helper = _function_of(private.get(name))
        if helper is not None and inspect.unwrap(helper).__globals__ is shared:
            del private[name]  # a helper may call itself
            private[name] = _rebound(helper, shared, private)
    return copy


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # a variable that was never set
        return False


def _function_of(value: object) -> FunctionType | None:
    """`kernels` turns a function that can be kernelized into a module, whose `forward` closes over it."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        (value,) = filter(inspect.isfunction, inspect.getclosurevars(type(value).forward).nonlocals.values())
    return value if isinstance(value, FunctionType) else None
