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
    """Why these runs do not qualify each of the targets, or of the GPUs such as sm_89. It is empty if they do."""
    if problem := bundle_problem(documents):
        return [problem]
    return [problem for name in required if (problem := _shortfall(documents, name))]


def _shortfall(documents: Sequence[Json], name: str) -> str | None:
    """A GPU that loads another's code is judged by the runs on such a GPU alone."""
    targets = documents[0]["targets"]
    target = next((each for each, entry in targets.items() if name in spellings(each, entry["triton_target"])), None)
    subject = target or name
    if target is None:
        documents = [document for document in documents if name in _names_of_gpu(document)]
        if not documents:
            return f"no run was on such a GPU, and the bundle has no target {name!r}, only {', '.join(sorted(targets))}"
        target = documents[0]["target"]
    verdict = next(standing.verdict for standing in standings(documents) if standing.target == target)
    why = "a run of it failed" if verdict == FAILED else f"it was only {verdict}"
    return None if verdict == QUALIFIED else f"{subject} is not qualified: {why}"


def _names_of_gpu(document: Json) -> tuple[str, ...]:
    device, entry = document["device"], document["targets"].get(document["target"])
    if not (entry and device and device["backend"] == "cuda"):
        return ()
    return spellings(document["target"], entry["triton_target"], [device["architecture"]])
