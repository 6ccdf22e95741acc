"""Remembers what was planned for a call, so that the next like it needs no checks and no planning.

The host's time is most of the time of a small call, and reading ten tensors' properties in Python takes longer than a
launch. So torch's own guards compare them. A plan holds no tensor, and depends on addresses only by their alignment.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from . import modes
from .torch_compat import ORDINARY, guard_of, is_lazy, may_have_tangents

ALIGNMENT = 16  # bytes. No plan may tell apart addresses that are a multiple of this apart.
_CAPACITY, _LAYOUTS = 4096, 16  # keys, and plans under each

_known: dict[Hashable, tuple[tuple[Callable[..., bool], Any], ...]] = {}
NOTHING: tuple[Any, list[int], None] = None, [], None


def find(tensors: Sequence[Any], options: Hashable, main: int = 0) -> tuple[Any, list[int], Any]:
    """A call's plan or None, its tensors' addresses with 0 for None, and what `keep` takes. That is None if the call
    must go the long way.

    Nothing need be checked. `options` must tell apart operations, and all else that their checks or plans tell apart:
    2.0 from 2+0j, and 0.0 from -0.0. The caller rules out `is_observed()`, unless it is below the dispatcher.

    Plans are filed by the shapes of the tensor at `main` and the next, which are not optional, and of the last.
    """
    generation = modes.generation
    if modes.steering or modes.tapes or may_have_tangents():  # a tape would miss the launches of a plan
        return NOTHING
    present, addresses, offsets = [], [], []
    try:
        for tensor in tensors:
            if tensor is None:
                addresses.append(0)
                offsets.append(-1)
            elif type(tensor) in ORDINARY and not tensor.is_nested:
                address = tensor.data_ptr()
                present.append(tensor)
                addresses.append(address)
                offsets.append(address % ALIGNMENT)
            else:
                return NOTHING
        shapes = tensors[main].shape, tensors[(main + 1) % len(tensors)].shape, present[-1].shape
        key = options, shapes, torch.is_grad_enabled(), *offsets
        for guard, plan in _known.get(key, ()):
            if guard(*present):
                return plan, addresses, (key, present, generation)
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        return NOTHING
    return None, addresses, None if any(map(is_lazy, present)) else (key, present, generation)


def keep(vacancy: tuple[Hashable, list[torch.Tensor], int], plan: Any) -> None:
    key, tensors, generation = vacancy
    if generation != modes.generation:  # the plan may hold a route that another thread has forced meanwhile
        return
    guard = guard_of(*tensors)
    if not guard(*tensors):  # one of them comes twice
        guards = [guard_of(tensor) for tensor in tensors]

        def guard(*others: torch.Tensor) -> bool:
            return all(each(other) for each, other in zip(guards, others))

    if len(_known) >= _CAPACITY:
        _known.clear()
    _known[key] = ((guard, plan), *_known.get(key, ()))[:_LAYOUTS]
