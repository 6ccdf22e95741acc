"""Artifacts as one HTML page, with no script and nothing to fetch. report.html has its layout."""

from collections.abc import Sequence
from typing import NamedTuple

from ..bundle import Json
from ..errors import printable
from ..text import cell
from . import fleet, summary


class Operation(NamedTuple):
    """A run's checks of one operation, and each route's number and cases of them, the failed routes first."""

    name: str
    checks: list[str]
    rows: list[tuple[int, Json, list[Json]]]
    failed: int  # routes


def render(documents: Sequence[Json]) -> str:
    """They speak of one bundle. Failed runs come first, and whatever passed is folded."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        # Of every value, before it is escaped. What a macro gives has been through both.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(cell(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    runs = sorted(documents, key=lambda document: (document["status"] == "pass", not document["qualified"]))
    used = {case["check"] for run in runs for route in run["routes"] for case in route["cases"]}
    checks = {name: text for run in runs for name, text in run["checks"].items() if name in used}
    return environment.get_template("report.html").render(
        runs=runs, standings=fleet.standings(runs), checks=checks, summary=summary, operations=_operations
    )


def _operations(document: Json) -> list[Operation]:
    used = {case["check"]: None for route in document["routes"] for case in route["cases"]}
    by_name: dict[str, list[str]] = {}
    for check in {**document["checks"], **used}:
        if check in used:
            by_name.setdefault(check.partition(".")[0], []).append(check)
    operations = [_operation(document, name, checks) for name, checks in by_name.items()]
    return sorted(operations, key=lambda operation: not operation.failed)


def _operation(document: Json, name: str, checks: list[str]) -> Operation:
    rows = [
        (number, route, cases)
        for number, route in enumerate(document["routes"])
        if (cases := [case for case in route["cases"] if case["check"] in checks])
    ]
    failed = {number for number, _, cases in rows if any(case["status"] in ("fail", "not-run") for case in cases)}
    return Operation(name, checks, sorted(rows, key=lambda row: row[0] not in failed), len(failed))
