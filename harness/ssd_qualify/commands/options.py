"""The options and value types that commands share."""

import json
import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..text import show


def path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # unlike Path's, it leaves a name such as ~draft.json as it is


def new_file(text: str) -> Path:
    if text.endswith("/"):
        raise ArgumentTypeError(f"{text} names a folder; name a new file")
    return path(text)


def whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or int(text) < least:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    value = float(text) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", text) else math.nan
    if not value > 0:
        raise ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return value


def add_list(parser: _ActionsContainer, option: str, parse: Callable[[str], Any], text: str) -> None:
    """Its values are set apart by commas or spaces, and it may be repeated."""

    def parse_list(given: str) -> list[Any]:
        words = given.replace(",", " ").split()
        if not words:
            raise ArgumentTypeError("the list is empty")
        return [parse(word) for word in words]

    parser.add_argument(option, type=parse_list, action="extend", metavar="LIST", help=text)


def add_bundle(parser: ArgumentParser, text: str = "a folder or an export") -> None:
    parser.add_argument("bundle", nargs="?", type=path, default="result", metavar="BUNDLE", help=f"{text} (result)")


def add_artifact(parser: ArgumentParser, name: str = "artifact", metavar: str = "ARTIFACT") -> None:
    parser.add_argument(name, type=path, metavar=metavar, help="a .json or .json.xz file, or a run's folder")


def add_artifacts(parser: ArgumentParser) -> None:
    text = "each a .json or .json.xz file, or a run's folder"
    parser.add_argument("artifacts", type=path, nargs="+", metavar="ARTIFACT", help=text)


def add_output(parser: ArgumentParser, text: str, default: str | None = None) -> None:
    parser.add_argument("-o", "--output", type=new_file, default=default, metavar="FILE", help=text)


def add_trusted_key(parser: ArgumentParser) -> None:
    text = "demand a signature by a public key in this file; may be repeated"
    parser.add_argument("--trusted-key", type=path, action="append", default=[], metavar="FILE", help=text)


def add_report(parser: ArgumentParser) -> None:
    parser.add_argument("--report", choices=("text", "json"), default="text", help="what standard output gets")


def show_report(given: Namespace, report: Any, describe: Callable[[Any], str]) -> None:
    show(json.dumps(report, indent=1) if given.report == "json" else describe(report))
