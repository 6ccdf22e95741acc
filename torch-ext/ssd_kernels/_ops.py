"""The torch.library namespace, and when a call has to go through it.

The namespace is the module's name, so two bundles can be loaded side by side.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_NAMESPACE = re.sub(r"\W", "_", __package__)
_PLAIN = (torch.Tensor, torch.nn.Parameter)

library = torch.library.Library(_NAMESPACE, "FRAGMENT")
ops = getattr(torch.ops, _NAMESPACE)


def add_op_namespace_prefix(name: str) -> str:
    return f"{_NAMESPACE}::{name}"


def is_observed(tensors: tuple[torch.Tensor | None, ...]) -> bool:
    """Whether a compiler, tracer, transform or tensor subclass has to see this call as an operator.

    So does the dispatcher if a tensor is lazily negated or lazily zero, since its memory does not hold its values.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
    ):
        return True
    # Every call pays for these loops, and generators would double their time.
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_neg() or tensor._is_zerotensor()):
            return True
    return False


def needs_gradient(tensors: tuple[torch.Tensor | None, ...]) -> bool:
    """Whether autograd must record this call. A forward-mode tangent is refused, since it would be dropped."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors if tensor is not None
    ):
        raise ValueError("a tensor has a forward-mode tangent, but ssd-kernels has only reverse-mode gradients")
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def differentiable(
    name: str,
    public: str,
    tensors: int,
    forward: Callable[..., Any],
    save: Callable[..., None],
    differentiate: Callable[[Any, Any], Any],
) -> Callable[..., Any]:
    """Gives the operator `name` its gradient, and `name`_backward none. Its first `tensors` inputs are tensors.

    Returns `forward`, called by the cheapest way that still shows the call to whatever needs to see it.
    `differentiate` takes the gradients as `forward` gives its results: one tensor, or a list.
    """
    operator = getattr(ops, name).default
    is_list = isinstance(operator._schema.returns[0].type, torch._C.ListType)

    def refuse_second_order(ctx: Any, gradients: Any) -> None:
        raise NotImplementedError(f"{public} has no second derivative")

    torch.library.register_autograd(add_op_namespace_prefix(name), differentiate, setup_context=save, lib=library)
    torch.library.register_autograd(add_op_namespace_prefix(f"{name}_backward"), refuse_second_order, lib=library)

    class Eager(torch.autograd.Function):
        """The operator's autograd without the dispatcher, which would triple a call's host time."""

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            results = forward(*inputs)
            save(ctx, inputs, results)
            return tuple(results) if is_list else results

        @staticmethod
        def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
            return differentiate(ctx, list(gradients) if is_list else gradients[0])

    def call(*inputs: Any) -> Any:
        given = inputs[:tensors]
        recorded = needs_gradient(given)
        return (operator if is_observed(given) else Eager.apply if recorded else forward)(*inputs)

    return call
