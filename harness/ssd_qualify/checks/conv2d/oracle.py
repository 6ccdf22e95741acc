"""What a 2-D convolution and its gradients should give, in float64. Images and filters have their channels last.

Each is a sum of K products, and so has a GEMM's bounds: 2(K + 2)·2^-24 times the same sum of absolute values, plus one
rounding. K counts a filter's terms for the result, a channel's uses for dx, and the pixels for the other gradients.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from ..formats import ROUNDOFF, smallest_subnormal
from ..gemm.oracle import WHOLE
from ..trial import Tensors, Tolerance

_SAMPLE = 400  # elements of equal weight, below which a norm is noise
_LONGEST = 8192  # terms, beyond which float32's own roundings may exceed its bound on a norm


@dataclass(frozen=True)
class Spec:
    """`channels` and `outputs` are those of one group. Pairs are (height, width), and `padding` may be "same"."""

    dtype: str
    backward: bool
    batch: int
    size: Sequence[int]
    channels: int
    outputs: int
    kernel: Sequence[int] = (1, 1)
    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] | str = (0, 0)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1
    bias: bool = True

    def reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis]

    def margins(self, axis: int) -> tuple[int, int]:
        if isinstance(self.padding, str):
            return self.reach(axis) // 2, (self.reach(axis) + 1) // 2
        return self.padding[axis], self.padding[axis]

    def extent(self, axis: int) -> int:
        return (self.size[axis] + sum(self.margins(axis)) - self.reach(axis) - 1) // self.stride[axis] + 1


def sums(spec: Spec, tensors: Tensors) -> Tensors:
    """The result, and the gradients if `tensors` has dy. It takes one tap at a time."""
    (top, bottom), (left, right), dy = spec.margins(0), spec.margins(1), tensors.get("dy")
    x = functional.pad(tensors["x"], (0, 0, left, right, top, bottom)).unflatten(3, (spec.groups, -1))
    weight = tensors["weight"].unflatten(0, (spec.groups, -1))
    out = x.new_zeros(len(x), spec.extent(0), spec.extent(1), spec.groups, spec.outputs)
    dx, d_weight = torch.zeros_like(x), torch.zeros_like(weight)
    for r, s in itertools.product(*map(range, spec.kernel)):
        rows, columns = (
            slice(tap * hop, tap * hop + (spec.extent(axis) - 1) * stride + 1, stride)
            for axis, (tap, hop, stride) in enumerate(zip((r, s), spec.dilation, spec.stride, strict=True))
        )
        out += torch.einsum("nyxgc,goc->nyxgo", x[:, rows, columns], weight[:, :, r, s])
        if dy is not None:
            dx[:, rows, columns] += torch.einsum("nyxgo,goc->nyxgc", dy.reshape(out.shape), weight[:, :, r, s])
            d_weight[:, :, r, s] = torch.einsum("nyxgo,nyxgc->goc", dy.reshape(out.shape), x[:, rows, columns])
    results = {"out": out.flatten(3) + tensors.get("bias", 0.0)}
    if dy is not None:
        results["dx"] = dx[:, top : top + spec.size[0], left : left + spec.size[1]].flatten(3)
        results["dweight"] = d_weight.flatten(0, 1)
        results.update({"dbias": dy.sum((0, 1, 2))} if spec.bias else {})
    return results


def expectations(spec: Spec, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor, Tolerance]]:
    dtype, exact = tensors["x"].dtype, {name: tensor.double() for name, tensor in tensors.items()}
    sizes = sums(spec, {name: tensor.abs() for name, tensor in exact.items()})
    taps, pixels = math.prod(spec.kernel), len(exact["x"]) * spec.extent(0) * spec.extent(1)
    for name, value in sums(spec, exact).items():
        terms = {"out": taps * spec.channels, "dx": taps * spec.outputs}.get(name, pixels)
        error = sizes[name] * (2 * (terms + 2) * 2.0**-24)
        bound = (value.abs() + error) * ROUNDOFF[dtype] + smallest_subnormal(dtype) / 2 + error
        is_sampled = value.square().sum().square() > _SAMPLE * value.pow(4).sum()
        has_norm = is_sampled and (spec.dtype != "fp32" or terms <= _LONGEST)
        yield name, value, Tolerance(bound, WHOLE[spec.dtype] if has_norm else None)
