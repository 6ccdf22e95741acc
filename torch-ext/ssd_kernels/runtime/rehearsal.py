"""The state behind `explain`: a thread that rehearses a call notes each choice of route, and launches nothing."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple


class Choice(NamedTuple):
    """`route` and `origin` are None if the call would be refused. `declined` has a reason for every other route."""

    slot: str
    request: dict[str, Any]
    route: str | None
    origin: str | None
    declined: dict[str, str]

    def __str__(self) -> str:
        asked = ", ".join(f"{key}={value}" for key, value in self.request.items())
        taken = "refused" if self.route is None else f"{self.route} ({self.origin})"
        reasons = (f"  {name}: {reason}" for name, reason in self.declined.items())
        return "\n".join((f"{self.slot} with {asked}: {taken}", *reasons))


class Settled(Exception):
    """Ends the rehearsal of one operator, which an override takes or nothing can serve."""


# By thread. Callers test it for emptiness first, so that a real call pays no more than that.
active: dict[int, list[Choice]] = {}


def choices() -> list[Choice] | None:
    """Where this thread's choices go, if it is rehearsing."""
    return active.get(threading.get_ident())


@contextlib.contextmanager
def rehearsing(noted: list[Choice]) -> Iterator[None]:
    thread, outermost = threading.get_ident(), choices() is None
    active.setdefault(thread, noted)
    try:
        yield
    finally:
        if outermost:
            del active[thread]
