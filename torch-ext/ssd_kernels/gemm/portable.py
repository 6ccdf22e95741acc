"""The product on any GPU: a program for each tile of the result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..runtime.device import Device
from ..runtime.route import Route
from .step import Product, Step, grid_of, step_of

OP = "tn"  # how a route that admits every op takes its operands


def cost(route: Route, device: Device, request: Mapping[str, Any]) -> float:
    """There is no model of these routes, so the table's order decides, and any route that has one comes first."""
    return math.inf


def step(route: Route, device: Device, product: Product) -> Step:
    return step_of(route, grid_of(product.tiles(route.tile["m"], route.tile["n"])), route.bind(product=product))
