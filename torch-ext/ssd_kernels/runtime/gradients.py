"""The kinds of gradient that an `Operation` may declare. With each, a gradient is given or refused, never dropped."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .operation import Gradient, Operation, define
from .signature import Signature
from .torch_compat import Tensors, direct_apply, is_transforming, may_record_write, needs_gradient


class Formula(Gradient):
    """A subclass says what a call saves, and how the gradients follow from that."""

    def save(self, ctx: Any, call: Any, results: Any) -> None:
        raise NotImplementedError

    def differentiate(self, ctx: Any, gradients: Tensors) -> Tensors:
        """From those of the results, those of the call's tensors. Any at the end may be left out."""
        raise NotImplementedError

    def attach(self, operation: Operation) -> None:
        super().attach(operation)
        save, differentiate = self.save, self.differentiate

        def forward(ctx: Any, *inputs: Any) -> Any:
            run, call = inputs[-1]
            results = run(call)
            save(ctx, call, results)
            return tuple(results) if isinstance(results, list) else results

        def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
            found = differentiate(ctx, gradients)
            return *found, *[None] * (operation.signature.tensors + 1 - len(found))

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function: Any = type(operation.name, (torch.autograd.Function,), members)
        self._apply, self._tensors = direct_apply(self._function), operation.signature.tensors

    def record(self, run: Callable[..., Any], call: Any, *given: Any) -> Any:
        results = (self._function.apply if is_transforming() else self._apply)(*call[: self._tensors], (run, call))
        return list(results) if isinstance(results, tuple) else results


class BackwardPass(Formula):
    """The gradient is a second operation, <name>_backward, of the same call. It has no gradient itself.

    public:    what a user calls the operation.
    given:     the schema of what `upstream` returns.
    gpu, cpu:  take `(call, *given)`, and return a gradient for each tensor that `differentiated` does, in order.
               Any None among them is passed over.
    """

    def __init__(
        self,
        public: str,
        given: Mapping[str, str],
        *,
        gpu: Callable[..., Tensors],
        cpu: Callable[..., Tensors] | None = None,
        omits: Sequence[str] = (),
        override: str | None = None,
    ) -> None:
        self._public, self._given, self._omits, self._override = public, given, omits, override
        self._gpu, self._cpu = gpu, cpu

    def kept(self, call: Any, results: Any) -> torch.Tensor | None:
        """A result to save beside the call's tensors."""
        return None

    def upstream(self, call: Any, gradients: Tensors, kept: Any, needed: Sequence[bool]) -> Sequence[Any]:
        """What the backward pass is given. The first of `gradients` is never None. `needed` goes by tensor."""
        return *gradients, *[None] * (len(self._given) - len(gradients))

    def differentiated(self, call: Any, *given: Any) -> Tensors:
        """The call's tensors, with None for each that gets no gradient."""
        return [each if each is not None and each.is_floating_point() else None for each in call[: self._tensors]]

    def attach(self, operation: Operation) -> None:
        super().attach(operation)
        name = f"{operation.name}_backward"
        self.backward = Operation(
            name,
            Signature(operation.signature.call, given=self._given, omits=self._omits),
            "Tensor[]",
            fake=lambda *inputs: [each.new_empty(each.shape) for each in _present(self.differentiated(*inputs))],
            gpu=lambda *inputs: _present(self._gpu(*inputs)),
            cpu=None if (cpu := self._cpu) is None else lambda *inputs: _present(cpu(*inputs)),
            gradient=NoBackward(f"{self._public} has no second derivative"),
            slots=(*operation.slots, name),
            override=self._override,
            replays=operation.replays,
        )

    def save(self, ctx: Any, call: Any, results: Any) -> None:
        ctx.save_for_backward(self.kept(call, results), *call[: self._tensors])
        ctx.options = call[self._tensors :]
        ctx.set_materialize_grads(False)

    def differentiate(self, ctx: Any, gradients: Tensors) -> Tensors:
        kept, *tensors = ctx.saved_tensors
        call = self.operation.signature.call(*tensors, *ctx.options)
        if gradients[0] is None:
            empty = self.operation.fake(call)
            gradients = (empty[0] if isinstance(empty, list) else empty).zero_(), *gradients[1:]
        return self.of(call, *self.upstream(call, gradients, kept, ctx.needs_input_grad))

    def of(self, call: Any, *given: Any) -> Tensors:
        """Runs the backward pass, and returns a gradient or None for each of the call's tensors."""
        found = iter(self.backward(call, *given))
        return [None if tensor is None else next(found) for tensor in self.differentiated(call, *given)]


def _present(tensors: Tensors) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


class Refused(Gradient):
    """The call raises ValueError."""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal

    def check(self, call: Any) -> None:
        raise ValueError(self._refusal)


class NoBackward(Gradient):
    """The call works, since models decode with gradients enabled. A backward pass through its results raises.

    So does one through the state, if the operation writes one. `state_from` are the fields that go into that.
    """

    def __init__(self, refusal: str, state_from: Sequence[str] = ()) -> None:
        self._refusal, self._state_from = refusal, state_from

    def record(self, run: Callable[..., Any], call: Any, *given: Any) -> Any:
        sources = [getattr(call, name) for name in self._state_from]
        states = [call[place] for place in self.operation.signature.writes]
        is_tracked = bool(states) and needs_gradient((*states, *sources)) and all(map(may_record_write, states))
        with torch.set_grad_enabled(is_tracked):  # a compiler takes the write to be recorded if this is on
            found = run(call, *given)
        results = [result.detach() for result in (found if isinstance(found, list) else [found])]
        for result in results:
            refuse_backward(result, self._refusal, self.operation.tensors(call, given))
        if is_tracked:
            for state in states:
                refuse_backward(state, self._refusal, sources)
        elif needs_gradient(sources):
            warnings.warn(
                f"{self._refusal}. Autograd cannot record the write to this state, which is a leaf that requires a "
                "gradient, or a view from unbind, split or no_grad. A backward pass through the state will leave out "
                "the new token; decode under torch.no_grad().",
                stacklevel=2,
            )
        return results if isinstance(found, list) else results[0]


def refuse_backward(written: torch.Tensor, refusal: str, sources: Tensors) -> torch.Tensor:
    """Tells autograd that `written` was filled from `sources`, by a step whose backward pass raises."""
    return _Refusal.apply(written, refusal, *sources)  # type: ignore[no-any-return]


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, refusal: str, *sources: torch.Tensor | None) -> torch.Tensor:
        ctx.mark_dirty(written)
        ctx.refusal = refusal
        ctx.forms = [None if each is None else (each.shape, each.dtype) for each in (written, None, *sources)]
        return written

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        zero = _refuse_gradient(gradient.detach(), ctx.refusal)
        forms = zip(ctx.forms, ctx.needs_input_grad)
        return tuple(zero.to(form[1]).expand(form[0]) if needed else None for form, needed in forms)


def _zero_or_refuse(gradient: torch.Tensor, refusal: str) -> torch.Tensor:
    """A compiled graph gives zeros to the results that a loss does not use. Those have a right answer."""
    if gradient.any():
        raise NotImplementedError(refusal)
    return gradient.new_zeros(())


# An operator, since a compiler traces backward passes that never run.
_refuse_gradient = define(
    "refuse_gradient", "(Tensor gradient, str refusal) -> Tensor", _zero_or_refuse, lambda like, _: like.new_empty(())
)
