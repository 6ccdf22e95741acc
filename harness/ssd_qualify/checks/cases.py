"""What goes into a plan."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

PRECISIONS = ("bf16", "fp16", "fp32", "tf32")
SUITES = ("quick", "full", "sanitizer", "interpreter", "emulator")
K_CASES = (0, 1, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 65, 97, 129, 257)
TAIL_CASES = (1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)

Params = dict[str, Any]
Cases = Iterator[tuple[str, Params]]
Route = Mapping[str, Any]


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the suite."""

    suite: str = "full"
    ops: tuple[str, ...] | None = None
    precisions: tuple[str, ...] | None = None
    k_cases: tuple[int, ...] | None = None
    tail_cases: tuple[int, ...] | None = None
    repeat: int | None = None


@dataclass(frozen=True)
class Scope:
    """One route, in one of its operations and precisions, as a check sees it when it plans.

    `first` marks the first route of each operation. The interpreter has time for most checks on that one alone.
    """

    route: Route
    operation: str
    precision: str
    table: Sequence[Route]
    target: str
    options: Options
    first: bool

    @property
    def suite(self) -> str:
        return self.options.suite

    @property
    def full(self) -> bool:
        return self.suite == "full"

    @property
    def backward(self) -> bool:
        return self.operation.endswith("_backward")

    @property
    def roomy(self) -> bool:
        """Kernels run at full speed, not under the sanitizer, the interpreter or the emulator."""
        return self.suite in ("quick", "full")

    @property
    def slots(self) -> set[str]:
        return {slot for slot in self.route["slots"] if slot.partition(".")[0] == self.operation}

    @property
    def is_twin(self) -> bool:
        return self.target in self.route["twin_on"]

    @property
    def repeat(self) -> int:
        return self.options.repeat or {"full": 100, "quick": 10}.get(self.suite, 1)

    def serves(self, slot: str) -> bool:
        """Whether any route does. A bundle with none is from before the functions that came with that slot."""
        return any(slot in route["slots"] for route in self.table)

    def fit(self, key: str, wanted: int) -> int:
        """The size nearest to `wanted` that the route admits."""
        admits = self.route["admits"]
        return int(admits.get(key, min(wanted, admits.get(f"max_{key}", wanted))))

    def selectable(self, request: Mapping[str, Any]) -> list[str]:
        """The routes that compete for this route's slots and admit `request`, in order of preference."""
        return [
            other["name"]
            for other in self.table
            if self.target in other["targets"] and self.slots & set(other["slots"]) and admits(other, request)
        ]


Planner = Callable[[Scope], Cases]


def admits(route: Route, request: Mapping[str, Any]) -> bool:
    return all(
        request.get(key[4:], wanted) <= wanted if key.startswith("max_") else request.get(key, wanted) == wanted
        for key, wanted in route["admits"].items()
    )


@dataclass(frozen=True)
class Check:
    """`cases` gives a label and parameters for each case. `run` takes a Trial and those parameters."""

    name: str
    description: str
    cases: Planner
    run: Callable[..., None]
    suites: frozenset[str]
    exclusive: bool

    def applies(self, scope: Scope) -> bool:
        return scope.suite in self.suites or (scope.suite == "interpreter" and scope.first and "first" in self.suites)


def check(
    run: Callable[..., None],
    cases: Planner,
    suites: str,
    description: str | None = None,
    *,
    name: str | None = None,
    exclusive: bool = False,
) -> Check:
    """`suites` names those that run it. "first" is the interpreter suite, on the first route of an operation."""
    description = description or description_of(run)
    return Check(name or run.__name__, description, cases, run, frozenset(suites.split()), exclusive)


def description_of(function: Callable[..., Any]) -> str:
    """The first paragraph of its docstring."""
    return " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
