"""List the route table."""

from argparse import ArgumentParser, Namespace

from ..bundle import Json, Variant, all_routes, oldest_cuda, read_variants
from ..errors import PASSED, Refusal
from ..text import dotted, table
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_bundle(parser)
    options.add_report(parser)
    text = "only the routes built for this target, or for the one that a GPU such as sm_89 loads"
    parser.add_argument("--target", type=str.lower, metavar="NAME", help=text)


def execute(given: Namespace) -> int:
    variants = read_variants(given.bundle)
    routes, heading = list(all_routes(variants).values()), ""
    if given.target is not None:
        variant, target = _find(variants, given.target)
        routes, heading = [route for route in routes if target in route["objects"]], _heading(variant, target)
    options.show_report(given, routes, lambda shown: heading + _describe(shown))
    return PASSED


def _find(variants: dict[str, Variant], wanted: str) -> tuple[Variant, str]:
    built = [(variant, name) for variant in variants.values() for name in variant.targets]
    for variant, name in built:
        if wanted in variant.spellings(name):
            return variant, name
    raise Refusal(f"the bundle has no target {wanted!r}, only {', '.join(name for _, name in built)}")


def _heading(variant: Variant, target: str) -> str:
    if variant.backend != "cuda":
        return ""
    gpus, cuda = ", ".join(variant.capabilities(target)), dotted(oldest_cuda(variant.targets[target]))
    return f"{target} code loads on compute capability {gpus}, with a driver for CUDA {cuda} or later.\n\n"


def _describe(routes: list[Json]) -> str:
    note = f"{len(routes)} routes. On a target in brackets, a route is built only to be qualified, and never selected."
    return table(("route", "slots", "language", "admits", "tile", "targets"), map(_row, routes)) + f"\n\n{note}"


def _row(route: Json) -> tuple[str, ...]:
    admits, tile = (" ".join(f"{k}={v}" for k, v in route[field].items()) or "-" for field in ("admits", "tile"))
    targets = " ".join(f"({name})" if code["twin"] else name for name, code in route["objects"].items())
    return route["name"], " ".join(route["slots"]), route["language"], admits, tile, targets
