"""What the open `with` blocks have changed: forced routes, overrides, dry runs, launch records and tapes.

The tables are process-wide, because autograd runs a backward pass in threads of its own. Only `holding` writes them,
under the lock. A call reads them without it, and tests each for emptiness first.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar

from .route import Route

Value = TypeVar("Value")

forced: dict[str, Route] = {}  # by slot
overrides: dict[str, Any] = {}  # an `Override`, by slot
dry_runs: dict[int, list[Any]] = {}  # the choices so far, by thread
records: dict[int, list[Any]] = {}  # the launches so far, by the list's id
tapes: dict[int, Any] = {}  # what tape.py is recording, by thread

# How many open blocks can change a call's launches, and how many there have been. The plan cache stands aside for them.
steering = 0
generation = 0

lock = threading.RLock()  # the garbage collector may end an abandoned block while its thread holds this
_blocks: dict[object, tuple[dict[Any, Any], Sequence[Hashable], Any]] = {}


@contextlib.contextmanager
def holding(table: dict[Any, Value], keys: Sequence[Hashable], value: Value, *, steers: bool = True) -> Iterator[None]:
    """Blocks in different threads may end in any order. The latest that is still open holds a key."""
    global steering, generation
    block = object()
    with lock:
        # In this order, which a reader reverses, so that it cannot see the table change and miss both counts.
        steering += steers
        generation += steers
        _blocks[block] = table, keys, value
        table.update(dict.fromkeys(keys, value))
    try:
        yield
    finally:
        with lock:
            del _blocks[block]
            for key in keys:
                held = [other for place, among, other in list(_blocks.values()) if place is table and key in among]
                if held:
                    table[key] = held[-1]
                else:
                    del table[key]
            steering -= steers
