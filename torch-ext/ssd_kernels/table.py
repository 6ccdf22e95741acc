"""The route table: every kernel of the bundle, by operation. The build imports this without torch."""

from __future__ import annotations

from .conv.routes import ROUTES as CONV_ROUTES
from .gemm.routes import ROUTES as GEMM_ROUTES
from .norm.routes import ROUTES as NORM_ROUTES
from .runtime.route import Route
from .scan.routes import ROUTES as SCAN_ROUTES
from .state_update.routes import ROUTES as STATE_UPDATE_ROUTES
from .stream.routes import ROUTES as STREAM_ROUTES

ROUTES: dict[str, Route] = {
    route.name: route
    for route in (*SCAN_ROUTES, *GEMM_ROUTES, *CONV_ROUTES, *NORM_ROUTES, *STATE_UPDATE_ROUTES, *STREAM_ROUTES)
}
