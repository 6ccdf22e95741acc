"""The routes that `ssd-qualify tune` found fastest. It rewrites this file.

{target: {(dtype, op, precision, K, N): ((largest M, route), ...)}}, with M ascending.
"""

from __future__ import annotations

TUNED: dict[str, dict[tuple[str, str, str, int, int], tuple[tuple[int, str], ...]]] = {}
