"""An operation, declared once: its operator, fake, gradient, CPU path and override.

A public function checks its arguments, puts them in the operation's `Call`, and calls the `Operation`. From there:

    Operation.__call__    the torch.library operator if anything observes the call, else straight on
    Gradient.record       if autograd needs the call
    Operation.run         the user's override, if one is installed
    cpu or gpu            or a `Replay` of `gpu`

`Operation.check_and_call` skips the checks too, for a call that is like an earlier one.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from operator import is_not, itemgetter
from typing import Any

import torch

from . import dry_run, modes, overrides, plan_cache
from .device import has_cpu_path
from .replay import Replay
from .signature import Signature
from .torch_compat import below_autograd, is_observed, needs_gradient

# The package's name, so that two bundles can be loaded side by side.
NAMESPACE = re.sub(r"\W", "_", __package__.rpartition(".")[0])
OPERATIONS: dict[str, Operation] = {}  # by the operator's qualified name

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_increment_version = torch.autograd.graph.increment_version


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Returns the operator."""
    _library.define(name + schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


class Gradient:
    """What becomes of a call that autograd needs. gradients.py has the kinds."""

    operation: Operation

    def attach(self, operation: Operation) -> None:
        self.operation = operation

    def check(self, call: Any) -> None:
        """Raises, before any launch, if the call is refused."""

    def record(self, run: Callable[..., Any], call: Any, *given: Any) -> Any:
        """Returns `run(call, *given)`, with its history."""
        raise NotImplementedError


class Operation:
    """`fake`, `gpu` and `cpu` take `(call, *given)`, as `signature` describes them, and return new tensors.

    name:      of the operator. The call's first tensor gives the device.
    returns:   "Tensor", "Tensor[]", or "()" for an operator whose result is the tensor that it writes.
    fake:      gives empty results.
    cpu:       plain PyTorch. It stands below the operator, and so has `gradient` too, unless `cpu_is_traced`.
               Then autograd and compilers see its steps instead.
    slots:     the prefixes of the slots that `gpu` launches. A route forced for one refuses CPU tensors.
    override:  the name by which `override_route` replaces it.
    built_on:  an operation that `cpu` calls, whose override must serve this one too. `cpu` then takes every device.
    replays:   whether the plan cache replays `gpu`, and that of a `BackwardPass`. Their steps must then follow from
               the options, and the tensors' shapes, strides, dtypes, device and alignment. The first two tensors that
               are not written may not be optional.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        returns: str,
        *,
        fake: Callable[..., Any],
        gpu: Callable[..., Any],
        cpu: Callable[..., Any] | None,
        gradient: Gradient,
        cpu_is_traced: bool = False,
        slots: Sequence[str] | None = None,
        override: str | None = None,
        built_on: Operation | None = None,
        replays: bool = False,
    ) -> None:
        self.name, self.signature, self.fake, self.gradient = name, signature, fake, gradient
        self.slots, self.override = (name,) if slots is None else tuple(slots), override
        self.replays, self._gpu_in_full, self._gpu = replays, gpu, self._run_remembered if replays else gpu
        self._built_on, self._has_result = built_on, returns != "()"
        self._cpu, self._traced_cpu = None if cpu_is_traced else cpu, cpu if cpu_is_traced else None
        self._tensors, self._given_tensors = signature.tensors, signature.given_tensors
        self._written = itemgetter(*signature.writes) if signature.writes else None
        self._main = min(set(range(signature.tensors + 1)) - set(signature.writes))

        self.kernel = functools.partial(self._as_operator, self.run)
        schema = f"({signature.parameters}) -> {returns}"
        self.operator = define(name, schema, self.kernel, lambda *arguments: self._as_operator(fake, *arguments))
        # torch's register_autograd would drop a forward-mode tangent, and takes no operator that writes to an input.
        _library.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        OPERATIONS[f"{NAMESPACE}::{name}"] = self
        gradient.attach(self)

    def __call__(self, call: Any, *given: Any) -> Any:
        """Takes the cheapest way that still shows the call to whatever needs it. The dispatcher triples host time."""
        if self._traced_cpu is not None and has_cpu_path(call[0]):
            self._refuse_forcing()
            return self._traced_cpu(call)
        tensors = self.tensors(call, given) if given else call[: self._tensors]
        is_recorded = needs_gradient(tensors)
        if is_recorded:
            self.gradient.check(call)
        if is_observed(tensors):
            result = self.operator(*self.signature.flatten(call, given))
            return result if self._has_result else call[self.signature.writes[0]]
        return self.gradient.record(self.run, call, *given) if is_recorded else self.run(call, *given)

    def check_and_call(self, check: Callable[..., Any], call: Any, *facts: Hashable) -> Any:
        """`self(check(call, *facts))`, for an operation that `replays`. Its options are plain values already.

        `check` is left out if it has passed a call that the plan cache takes for the same, and changed no tensor of it.
        """
        if is_observed():
            return self(check(call, *facts))
        tensors = call[: self._tensors]
        key = self, check, facts, repr(call[self._tensors :])  # 0.0 equals -0.0
        plan, addresses, vacancy = plan_cache.find(tensors, key, self._main)
        if plan is None:
            call = check(call, *facts)
            if vacancy is None or not self.goes_straight_to_gpu(call) or any(map(is_not, tensors, call)):
                return self(call)
            plan = self._replay(call, ()), call[self._tensors :], needs_gradient(tensors)
            plan_cache.keep(vacancy, plan)
        replay, options, is_recorded = plan
        if not is_recorded:
            return self._after_writing(call, replay.run(tensors, addresses))
        call = self.signature.call(*tensors, *options)
        self.gradient.check(call)
        return self.gradient.record(lambda _: self._after_writing(call, replay.run(tensors, addresses)), call)

    def run(self, call: Any, *given: Any) -> Any:
        """Below autograd and the dispatcher."""
        if modes.overrides:
            result = self._run_overridden(call, given)
        else:
            result = self._run_on_cpu(call, given) if has_cpu_path(call[0]) else self._gpu(call, *given)
        return self._after_writing(call, result)

    def goes_straight_to_gpu(self, call: Any, *given: Any) -> bool:
        """Whether nothing but autograd stands between this call and `gpu`, so that a shortcut may serve it."""
        return not (modes.overrides or has_cpu_path(call[0]) or is_observed(self.tensors(call, given)))

    def tensors(self, call: Any, given: Sequence[Any] = ()) -> tuple[Any, ...]:
        return *given[: self._given_tensors], *call[: self._tensors]

    def _after_writing(self, call: Any, result: Any) -> Any:
        if self._written:
            _increment_version(self._written(call))
        return result

    def _run_remembered(self, call: Any, *given: Any) -> Any:
        tensors = *call[: self._tensors], *given[: self._given_tensors]
        options = repr((call[self._tensors :], given[self._given_tensors :]))
        replay, addresses, vacancy = plan_cache.find(tensors, (self, options), self._main)
        if replay is None:
            if vacancy is None:
                return self._gpu_in_full(call, *given)
            replay = self._replay(call, given)
            plan_cache.keep(vacancy, replay)
        return replay.run(tensors, addresses)

    def _replay(self, call: Any, given: Sequence[Any]) -> Replay:
        """Of calls with these options. It takes the call's tensors, and then those that are given."""
        count, options, others = self._tensors, call[self._tensors :], given[self._given_tensors :]
        gpu, make = self._gpu_in_full, self.signature.call
        return Replay(lambda *tensors: gpu(make(*tensors[:count], *options), *tensors[count:], *others))

    def _as_operator(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*self.signature.gather(arguments))
        return result if self._has_result else None

    def _autograd_kernel(self, keys: Any, *arguments: Any) -> Any:
        call, *given = self.signature.gather(arguments)
        if not needs_gradient(self.tensors(call, given)):
            return below_autograd(self.operator, keys, arguments)
        self.gradient.check(call)
        return self.gradient.record(lambda *_: below_autograd(self.operator, keys, arguments), call, *given)

    def _run_stock(self, call: Any, *given: Any) -> Any:
        return self._run_on_cpu(call, given) if has_cpu_path(call[0]) else self._gpu(call, *given)

    def _run_overridden(self, call: Any, given: Sequence[Any]) -> Any:
        if self._built_on and self._cpu and self._built_on.override in modes.overrides:
            return self._cpu(call, *given)
        return overrides.serve(self.override, self.signature, self._run_stock, self.fake, call, given)

    def _run_on_cpu(self, call: Any, given: Sequence[Any]) -> Any:
        if self._cpu is None:
            raise ValueError(f"the operator {self.name} takes no CPU tensors; call its public function")
        self._refuse_forcing()
        if dry_run.choices() is not None:  # there is no route to note, and the tensors hold no values
            raise dry_run.Settled
        return self._cpu(call, *given)

    def _refuse_forcing(self) -> None:
        for slot, route in list(modes.forced.items()):
            if slot.partition(".")[0] in self.slots:
                raise ValueError(
                    f"the forced route {route.name} cannot serve this call: its tensors are on the CPU, where plain "
                    "PyTorch runs; move them to a GPU, or start Python with TRITON_INTERPRET=1"
                )
