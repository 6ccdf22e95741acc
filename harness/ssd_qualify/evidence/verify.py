"""Checks a recorded run: that it is intact, agrees with itself, and speaks of a given bundle."""

import collections
from pathlib import Path

from ..bundle import Json, Variant, all_routes, download, nar, read_every_variant, transfer
from ..errors import Refusal
from ..run.results import STATUSES
from . import artifact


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
    return _false_claim(document) if document["qualified"] else None


def _false_claim(document: Json) -> str | None:
    """The schema already demands of a qualifying run that it passed the whole full suite on a device."""
    target = document["targets"].get(document["target"], {})
    ran = sum(route["ran"] for route in document["routes"])
    if target.get("status") != "executed" or not 0 < target["routes"] == target["routes_run"] == ran:
        return f"it claims to qualify {document['target']}, but did not execute all of its routes"
    return None


def check_bundle(document: Json, bundle: Path) -> list[str]:
    """Returns what was shown. The bundle may lie anywhere: this compares contents, not where they came from."""
    if not bundle.is_file():
        return _check_folder(document, bundle)
    with transfer.unpacked(bundle) as (tree, record):  # unlike a download, an export is never a part of a bundle
        line = _check_whole(document, record.nar_hash, bundle)
        _check_routes(document, read_every_variant(tree), True, bundle)
    return [line]


def _check_folder(document: Json, bundle: Path) -> list[str]:
    root = download.variants_folder(bundle)
    variants = read_every_variant(root)
    whole = variants.keys() >= document["provenance"]["variants"].keys()
    if whole:
        # What is not a download must be as built to the letter: no link, and no bytecode.
        found = nar.hash_of(download.as_built(root) if root.name == download.BUILD else root)
        lines = [_check_whole(document, found, bundle)]
    else:
        lines = [_check_variant(document, variant) for variant in variants.values()]
        for metadata in root.glob("*/metadata.json"):  # `kernels` could load that one instead
            if metadata.parent not in [variant.path for variant in variants.values()]:
                raise Refusal(f"{metadata.parent} is incomplete, or is no variant of the artifact's bundle")
    _check_routes(document, variants, whole, bundle)
    bytecode = [file for variant in variants.values() for file in variant.path.rglob("*.pyc")]
    if bytecode:
        lines.append(f"{len(bytecode)} files of bytecode in {download.BYTECODE} folders were not checked.")
    if any((variant.path / download.SIGSTORE).exists() for variant in variants.values()):
        lines.append(f"{download.SIGSTORE} was not checked; `sigstore verify identity` does that.")
    return lines


def _check_whole(document: Json, found: str, bundle: Path) -> str:
    if found != document["nar_hash"]:
        raise Refusal(f"the artifact speaks of another bundle: {document['nar_hash']}, while {bundle} is {found}")
    return f"It speaks of this bundle, {found}."


def _check_variant(document: Json, variant: Variant) -> str:
    name, recorded = variant.path.name, document["provenance"]["variants"].get(variant.backend)
    if recorded is None:
        raise Refusal(f"the artifact speaks of another bundle, which has no {name}")
    if name not in document["software"]:
        others = ", ".join(f"torch-{backend}" for backend in document["provenance"]["variants"])
        raise Refusal(f"this artifact has only a hash of the whole bundle; download all of {others} to check them")
    found = download.variant_hash(variant.path)
    if found != document["software"][name]:
        raise Refusal(
            f"the artifact speaks of another bundle, or a file was changed: its {name} is "
            f"{document['software'][name]}, while {variant.path} is {found}"
        )
    ran = any(route["variant"] == variant.backend for route in document["routes"])
    return f"{name} is that of its bundle, {document['nar_hash']}{'' if ran else ', but this run did not run it'}."


def _check_routes(document: Json, variants: dict[str, Variant], whole: bool, bundle: Path) -> None:
    routes = all_routes(variants)
    targets = {target for variant in variants.values() for target in variant.targets}
    for route in document["routes"]:
        built = routes.get(route["name"], {}).get("objects", {})
        for code in route["objects"]:
            if (whole or code["target"] in targets) and built.get(code["target"], {}).get("sha256") != code["sha256"]:
                raise Refusal(f"the artifact's code for {route['name']} on {code['target']} is not that of {bundle}")
    if document["qualified"]:
        recorded = {route["name"] for route in document["routes"]}
        for name, route in routes.items():
            if document["target"] in route["objects"] and name not in recorded:
                raise Refusal(f"the artifact claims to qualify {document['target']}, but leaves out {name}")


def check_abi_proof(document: Json, path: Path) -> None:
    if artifact.read(path, artifact.ABI_PROOF)["digest"] != document["abi_proof"]["digest"]:
        raise Refusal(f"{path} is the ABI proof of another run")
