"""The options of a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Optional

import torch

from . import routes

ACTIVATIONS = {None: 0, "relu": routes.RELU, "gelu": routes.GELU, "silu": routes.SILU}
RESIDUAL_OPS = {"add": routes.ADD, "mul": routes.MULTIPLY}

_Optional = Optional[torch.Tensor]
Tensors = tuple[torch.Tensor, torch.Tensor, _Optional, _Optional, _Optional, _Optional]  # as `product` takes them


class Options(NamedTuple):
    """`gemm`'s keywords, checked. An open end of `clamp` is infinite, and half inputs have precision "exact"."""

    op: str
    precision: str
    alpha: float
    beta: float
    activation: str | None
    clamp: Sequence[float] | None
    residual_op: str
    out_dtype: torch.dtype
