"""Sends torch's own matrix products, and on request its 2-D convolutions, through these kernels for a while.

The kernels are registered under the dispatch key BackendSelect, which every call passes after autocast and autograd
and just before its device's kernel. So torch's kernels stay in place to take what these cannot, on every release of
torch, and no other operator is slowed.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..conv2d.torch_override import convolution, convolution_backward
from ..runtime import modes, torch_compat
from ..runtime.device import INTERPRETING, has_cpu_path
from ..runtime.tensors import DTYPE_NAMES, checked_flag
from .op import gemm
from .validation import BATCHED, SINGLE, check_precision, checked

# A ROCm torch calls its GPUs CUDA too. The CPU path is made of torch's own products, so it cannot replace them.
_DEVICES = ("CUDA", "CPU") if INTERPRETING and not has_cpu_path(torch.empty(0, device="cpu")) else ("CUDA",)
_SERVED = [getattr(torch.DispatchKey, name) for name in _DEVICES]
_aten = torch.ops.aten


class _Block(NamedTuple):
    precision: str
    strict: bool
    conv2d: bool
    warned: set[tuple[str, torch.dtype]]


_blocks: list[_Block] = []  # the last one rules
_registered: dict[Callable[[torch.library.Library], None], torch.library.Library] = {}


def override_torch(
    *, precision: str = "exact", strict: bool = False, conv2d: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Inside the `with` block, and in every thread, torch's mm, addmm, bmm and linear on a GPU run these kernels.

    So do `matmul` of matrices, `nn.Linear` and their gradients.

    precision:  for float32, as in `gemm`. torch's own TF32 switches are not consulted.
    strict:     a dtype that these kernels lack, such as float64, raises ValueError. Otherwise it is left to torch,
                with a warning.
    conv2d:     2-D convolutions and their gradients run `conv2d` too, in inner blocks as well. Transposed ones do not.
    """
    check_precision(precision)
    return _overriding(_Block(precision, checked_flag("strict", strict), checked_flag("conv2d", conv2d), set()))


@contextlib.contextmanager
def _overriding(block: _Block) -> Iterator[None]:
    try:
        with modes.lock:
            _blocks.append(block)
            _update_dispatch_table()
        yield
    finally:
        with modes.lock:
            _blocks[:] = [other for other in _blocks if other is not block]
            _update_dispatch_table()


def _update_dispatch_table() -> None:
    wanted = {_register_products: bool(_blocks), _register_convolutions: any(block.conv2d for block in _blocks)}
    for register, is_wanted in wanted.items():
        if is_wanted and register not in _registered:
            _registered[register] = torch.library.Library("aten", "IMPL")
            register(_registered[register])
        elif register in _registered and not is_wanted:
            torch_compat.destroy(_registered.pop(register))


def _register_convolutions(library: torch.library.Library) -> None:
    """The weight is an operator's second or third argument, and `transposed` is five after it."""

    def intercept(operator: Any, kernel: Callable[..., Any], at: int, keys: Any, *arguments: Any) -> Any:
        keys, weight = torch_compat.below_backend_select(keys), arguments[at]
        asking = [block for block in _blocks if block.conv2d]
        if asking and keys.highestPriorityTypeId() in _SERVED and weight.ndim == 4 and not arguments[at + 5]:
            if weight.dtype in DTYPE_NAMES:
                return kernel(*arguments)
            _decline(asking[-1], "conv2d", weight.dtype)
        return operator.redispatch(keys, *arguments)

    kernels = (_aten.convolution.default, convolution, 1), (_aten.convolution_backward.default, convolution_backward, 2)
    for each in kernels:
        library.impl(each[0], functools.partial(intercept, *each), "BackendSelect", with_keyset=True)


def _register_products(library: torch.library.Library) -> None:
    kernels: tuple[tuple[Any, Callable[..., torch.Tensor | None]], ...] = (
        *((overload, _mm) for overload in (_aten.mm.default, _aten.mm.out)),
        *((overload, _addmm) for overload in (_aten.addmm.default, _aten.addmm.out)),
        *((overload, _bmm) for overload in (_aten.bmm.default, _aten.bmm.out)),
        (_aten.addmm_.default, _addmm_in_place),
    )
    for operator, kernel in kernels:
        library.impl(operator, functools.partial(_intercept, operator, kernel), "BackendSelect", with_keyset=True)
    for device in _DEVICES:  # inference mode skips the autograd key
        library.impl(_aten.linear.default, _linear, f"Autograd{device}")
        library.impl(_aten.linear.default, _linear, device)


def _intercept(operator: Any, kernel: Callable[..., Any], keys: Any, *tensors: torch.Tensor, **options: Any) -> Any:
    keys, first, innermost = torch_compat.below_backend_select(keys), tensors[0], _blocks[-1:]
    # Arguments that do not fit together go to torch as well, for its own error.
    if innermost and keys.highestPriorityTypeId() in _SERVED:
        block = innermost[0]
        if first.dtype not in DTYPE_NAMES:
            _decline(block, torch_compat.schema_of(operator).name.partition("::")[2], first.dtype)
        elif _alike(first, *tensors[1:], options.get("out")):
            result = kernel(block.precision, *tensors, **options)
            if result is not None:
                return result
    return operator.redispatch(keys, *tensors, **options)


def _decline(block: _Block, name: str, dtype: torch.dtype) -> None:
    cause = f"override_torch() cannot serve {name} in {dtype}, only in float32, bfloat16 and float16"
    if block.strict:
        raise ValueError(f"{cause}; convert the inputs, or pass strict=False to leave it to torch")
    if (name, dtype) not in block.warned:
        block.warned.add((name, dtype))
        warnings.warn(f"{cause}. torch computes it, so its bits may depend on the batch.", stacklevel=3)


def _alike(first: torch.Tensor, *others: torch.Tensor | None) -> bool:
    return all(other is None or (other.dtype is first.dtype and other.device == first.device) for other in others)


def _chained(a: torch.Tensor, b: torch.Tensor, rank: int) -> bool:
    return a.ndim == b.ndim == rank and a.shape[-1] == b.shape[-2] and a.shape[:-2] == b.shape[:-2]


def _as_stored(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, str]:
    """torch passes a transpose as a view. Naming it in `op` saves a copy."""
    if b.stride(-2) == 1 != b.stride(-1):
        return a, b.mT, "nt"
    if a.stride(-2) == 1 != a.stride(-1):
        return a.mT, b, "tn"
    return a, b, "nn"


def _sized(out: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
    shape = (*a.shape[:-1], b.shape[-1])
    return out if out is None or out.shape == shape else out.resize_(shape)


def _multiply(
    precision: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> torch.Tensor:
    """Below `gemm`, since torch's operator has seen to autocast, gradients and tracing already."""
    a, b, op = _as_stored(a, b)
    options = op, precision, alpha, beta, None, None, "add", None
    result: torch.Tensor = gemm.run(checked(BATCHED if a.ndim == 3 else SINGLE, (a, b, bias, None, None, out), options))
    return result


# Each of these returns None for shapes that do not fit together.


def _mm(precision: str, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor | None:
    return _multiply(precision, a, b, _sized(out, a, b)) if _chained(a, b, 2) else None


def _bmm(precision: str, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor | None:
    return _multiply(precision, a, b, _sized(out, a, b)) if _chained(a, b, 3) else None


def _addmm(
    precision: str,
    addend: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    beta: float = 1,
    alpha: float = 1,
    out: torch.Tensor | None = None,
) -> torch.Tensor | None:
    if not _chained(a, b, 2):
        return None
    shape = a.shape[0], b.shape[1]
    if addend.ndim > 2 or any(size not in (1, full) for size, full in zip(addend.shape[::-1], shape[::-1])):
        return None
    if beta == 0:
        return _multiply(precision, a, b, _sized(out, a, b), None, alpha)
    if beta == 1 and addend.shape == shape[1:]:
        return _multiply(precision, a, b, _sized(out, a, b), addend, alpha)
    # Not in `out`, which a or b may share memory with.
    result = torch.empty(shape, dtype=a.dtype, device=a.device).copy_(addend)
    _multiply(precision, a, b, result, None, alpha, beta)
    out = _sized(out, a, b)
    return result if out is None else out.copy_(result)


def _addmm_in_place(
    precision: str, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: float = 1, alpha: float = 1
) -> torch.Tensor | None:
    fits = _chained(a, b, 2) and out.shape == (a.shape[0], b.shape[1])
    return _multiply(precision, a, b, out, None, alpha, beta) if fits else None


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """torch rounds before it adds the bias if x is a vector or a strided batch, so a row's bits would follow x."""
    dense = x.layout is weight.layout is torch.strided
    if dense and bias is not None and x.ndim and weight.ndim == 2 and bias.shape == weight.shape[:1]:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return torch_compat.unsafe_view(torch.addmm(bias, rows, weight.t()), (*x.shape[:-1], weight.shape[0]))
    return torch_compat.call_composite(_aten.linear.default, x, weight, bias)
