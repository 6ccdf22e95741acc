"""The calls from which the scan's cases are built."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..cases import Cases, Params, Scope
from .spec import BLOCK

_MARKERS = {"scan.spans_from_offsets": "cu_seqlens", "scan.spans_from_labels": "seq_idx"}
LOOKAHEAD = {"scan.lookahead", "scan_backward.reverse_lookahead"}  # launched only for a few long rows
ALL_OFF: Params = {"D": None, "z": False, "bias": False, "softplus": False, "initial": None, "final": False}


def needed_marker(scope: Scope) -> str | None:
    """The argument without which this route is not launched, if there is one."""
    return _MARKERS.get(min(scope.slots)) if scope.slots <= set(_MARKERS) else None


def edge_of(scope: Scope) -> int:
    """The longest stretch of tokens that any kernel of the call takes as one piece."""
    return max(scope.route["tile"].get("tokens", 0), 256 if scope.backward and scope.roomy else BLOCK)


def fitted_sizes(scope: Scope, headdim: int, dstate: int) -> Params:
    return {"headdim": scope.fit("headdim", headdim), "dstate": scope.fit("dstate", dstate)}


def model_sizes(scope: Scope) -> Params:
    return fitted_sizes(scope, 64, scope.route["admits"].get("max_dstate", 128))


def base_call(scope: Scope, **changes: Any) -> Params:
    """Ragged everywhere, but in whole vectors, so that kernels get the harness's own memory and not a copy."""
    base = {
        "dtype": scope.precision,
        "length": edge_of(scope) + 70,
        **fitted_sizes(scope, 72, scope.fit("dstate", 256) - 8),
    }
    if scope.suite == "sanitizer":
        base.update(batch=1, heads=2, groups=1)
    elif not scope.roomy:
        base.update(batch=1, heads=1, groups=1, length=edge_of(scope) + 6, **fitted_sizes(scope, 8, 24))
    return {**base, **changes}


def packing(marker: str, lengths: Sequence[int], rows: int = 2) -> Params:
    if marker == "cu_seqlens":
        offsets = [0, *itertools.accumulate(lengths)]
        states = {"varlen": True, "initial": "sequence", "dtypes": {"varlen_states": "fp32"}}
        return {"batch": 1, "length": sum(lengths), "offsets": offsets, **states}
    labels = [[[*pair] for pair in enumerate(order)] for order in (lengths, lengths[::-1])][:rows]
    return {"batch": rows, "length": sum(lengths), "labels": labels}


def packed_if_needed(scope: Scope, lengths: Sequence[int]) -> Params:
    marker = needed_marker(scope)
    return packing(marker, lengths) if marker else {}


def markers(scope: Scope) -> list[str]:
    marker = needed_marker(scope)
    return [marker] if marker else ["cu_seqlens", "seq_idx"]


def swept(scope: Scope, variants: Sequence[Params], label: str = "", **changes: Any) -> Cases:
    """The quick suite takes every third variant. A route that only packed calls launch takes none."""
    if not needed_marker(scope):
        yield label, {"base": base_call(scope, **changes), "variants": variants[:: 3 if scope.suite == "quick" else 1]}
