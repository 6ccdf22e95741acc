"""Checks a recorded run: that it is intact, agrees with itself, and speaks of a given bundle."""

from __future__ import annotations

import collections
from pathlib import Path

from . import artifact, nar
from .bundle import Json, all_routes, bundle_root, read_variants
from .errors import Refusal
from .results import STATUSES


def read_artifact(path: Path) -> Json:
    document = artifact.read(artifact.locate(path))
    contradiction = _contradiction(document)
    if contradiction:
        raise Refusal(f"{path} was edited: {contradiction}")
    return document


def _contradiction(document: Json) -> str | None:
    routes = document["routes"]
    for route in routes:
        if route["result_digest"] != artifact.route_digest(route["cases"]):
            return f"the cases of {route['name']} do not have its result digest"
    if document["result_digest"] != artifact.run_digest(routes):
        return "its routes do not have its result digest"
    statuses = collections.Counter(case["status"] for route in routes for case in route["cases"])
    counts = document["counts"]
    if any(counts["cases"][status] != statuses[status] for status in STATUSES):
        return "its counts are not those of its cases"
    complete = counts["routes"]["expected"] == len(routes) and counts["cases"]["expected"] == statuses.total()
    sound = complete and not (statuses["fail"] or statuses["not-run"] or document["problems"])
    if document["status"] == "pass" and not sound:
        return "it says that the run passed, but its cases or problems say otherwise"
    return None


def check_bundle(document: Json, bundle: Path) -> None:
    """The bundle may lie anywhere: this compares contents, and makes no claim about where they came from."""
    routes = all_routes(read_variants(bundle))
    found = nar.hash_of(bundle_root(bundle))
    if found != document["nar_hash"]:
        raise Refusal(f"the artifact speaks of another bundle: {document['nar_hash']}, while {bundle} is {found}")
    for route in document["routes"]:
        built = routes.get(route["name"], {}).get("objects", {})
        for code in route["objects"]:
            if built.get(code["target"], {}).get("sha256") != code["sha256"]:
                raise Refusal(f"the artifact's code for {route['name']} on {code['target']} is not that of {bundle}")
    if document["qualified"]:
        recorded = {route["name"] for route in document["routes"]}
        for name, route in routes.items():
            if document["target"] in route["objects"] and name not in recorded:
                raise Refusal(f"the artifact claims to qualify {document['target']}, but leaves out {name}")


def check_abi_proof(document: Json, path: Path) -> None:
    if artifact.read(path, artifact.ABI_PROOF)["digest"] != document["abi_proof"]["digest"]:
        raise Refusal(f"{path} is the ABI proof of another run")
