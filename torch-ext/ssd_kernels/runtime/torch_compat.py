"""Every private API of torch's that the package uses. After a new release of torch, look here first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Optional

import torch
from torch._C import DispatchKey
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

Tensors = Sequence[Optional[torch.Tensor]]

ORDINARY = (torch.Tensor, torch.nn.Parameter)  # classes whose operators nothing intercepts
_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

current_dispatch_mode = _get_current_dispatch_mode
disable_dynamo = torch._disable_dynamo  # unlike torch.compiler.disable, it does not import the compiler
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
unsafe_view = torch.ops.aten._unsafe_view.default  # a view that autograd takes for a tensor of its own


def current_raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def extension_path() -> str | None:
    """Of the shared library that links torch's GPU runtime."""
    return torch._C.__file__


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it is lazily negated or lazily zero, so that its memory does not hold its values."""
    return tensor.is_neg() or tensor._is_zerotensor()


def is_observed(tensors: Tensors = ()) -> bool:
    """Whether a compiler, tracer, transform, mode or tensor subclass has to see a call as an operator.

    So does the dispatcher if a tensor `is_lazy`.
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
        if tensor is not None and (type(tensor) not in ORDINARY or tensor.is_neg() or tensor._is_zerotensor()):
            return True
    return False


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def needs_gradient(tensors: Tensors) -> bool:
    """Whether autograd must record a call. A forward-mode tangent is refused, since it would be dropped."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors if tensor is not None
    ):
        raise ValueError("a tensor has a forward-mode tangent, but ssd-kernels has only reverse-mode gradients")
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def may_record_write(tensor: torch.Tensor) -> bool:
    """Whether autograd would let an in-place operator make this tensor require a gradient."""
    base = tensor if tensor._base is None else tensor._base
    if tensor.is_inference() or (base.requires_grad and base.is_leaf):
        return False
    autograd: Any = torch._C._autograd
    return base is tensor or autograd._get_creation_meta(tensor) == autograd.CreationMeta.DEFAULT


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the microseconds that it spends on what only a transform needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def has_saved_tensor_hooks() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(False))


def has_hooks(module: torch.nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(len(each) for each in hooks)


def guard_of(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Tells whether other tensors have the class, dtype, device, sizes, strides, `requires_grad` and dispatch keys of
    these. It does not see a dispatch mode, refuses a tensor that comes twice, and aborts the process on a nested one.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def below_autograd(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    """Goes on from an operator's Autograd kernel, which was given `keys`."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def below_backend_select(keys: Any) -> Any:
    return keys & _BELOW_BACKEND_SELECT


def call_composite(operator: Any, *arguments: Any) -> torch.Tensor:
    """Runs the C++ definition of an operator in terms of others."""
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments)  # type: ignore[no-any-return]


def schema_of(operator: Any) -> Any:
    return operator._schema


def destroy(library: torch.library.Library) -> None:
    library._destroy()  # type: ignore[no-untyped-call]


def example_of(node: Any) -> Any:
    """What a node of a captured graph gives, with tensors that hold no values. None if it gives nothing."""
    return node.meta.get("example_value")


def copy_example(source: Any, node: Any) -> None:
    """Along with the source's lines and modules."""
    node.meta.update({key: value for key, value in source.meta.items() if key != "unbacked_bindings"})


def is_plain_example(tensor: torch.Tensor) -> bool:
    """Whether it stands for a dense tensor of an `ORDINARY` class."""
    return type(tensor) is torch._subclasses.FakeTensor and tensor.layout is torch.strided and not tensor.is_nested


def find_backend(backend: Any, settings: dict[str, Any]) -> Callable[..., Any]:
    """One of torch.compile's, with its `mode` and `options`."""
    wrapper: Any = torch._TorchCompileInductorWrapper if backend == "inductor" else torch._TorchCompileWrapper
    leading = () if backend == "inductor" else (backend,)
    return wrapper(*leading, settings.get("mode"), settings.get("options"), None)  # type: ignore[no-any-return]
