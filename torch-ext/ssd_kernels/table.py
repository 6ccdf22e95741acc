"""The route table: every kernel of the bundle, by operation. The build imports this without torch."""

from __future__ import annotations

from .gemm.routes import ROUTES as GEMM_ROUTES
from .runtime.route import Route
from .scan.routes import ROUTES as SCAN_ROUTES

ROUTES: dict[str, Route] = {route.name: route for route in (*SCAN_ROUTES, *GEMM_ROUTES)}
