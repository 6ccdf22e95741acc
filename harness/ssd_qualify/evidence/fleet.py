"""What several runs show together: the verdict on each target, and whether they let a release through."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..bundle import Json, spellings
from ..errors import Refusal
from . import summary

QUALIFIED, FAILED = "qualified", "failed"
# A target has the first of these that any run gives it, so no pass makes up for a failure on the same target.
VERDICTS = (FAILED, QUALIFIED, "executed", "emulated", "interpreted", "compiled")


@dataclass(frozen=True)
class Standing:
    """`runs` holds, for each verdict that the target has, the indices of the runs that give it."""

    target: str
    runs: dict[str, list[int]]
    note: str  # what the most complete of its qualifying runs skipped

    @property
    def verdict(self) -> str:
        return next(verdict for verdict in VERDICTS if verdict in self.runs)


def standings(documents: Sequence[Json]) -> list[Standing]:
    """Of one bundle's targets, the failed ones first."""
    found: dict[str, dict[str, list[int]]] = {}
    for index, document in enumerate(documents):
        for target in document["targets"]:
            found.setdefault(target, {}).setdefault(_verdict(document, target), []).append(index)
    each = [
        Standing(target, runs, _note([documents[index] for index in runs.get(QUALIFIED, ())]))
        for target, runs in found.items()
    ]
    return sorted(each, key=lambda standing: VERDICTS.index(standing.verdict))


def _verdict(document: Json, target: str) -> str:
    """A run in the interpreter has no target of its own, so its failure is that of each whose sources it ran."""
    status: str = document["targets"][target]["status"]
    is_own = target == document["target"]
    if document["status"] != "pass" and (is_own or status != "compiled"):
        return FAILED
    return QUALIFIED if is_own and document["qualified"] else status


def _note(qualifying: Sequence[Json]) -> str:
    fullest = min(qualifying, key=lambda document: document["counts"]["cases"]["skip"], default=None)
    return summary.skip_note(fullest) if fullest else ""


def bundle_problem(documents: Iterable[Json]) -> str | None:
    hashes = list(dict.fromkeys(document["nar_hash"] for document in documents))
    return f"the artifacts speak of {len(hashes)} bundles: {', '.join(hashes)}" if hashes[1:] else None


def require_one_bundle(documents: Iterable[Json]) -> None:
    if problem := bundle_problem(documents):
        raise Refusal(f"{problem}; name the runs of one")


def unmet(documents: Sequence[Json], required: Iterable[str]) -> list[str]:
    """Why these runs do not qualify each of the targets. It is empty if they do."""
    if problem := bundle_problem(documents):
        return [problem]
    names = {
        spelling: target
        for document in documents
        for target, entry in document["targets"].items()
        for spelling in spellings(target, entry["triton_target"])
    }
    verdicts = {standing.target: standing.verdict for standing in standings(documents)}
    problems = []
    for name in required:
        if name not in names:
            problems.append(f"the bundle has no target {name!r}, only {', '.join(sorted(verdicts))}")
        elif (verdict := verdicts[names[name]]) != QUALIFIED:
            why = "a run of it failed" if verdict == FAILED else f"it was only {verdict}"
            problems.append(f"{names[name]} is not qualified: {why}")
    return problems
