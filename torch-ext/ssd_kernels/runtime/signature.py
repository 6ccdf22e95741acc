"""Derives an operator's schema from the NamedTuple that holds a call's checked arguments, and converts between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

SymInt = int  # annotates an integer that a compiled graph need not fix

_TYPES = {"torch.Tensor": "Tensor", "torch.dtype": "ScalarType", "Sequence[float]": "float[]", "Sequence[int]": "int[]"}


def _annotations(fields: Any) -> dict[str, str]:
    return {name: getattr(hint, "__forward_arg__", hint) for name, hint in fields.__annotations__.items()}


def _schema_type(annotation: str) -> str:
    declared, optional, _ = annotation.partition(" | None")
    return _TYPES.get(declared, declared) + "?" * bool(optional)


class Signature:
    """An operator takes `given`, and then the fields of `call`. In both, the tensors come first.

    call:     the NamedTuple, in a module whose annotations are postponed. It may have methods, but no properties,
              which torch 2.8 cannot compile.
    given:    schema types by name, such as a backward pass's upstream gradients.
    writes:   fields that are changed in place.
    omits:    fields that the operator lacks. They get their defaults, or None.
    options:  the class of the last field, if that is a NamedTuple whose own fields stand in for it.
    """

    def __init__(
        self,
        call: Any,
        *,
        given: Mapping[str, str] | None = None,
        writes: Sequence[str] = (),
        omits: Sequence[str] = (),
        options: Any = None,
    ) -> None:
        self.call, self.given, self._options = call, dict(given or {}), options
        fields = {name: _schema_type(annotation) for name, annotation in _annotations(call).items()}
        self.tensors = sum(declared.startswith("Tensor") for declared in fields.values())
        self.given_tensors = sum(declared.startswith("Tensor") for declared in self.given.values())
        self.writes = tuple(call._fields.index(name) for name in writes)
        self.names = tuple(name for name in fields if name not in omits)
        self._kept = tuple(call._fields.index(name) for name in self.names)
        self._omitted = [(place, call._field_defaults.get(name)) for place, name in enumerate(fields) if name in omits]

        fields.update({name: f"Tensor({alias}!)" for name, alias in zip(writes, "abcdefgh")})
        parameters = {**self.given, **{name: fields[name] for name in self.names}}
        if options:
            parameters.popitem()
            parameters.update({name: _schema_type(each) for name, each in _annotations(options).items()})
        self.parameters = ", ".join(f"{declared} {name}" for name, declared in parameters.items())

    def flatten(self, call: Any, given: Sequence[Any]) -> list[Any]:
        """The operator's arguments."""
        arguments = [*given, *[call[place] for place in self._kept]]
        return arguments if self._options is None else [*arguments[:-1], *arguments[-1]]

    def gather(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The inverse of `flatten`: the call, and then what was given."""
        given, values = arguments[: len(self.given)], list(arguments[len(self.given) :])
        if self._options is not None:
            last = len(self._kept) - 1
            values[last:] = [self._options(*values[last:])]
        for place, default in self._omitted:
            values.insert(place, default)
        return self.call(*values), *given
