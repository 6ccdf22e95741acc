"""Measured choices of route, which `ssd-qualify tune` writes. A key is (dtype, op, precision, k, n)."""

from __future__ import annotations

TUNED: dict[str, dict[tuple[str, str, str, int, int], tuple[tuple[int, str], ...]]] = {}
