"""Which scan cases each suite runs."""

from .cases import Check

FORWARD: tuple[Check, ...] = ()
BACKWARD: tuple[Check, ...] = ()
