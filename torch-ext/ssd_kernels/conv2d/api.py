"""The public 2-D convolution."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..runtime.tensors import check_tensor, checked_integer
from ..runtime.torch_compat import is_any_autocast_enabled, is_observed
from .call import Call
from .op import conv2d as operation
from .validation import check_tensors, checked, checked_pair


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d`, summed in float32. An image's bits, and its gradient's, ignore the other images.

    Args:
        input: (N, C, H, W) or (C, H, W), in float32, bfloat16 or float16. Channels-last is read in place.
        weight: (out_channels, C / groups, kernel height, kernel width), of the same dtype.
        bias: (out_channels,), of the same dtype. It is added before the one rounding.
        stride, dilation: an integer, or one for the height and one for the width.
        padding: the same, in zeros on each side; or "valid" for none; or "same" to keep the size, at a stride of 1.

    Returns:
        (N, out_channels, H', W'), without N if `input` has none. It is channels-last if `input` or `weight` is, and
        else contiguous. The call is differentiable once, and follows autocast.
    """
    is_same = False
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise ValueError(f'padding is {padding!r}, but must be "valid", "same", an integer or a pair of integers')
        is_same, padding = padding == "same", 0
    stride, dilation = checked_pair("stride", stride, 1), checked_pair("dilation", dilation, 1)
    padding, groups = checked_pair("padding", padding, 0) * 2, checked_integer("groups", groups, 1)
    check_tensor("input", input)
    if is_observed() or is_any_autocast_enabled():
        check_tensors(input, weight, bias)
        if torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
            input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    is_single = input.dim() == 3
    call = Call(input[None] if is_single else input, weight, bias, stride, padding, dilation, groups, False)
    out: torch.Tensor = operation.check_and_call(checked, call, is_same)
    return out[0] if is_single else out
