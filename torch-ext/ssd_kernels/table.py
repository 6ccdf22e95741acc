"""The route table: every kernel of the bundle, by operation. The build imports this without torch."""

from __future__ import annotations

from .attention import routes as attention
from .common import routes as common
from .conv import routes as conv
from .conv2d import routes as conv2d
from .fp8 import routes as fp8
from .gemm import routes as gemm
from .norm import routes as norm
from .paged import routes as paged
from .residual_norm import routes as residual_norm
from .rowwise import routes as rowwise
from .runtime.route import Route
from .scan import routes as scan
from .state_update import routes as state_update
from .stream import routes as stream

_MODULES = [scan, common, gemm, conv, norm, residual_norm, rowwise, state_update, stream, paged, attention]
_MODULES += [fp8]
_MODULES += [conv2d]

ROUTES: dict[str, Route] = {route.name: route for module in _MODULES for route in module.ROUTES}
