"""How a command ends."""

from __future__ import annotations

PASSED, FAILED, REFUSED, INTERRUPTED = 0, 1, 2, 130


class Refusal(Exception):
    """The input or the host is not one that the harness will vouch for. The message says what would work."""
