"""Check that artifacts are intact, which bundle they speak of, and which targets they qualify."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..bundle import Json
from ..errors import FAILED, PASSED, Refusal
from ..evidence import artifact, fleet, signing, summary, verify
from ..text import one_line, table
from . import options
from .options import path

_OF_A_RUN = ("digest", "nar_hash", "status", "qualified", "partial", "suite", "target", "device", "counts")


def add_arguments(parser: ArgumentParser) -> None:
    options.add_artifacts(parser)
    options.add_report(parser)
    text = "exit with 1 unless the artifacts, all of one bundle, qualify these targets, such as sm_90a,gfx942"
    options.add_list(parser, "--require-qualified", str.lower, text)
    parser.add_argument("--bundle", type=path, metavar="PATH", help="the bundle, export or download each must speak of")
    parser.add_argument("--driver-abi-proof", type=path, metavar="FILE", help="the proof it must be written with")
    options.add_trusted_key(parser)
    parser.add_argument("--signature", type=path, metavar="FILE", help="default: beside it, ending in .dsse.json")


def execute(given: Namespace) -> int:
    for option, value in {"--signature": given.signature, "--driver-abi-proof": given.driver_abi_proof}.items():
        if value and given.artifacts[1:]:
            raise Refusal(f"{option} belongs to one artifact, and {len(given.artifacts)} were given")
    documents = [verify.read_artifact(file) for file in given.artifacts]
    runs = [_check(file, document, given) for file, document in zip(given.artifacts, documents, strict=True)]
    required = list(dict.fromkeys(given.require_qualified or ()))
    problems = fleet.unmet(documents, required) if required else []
    passed = not problems and all(document["status"] == "pass" for document in documents)
    is_one_bundle = not fleet.bundle_problem(documents)
    standings = fleet.standings(documents) if is_one_bundle else []
    report = {
        "status": "pass" if passed else "fail",
        "nar_hash": documents[0]["nar_hash"] if is_one_bundle else None,
        "required": required,
        "problems": problems,
        "targets": {each.target: {"verdict": each.verdict, "note": each.note.strip()} for each in standings},
        "artifacts": runs,
    }
    options.show_report(given, report, _describe)
    return PASSED if passed else FAILED


def _check(file: Path, document: Json, given: Namespace) -> Json:
    """Raises a refusal unless all that was asked of this artifact holds."""
    lines, signer = [f"The artifact fits its schema and has its digest, {document['digest']}."], None
    signature = given.signature or artifact.find(artifact.signature_path(file))
    if given.trusted_key:
        signer = signing.check_signature(document, signature, signing.read_public_keys(given.trusted_key))
        lines.append(f"It is signed by the key in {signer}.")
    elif given.signature:
        raise Refusal("--signature needs --trusted-key, the public key to check it against")
    elif signature.exists():
        lines.append("Its signature was not checked; --trusted-key does that.")
    if given.bundle:
        try:
            lines += verify.check_bundle(document, given.bundle)
        except Refusal as refusal:
            raise Refusal(f"{file}: {refusal}" if given.artifacts[1:] else str(refusal)) from refusal
    else:
        lines.append(f"It names the bundle {document['nar_hash']}; --bundle checks that against one.")
    if given.driver_abi_proof:
        verify.check_abi_proof(document, given.driver_abi_proof)
        lines.append("The ABI proof is the one it was written with.")
    return {
        "path": str(file),
        **{key: document[key] for key in _OF_A_RUN},
        "signer": signer,
        "bundle_checked": bool(given.bundle),
        "lines": [*lines, summary.counts_line(document), summary.headline(document)],
    }


def _describe(report: Json) -> str:
    runs, required = report["artifacts"], ", ".join(report["required"])
    sections = ["\n".join([one_line(f"{run['path']}:")] * (len(runs) > 1) + run["lines"]) for run in runs]
    if report["targets"] and (runs[1:] or required):
        rows = [(one_line(name), f"{entry['verdict']} {entry['note']}") for name, entry in report["targets"].items()]
        sections.append(table(("target", "verdict"), rows))
    failed = sum(run["status"] != "pass" for run in runs)
    problems = report["problems"] + [f"{failed} of the {len(runs)} runs failed"] * bool(failed)
    if problems and (runs[1:] or required):
        sections.append(one_line(f"FAILED: {'; '.join(problems)}"))
    elif required:
        sections.append(f"QUALIFIED on {required}: {report['nar_hash']}")
    return "\n\n".join(sections)
