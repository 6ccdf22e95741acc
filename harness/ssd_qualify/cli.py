"""`ssd-qualify`: one function for each command."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import json
import secrets
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import artifact, compare, report, summary, transfer, verify
from .arguments import parser
from .audit import command as audit_command
from .bundle import Json, all_routes, read_variants
from .errors import FAILED, PASSED, Refusal, exit_status
from .evidence import documents
from .outputs import check_outputs, write_outputs
from .progress import Progress
from .qualify import qualify
from .selection import Request
from .text import printable
from .tune import command as tune_command

_PROOF_NAME = "driver_abi_proof.json"


def _show(text: str) -> None:
    print(printable(text), flush=True)


def _status(document: Json) -> int:
    return PASSED if document["status"] == "pass" else FAILED


def _output_paths(arguments: argparse.Namespace) -> tuple[Path, Path]:
    stamp = datetime.datetime.now(datetime.timezone.utc).strftime("%Y%m%dT%H%M%SZ")
    path = arguments.artifact_output or Path("qualification", f"{stamp}-{secrets.token_hex(2)}", artifact.FILE_NAME)
    beside = _PROOF_NAME if path.name == artifact.FILE_NAME else f"{path.stem}.{_PROOF_NAME}"
    return path, arguments.driver_abi_proof_output or path.parent / beside


def _request(arguments: argparse.Namespace) -> Request:
    given = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Request)}
    as_module = Path(sys.argv[0]).name == "__main__.py"
    given["program"] = ("python", "-m", "ssd_qualify") if as_module else ("ssd-qualify",)
    given.update({name: tuple(dict.fromkeys(value)) for name, value in given.items() if isinstance(value, list)})
    return Request(**given)  # type: ignore[arg-type]


def _run(arguments: argparse.Namespace) -> int:
    path, proof_path = _output_paths(arguments)
    check_outputs(path, proof_path)
    progress = Progress()
    document, proof = documents(qualify(_request(arguments), progress))
    text = artifact.render(document)
    try:
        # The artifact goes last: if the machine dies between the two, no artifact lacks its proof.
        write_outputs({proof_path: [artifact.render(proof).encode()], path: [text.encode()]})
    finally:  # minutes on a GPU are not lost to a full disk
        _show(text.rstrip() if arguments.report == "json" else summary.summarize(document))
    verify.check_abi_proof(verify.read_artifact(path), proof_path)
    progress.say(f"wrote {path} and {proof_path}")
    return _status(document)


def _routes(arguments: argparse.Namespace) -> int:
    variants = read_variants(arguments.bundle)
    routes = all_routes(variants)
    if arguments.target is not None:
        targets = {name: variant.spellings(name) for variant in variants.values() for name in variant.targets}
        target = next((name for name, spellings in targets.items() if arguments.target in spellings), None)
        if target is None:
            raise Refusal(f"the bundle has no target {arguments.target!r}, only {', '.join(targets)}")
        routes = {name: route for name, route in routes.items() if target in route["objects"]}
    _show(json.dumps(list(routes.values()), indent=1) if arguments.report == "json" else summary.list_routes(routes))
    return PASSED


def _verify(arguments: argparse.Namespace) -> int:
    document = verify.read_artifact(arguments.artifact)
    lines = [f"The artifact fits its schema and has its digest, {document['digest']}."]
    if arguments.bundle:
        verify.check_bundle(document, arguments.bundle)
        lines.append(f"It speaks of this bundle, {document['nar_hash']}.")
    else:
        lines.append(f"It names the bundle {document['nar_hash']}; --bundle checks that against one.")
    if arguments.driver_abi_proof:
        verify.check_abi_proof(document, arguments.driver_abi_proof)
        lines.append("The ABI proof is the one it was written with.")
    _show("\n".join([*lines, summary.counts_line(document), summary.headline(document)]))
    return _status(document)


def _compare(arguments: argparse.Namespace) -> int:
    comparison = compare.compare(verify.read_artifact(arguments.first), verify.read_artifact(arguments.second))
    _show(json.dumps(comparison, indent=1) if arguments.report == "json" else compare.describe(comparison))
    if not comparison["cases_compared"]:
        raise Refusal("the two runs have no case in common, so their bits were not compared")
    return FAILED if compare.results_differ(comparison) else PASSED


def _report(arguments: argparse.Namespace) -> int:
    page = report.render(verify.read_artifact(arguments.artifact))
    output = arguments.output or artifact.locate(arguments.artifact).with_suffix(".html")
    check_outputs(output)
    write_outputs({output: [page.encode(errors="replace")]})
    _show(f"wrote {output}")
    return PASSED


def _export(arguments: argparse.Namespace) -> int:
    record = transfer.export_bundle(arguments.bundle, arguments.output)
    size = arguments.output.stat().st_size / 1e6
    _show(f"wrote {arguments.output} ({size:.1f} MB) from {record.store_path}\nNAR hash: {record.nar_hash}")
    return PASSED


def _import(arguments: argparse.Namespace) -> int:
    record = transfer.import_bundle(arguments.archive, arguments.link, arguments.nar_hash)
    _show(f"{arguments.link} -> {record.store_path}\nNAR hash: {record.nar_hash}")
    return PASSED


_COMMANDS: dict[str, Callable[[argparse.Namespace], int]] = {
    "run": _run,
    "routes": _routes,
    "audit": audit_command.run,
    "tune": tune_command.run,
    "verify": _verify,
    "compare": _compare,
    "report": _report,
    "export": _export,
    "import": _import,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    # Being told to stop cleans up as Ctrl-C does. Under nohup, a hang-up stays ignored.
    stops = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in stops:
        signal.signal(number, signal.default_int_handler)
    try:
        return exit_status(lambda: _COMMANDS[arguments.command](arguments))
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_DFL)
