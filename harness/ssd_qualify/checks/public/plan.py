"""Which seeds each suite draws, and which route their case belongs to.

An artifact files each case under a route that it launched. So a case's first draw is an anchor: a call for which the
bundle selects that route by itself. The others launch whatever the bundle selects for them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..cases import PRECISIONS, Cases, Check, Params, Scope, check
from . import promises
from .call import Call

_DTYPES = ("bf16", "fp16", "fp32")
_INTERPRETED = "sm_80"  # the target whose routes the interpreter selects
_SEEDS = 12  # of a case, after its anchor


Run = Callable[..., None]


class Host(NamedTuple):
    """The `slot` of a case's route, what an anchor `request`s of it, and the full suite's cases for each such route.

    `needs` are the slots of other operations that the function uses. A bundle from before those has no such function.
    `stand_ins` is for routes that each serve several dtypes. It maps any dtype that has another's routes to that one.
    """

    slot: str
    request: Params
    turns: int
    needs: tuple[str, ...] = ()
    stand_ins: Mapping[str, str] | None = None


def _bases(scope: Scope, host: Host, one: bool) -> list[Params]:
    """What is fixed in the cases of this route. With `one`, a single route of the operation has any."""
    slot, request, _, needs, stand_ins = host
    if slot not in scope.slots or not set(needs) <= {served for route in scope.table for served in route["slots"]}:
        return []
    scope = replace(scope, target=_INTERPRETED) if scope.target == "interpreter" else scope
    wanted = scope.options.precisions or PRECISIONS
    admitted = {dtype: {"dtype": (stand_ins or {}).get(dtype, dtype)} for dtype in _DTYPES}
    dtypes = [dtype for dtype in _DTYPES if dtype in wanted and scope.selectable(admitted[dtype])]
    dtypes, base = dtypes[: 1 if one else None], {}
    if scope.operation.startswith("scan"):
        request = base = {"dstate": 64 if one else scope.fit("dstate", 256)}
    elif scope.operation == "gemm":
        tf32 = any(row["admits"].get("precision") == "tf32" and scope.target in row["targets"] for row in scope.table)
        base = {"tf32": tf32 and "tf32" in wanted and scope.precision == "fp32"}
    if scope.operation != "stream" and stand_ins is None:  # its route has no dtype, and so is planned only once
        dtypes = [dtype for dtype in dtypes if dtype == scope.precision]
    hosted = (dtype for dtype in dtypes if scope.selectable(request | admitted[dtype])[:1] == [scope.route["name"]])
    return [{"dtype": dtype, **base} for dtype in hosted]


def _cases(scope: Scope, host: Host, subject: str, size: str, count: int, turns: int = 1, **params: Any) -> Cases:
    for base in _bases(scope, host, one="backend" in params or scope.suite == "interpreter"):
        for turn in range(turns):
            seeds = [f"anchor-{size}-{turn}", *(f"{size}-{turn * _SEEDS + index}" for index in range(count))]
            label, drawn = str(params.get("backend", turn)), {"base": base, "seeds": seeds, **params}
            label = label if host.stand_ins is None else f"{base['dtype']}-{label}"
            yield (f"{base['dtype']}-{label}", drawn) if subject == "stream" else (label, {"subject": subject, **drawn})


def public_checks(kind: type[Call], host: Host, name: str = "public") -> tuple[Check, ...]:
    """The rows of a plan for the random calls that `kind` draws."""
    held = "match their reference and keep their bits"
    return rows(partial(promises.eager, kind), partial(promises.compiled, kind), host, name, held)


def rows(run: Run, run_compiled: Run, host: Host, name: str, held: str) -> tuple[Check, ...]:
    operation = host.slot.partition(".")[0]
    subject, what = (operation, "the public function") if name == "public" else (name, f"the fused {name}")

    def usual(scope: Scope) -> Cases:
        if scope.suite == "full" and subject != "layer":
            return _cases(scope, host, subject, "usual", _SEEDS, host.turns)
        return _cases(scope, host, subject, "usual", {"full": 6, "quick": 2}.get(scope.suite, 0))

    def large(scope: Scope) -> Cases:
        return _cases(scope, host, subject, "large", 1 if operation.startswith(("scan", "stream")) else 2)

    def compiled(scope: Scope) -> Cases:
        yield from _cases(scope, host, subject, "usual", {"gemm": 3, "stream": 0}.get(subject, 1), backend="aot_eager")
        if subject == "layer":  # one operator each way, so inductor writes no sum of its own
            yield from _cases(scope, host, subject, "usual", 1, backend="inductor")

    calls = f"Seeded random calls of {what}, with no route forced,"
    return (
        check(run, usual, "full quick interpreter", f"{calls} {held}.", name=name),
        check(run, large, "full", f"{calls} {held} at sizes that take several waves.", name=f"{name}_large"),
        check(run_compiled, compiled, "full", f"{calls} have eager's bits when compiled.", name=f"{name}_compiled"),
    )
