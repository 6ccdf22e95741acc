"""Holds each drawn call to float64 and to the manual's promises about bits."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from .. import common
from ..cases import Params
from ..formats import stored
from ..memory import Guard
from ..trial import Failure, Skipped, Tensors, Trial
from .call import Call, Dice

LAYOUTS = ("dense", "aligned", "padded", "offset", "transposed", "sequence_major", "swapped")

# Nothing that inductor compiled for an earlier bundle may serve this one, and a worker starts no pool of its own.
_INDUCTOR = {"fx_graph_cache": False, "compile_threads": 1}


@contextlib.contextmanager
def drawn(trial: Trial, seed: str, described: object) -> Iterator[None]:
    """Forces no route, and names the seed and the call in whatever goes wrong."""
    trial.backward, trial.subject = False, "the call"  # a scan's outputs are judged beside its gradients
    try:
        with trial.instead(None):
            yield
        trial.settle()
    except Failure as failure:
        raise Failure(f"seed {seed}: {failure}\ndrawn: {described}", failure.coordinate) from failure
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise Failure(f"seed {seed}: a valid call raised {error!r:.600}\ndrawn: {described}") from error


def _placed(guard: Guard, call: Call, tensors: Tensors, layouts: Mapping[str, str]) -> Tensors:
    def place(name: str, tensor: torch.Tensor, layout: str) -> torch.Tensor:
        if layout != "swapped":
            return guard.place(name, tensor, layout, name in call.written)
        return place(name, tensor.mT, "dense").mT if tensor.dim() > 1 else place(name, tensor, "dense")

    return {name: place(name, tensor, layouts[name]) for name, tensor in tensors.items()}


def _copies(tensors: Tensors) -> Tensors:
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def _scaled(tensor: torch.Tensor) -> torch.Tensor:
    """Other values, with the same strides of 0."""
    return (stored(tensor) * 0.73).expand_as(tensor) if tensor.is_floating_point() else tensor


def _hold(trial: Trial, call: Call, layouts: Mapping[str, str]) -> None:
    dice, tensors = call.dice, call.tensors
    written = {name: tensors[name] for name in call.written if name in tensors}

    def judged(values: Tensors) -> tuple[Tensors, Tensors]:
        guard = Guard(trial)
        placed = _placed(guard, call, values, layouts)
        with guard.watching():
            results = call.run(placed)
        trial.record(results)
        call.judge(values, results)
        return placed, results

    placed, results = judged(tensors)
    if call.remembered:  # the first call's tensors are alive, so these have other addresses
        trial.subject = "a second call with new values"
        judged({name: _scaled(tensor) for name, tensor in tensors.items()})
        trial.subject = "the call"
    if call.replayed:
        others = _placed(Guard(trial), call, {name: _scaled(tensor) for name, tensor in tensors.items()}, layouts)
        _alive, guard = call.run(others), Guard(trial)
        with guard.watching():
            trial.expect_same("differs in a replayed call", call.run(_placed(guard, call, tensors, layouts)), results)
    repeats = dice.sized(1, 2, 20)
    common.expect_repeats(
        trial, lambda: call.run(placed | _placed(Guard(trial), call, written, layouts)), results, repeats
    )
    trial.expect_same("depends on the strides", call.run(_copies(tensors)), call.ignoring_strides(results))
    for got, expected in call.alone(results):
        trial.expect_same("differs from that of the same rows or sequence alone", got, expected)
    if not dice.anchor and dice.flip():
        # Equal values have equal roundings, which the bounds on a whole result do not allow for. So only bits count.
        name = dice.choice([name for name, t in tensors.items() if t.is_floating_point() and name not in written])
        axis, source = dice.randrange(tensors[name].dim()), tensors[name]
        views = tensors | {name: source.narrow(axis, 0, min(source.shape[axis], 1)).expand_as(source)}
        got, expected = call.run(views | _copies(written)), call.ignoring_strides(call.run(_copies(views)))
        trial.expect_same(f"depends on a stride of 0 along axis {axis} of {name}", got, expected)


def eager(kind: type[Call], trial: Trial, subject: str, base: Params, seeds: list[str]) -> None:
    for seed in seeds:
        dice = Dice(subject, base, seed)
        call = kind(trial, dice)
        among = ["dense"] if dice.anchor else dice.choice((["dense"], ["dense", "aligned"], LAYOUTS, LAYOUTS))
        layouts = {name: dice.choice(among) for name in call.tensors}
        with drawn(trial, seed, f"{call.spec!r} in {layouts}"):
            _hold(trial, call, layouts)
        if dice.large and trial.device.type == "cuda":  # other workers share the device
            torch.cuda.empty_cache()


def compile_whole(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    options: Any = _INDUCTOR if backend == "inductor" else None
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend, options=options)


class _CompiledBundle:
    def __init__(self, bundle: Any, backend: str) -> None:
        self._bundle, self._backend = bundle, backend

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return compile_whole(getattr(self._bundle, name), self._backend)


def _require_inductor(device: torch.device) -> None:
    """It needs a C compiler and Python's headers, and Triton for a GPU. The probe has nothing of the bundle in it."""
    try:
        compile_whole(lambda x: x + 1, "inductor")(torch.ones(8, device=device))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ImportError, OSError) as error:
        raise Skipped(f"torch.compile's inductor does not work on this host\n{error!r:.600}") from error


def compiled(kind: type[Call], trial: Trial, subject: str, base: Params, seeds: list[str], backend: str) -> None:
    if backend == "inductor":
        _require_inductor(trial.device)
    for seed in seeds:
        call = kind(trial, Dice(subject, base, seed))
        with drawn(trial, seed, repr(call.spec)):
            written = {name: call.tensors[name] for name in call.written if name in call.tensors}
            expected = call.run(call.tensors | _copies(written))
            trial.record(expected)
            torch.compiler.reset()
            with mock.patch.object(trial, "bundle", _CompiledBundle(trial.bundle, backend)):
                got = call.run(call.tensors | _copies(written))
            trial.expect_same(f"differs between eager and {backend}", got, expected)
