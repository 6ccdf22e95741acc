"""The scaled product on any GPU: a program for each tile of the result."""

from __future__ import annotations

from typing import Any

from ..gemm.portable import cost
from ..gemm.step import Product, grid_of
from ..runtime.device import Device
from ..runtime.route import Route

__all__ = ["arguments", "cost"]


def arguments(route: Route, device: Device, product: Product) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """The grid, and the route's keywords other than the scales and the mode."""
    return grid_of(product.tiles(route.tile["m"], route.tile["n"])), {"product": product}
