"""How a convolution's pixels, taps and channels look to the kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..runtime.tensors import ceil_div, padded
from .call import Call
from .routes import VECTOR

# An unfolded input has at most this many elements for each pixel and group of the original.
_MOST_UNFOLDED = 32


def divisor(value: int) -> int:
    """As common_kernels.py describes it."""
    bits = 0xFFFFFFFF // value << 32 | value
    return bits - (bits >> 63 << 64)


class Axis(NamedTuple):
    """Of `extent` pixels of a result, each reads `taps` of a source's `size`: pixel·stride + tap·hop + origin.

    `spread` and `skip` are as in product_kernel.py.
    """

    size: int
    extent: int
    taps: int = 1
    stride: int = 1
    hop: int = 1
    origin: int = 0
    spread: int = 1
    skip: int = 1

    @property
    def steps(self) -> int:
        """The most pixels in a phase."""
        return ceil_div(self.extent, self.spread)

    @property
    def is_identity(self) -> bool:
        return self.taps == self.stride == self.spread == 1 and self.size == self.extent and not self.origin

    @property
    def steps_divisor(self) -> int:
        return divisor(self.steps)

    @property
    def taps_divisor(self) -> int:
        return divisor(self.taps)

    def transposed(self) -> Axis:
        """That of the input's gradient."""
        common = math.gcd(self.stride, self.hop)
        hop, skip = -self.hop // common, self.stride // common
        return Axis(self.extent, self.size, self.taps, 1, hop, -self.origin, self.stride, skip)


class Geometry(NamedTuple):
    """`channels` and `outputs` are those of one group. A depthwise convolution counts as one group of all channels."""

    y: Axis
    x: Axis
    groups: int
    channels: int
    outputs: int
    depthwise: bool

    @property
    def phases(self) -> int:
        return self.y.spread * self.x.spread

    @property
    def terms(self) -> int:
        """In one filter, with the zeros that pad its channels."""
        return self.y.taps * self.x.taps * (1 if self.depthwise else padded(self.channels))

    @property
    def unfolds(self) -> bool:
        """Whether the taps along the width join the channels, which alone would leave most of a vector empty.

        A 7×7 kernel on 3 channels then has 7·24 terms and not 49·8. Only shapes may decide this, since it moves terms
        between the tensor cores' instructions.
        """
        fits = padded(self.x.taps * self.channels) <= _MOST_UNFOLDED * self.x.stride
        return not self.depthwise and self.channels < VECTOR and self.x.taps > 1 and fits

    def unfolded(self) -> Geometry:
        if not self.unfolds:
            return self
        return self._replace(x=Axis(self.x.extent, self.x.extent), channels=self.x.taps * self.channels)

    def transposed(self) -> Geometry:
        y, x = self.y.transposed(), self.x.transposed()
        return self._replace(y=y, x=x, channels=self.outputs, outputs=self.channels)


def geometry_of(call: Call) -> Geometry:
    (outputs, channels, *taps), groups = call.weight.shape, call.groups
    y, x = (
        # A stride beyond the room changes nothing, and would only add empty phases.
        Axis(size, extent, taps[axis], min(call.stride[axis], call.room(axis) + 1), hop, -call.padding[axis])
        for axis, (size, extent, hop) in enumerate(zip(call.input.shape[2:], call.out_shape()[2:], call.dilation))
    )
    if channels == 1 and outputs == groups > 1:
        return Geometry(y, x, 1, groups, groups, True)
    return Geometry(y, x, groups, channels, outputs // groups, False)
