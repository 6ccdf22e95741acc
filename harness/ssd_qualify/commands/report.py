"""Write the artifacts of one bundle as one HTML page."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import PASSED
from ..evidence import artifact, fleet, report, verify
from ..outputs import check_outputs, write_outputs
from ..text import show
from . import options

_PAGE = "qualification.html"


def add_arguments(parser: ArgumentParser) -> None:
    options.add_artifacts(parser)
    options.add_output(parser, f"default: beside a single artifact, ending in .html, or {_PAGE} for several")


def execute(given: Namespace) -> int:
    documents = {document["digest"]: document for document in map(verify.read_artifact, given.artifacts)}
    fleet.require_one_bundle(documents.values())
    page = report.render(list(documents.values()))
    output = given.output or (Path(_PAGE) if given.artifacts[1:] else artifact.beside(given.artifacts[0], ".html"))
    check_outputs(output)
    write_outputs({output: [page.encode()]})
    show(f"wrote {output}")
    return PASSED
