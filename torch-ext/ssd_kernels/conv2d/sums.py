"""The two kinds of sum, as every family of kernels takes them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..runtime.route import Route
from ..runtime.tensors import ceil_div
from .geometry import Geometry, divisor
from .operands import Operand
from .routes import VECTOR

# The pieces of the pixels decide a gradient's bits, so they follow from the shapes, and not from the GPU or the route.
# They are cut to keep Hopper's tiles busy on this many SMs. Storing a tile takes as long as adding _STORE pixels.
_SMS, _STORE, _DEPTHWISE_PROGRAMS = 132, 512, 2048
_GRAIN, _LEAST_LENGTH = 128, 256


class Product(NamedTuple):
    """That of product_kernel.py. `pixels` are one phase's. `out` is dense, with each group in whole vectors."""

    geometry: Geometry
    pixels: int
    source: Operand
    weight: Operand
    bias: torch.Tensor | None
    out: torch.Tensor

    def tiles(self, route: Route) -> int:
        geometry = self.geometry
        across = ceil_div(geometry.outputs, route.tile["n"]) * geometry.groups
        return ceil_div(self.pixels, route.tile["m"]) * across * geometry.phases

    def arguments(self, route: Route) -> dict[str, Any]:
        return {**_arguments(self, route.tile["n"]), "bias": self.bias}


class Filters(NamedTuple):
    """That of filters_kernel.py. A piece has `length` pixels."""

    geometry: Geometry
    pixels: int
    source: Operand
    dy: Operand
    length: int
    sums: torch.Tensor

    def tiles(self, route: Route) -> int:
        return len(self.sums) * _tiles_of_a_piece(self.geometry, route.tile["m"], route.tile["n"])

    def arguments(self, route: Route) -> dict[str, Any]:
        blocks = divisor(ceil_div(self.geometry.terms, route.tile["n"]))
        return {**_arguments(self, route.tile["m"]), "sums": self.sums, "length": self.length, "blocks": blocks}


def piece_length(geometry: Geometry, pixels: int) -> int:
    def length(pieces: int) -> int:
        return max(ceil_div(pixels, max(pieces, 1) * _GRAIN) * _GRAIN, _LEAST_LENGTH)

    if geometry.depthwise:
        return length(min(_DEPTHWISE_PROGRAMS // _tiles_of_a_piece(geometry, 32, 1), _SMS))
    tiles = _tiles_of_a_piece(geometry, *((64, 256) if geometry.outputs <= 64 else (128, 128)))
    lengths = (length(waves * _SMS // tiles) for waves in (1, 2, 3, 4))
    return min(lengths, key=lambda each: ceil_div(ceil_div(pixels, each) * tiles, _SMS) * (each + _STORE))


def _tiles_of_a_piece(geometry: Geometry, outputs: int, terms: int) -> int:
    return geometry.groups * ceil_div(geometry.outputs, outputs) * ceil_div(geometry.terms, terms)


def _arguments(sum: Product | Filters, tile_outputs: int) -> dict[str, Any]:
    """Those that every kernel takes."""
    y, x, groups, channels, outputs, _ = sum.geometry
    counts = {"vectors": ceil_div(channels, VECTOR), "groups": groups, "tiles": ceil_div(outputs, tile_outputs)}
    divisors = {name: divisor(count) for name, count in counts.items()}
    return {"source": sum.source, "y": y, "x": x, "pixels": sum.pixels, "outputs": outputs, **divisors}
