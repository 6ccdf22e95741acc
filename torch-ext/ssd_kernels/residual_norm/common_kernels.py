"""Access to the residual stream: the residual, the sum and their gradients. These have x's dtype, or are float32."""

import triton
import triton.language as tl

from ..norm import routes
from ..norm.tile_kernel import FP32, X_DTYPE
from ..runtime.triton_math import code_at, narrow, widen

_SINGLE_ALIGNMENT = tl.constexpr(4 * routes.VECTOR)


@triton.jit
def is_wider(pointer: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Whether the stream is float32 beside an x in half precision. In a float32 route that is a constant."""
    if pointer.dtype.element_ty == tl.float32:
        wider = tl.full((), 0, tl.int1)
    else:
        wider = code_at(flags, X_DTYPE) == FP32
    return wider


@triton.jit
def singles(pointer: tl.tensor) -> tl.tensor:
    return tl.multiple_of(pointer.to(tl.pointer_type(tl.float32)), _SINGLE_ALIGNMENT)


@triton.jit
def rounded(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """As a tensor of the pointer's dtype would hold it."""
    return widen(narrow(value, like.dtype.element_ty))


@triton.jit
def no_moments() -> tl.tensor:
    """A tile here holds whole rows, so it takes its own averages."""
    return tl.zeros((), tl.int64).to(tl.pointer_type(tl.float32))
