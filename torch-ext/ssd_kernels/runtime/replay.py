"""A plan for the plan cache that needs no planner: it replays what an earlier call did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from . import modes, tape


class Replay:
    """Stands for `function(*tensors)`, whose steps must follow from what the plan cache tells apart.

    The second call is recorded, and not the first, because a recording costs several calls and a shape may never recur.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._is_new, self._is_recorded = function, True, False
        self._make_player: Callable[[], tape.Player] | None = None
        self._idle: list[tape.Player] = []

    def run(self, tensors: Sequence[Any], addresses: Sequence[int]) -> Any:
        # The driver reads a buffer of parameters while other threads run, so a call takes a player for itself.
        try:
            play: tape.Player | None = self._idle.pop()
        except IndexError:
            play = None if self._make_player is None else self._make_player()
        if play is None:
            return self._run_in_full(tensors)
        result = play(tensors, addresses)
        self._idle.append(play)
        return result

    def _run_in_full(self, tensors: Sequence[Any]) -> Any:
        generation, is_new, self._is_new = modes.generation, self._is_new, False
        if is_new or self._is_recorded or modes.steering:
            return self._function(*tensors)
        result, make_player = tape.record(self._function, tensors)
        if generation == modes.generation:  # or it may hold a route that another thread has forced meanwhile
            self._make_player, self._is_recorded = make_player, True
        return result
