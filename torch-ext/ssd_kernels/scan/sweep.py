"""Launches a sweep, through the family of the route that is selected."""

from __future__ import annotations

from ..common.routes import REVERSE
from ..runtime.tensors import ceil_div
from . import portable, routes, sm80, sm90, sm90_fp32
from .problem import Problem, Sweep

FAMILIES = {"portable": portable, "sm80": sm80, "sm90": sm90, "sm90_fp32": sm90_fp32}


def run_sweep(problem: Problem, sweep: Sweep, slot: str = routes.FORWARD) -> None:
    route = problem.route(slot)
    items = problem.max_spans * problem.heads * ceil_div(problem.headdim, route.tile["channels"])
    flags = problem.flags | REVERSE * (slot == routes.REVERSED)
    first_final = problem.final_slots - problem.batch if slot == routes.FORWARD else 0
    FAMILIES[route.family].launch_sweep(route, problem, sweep, items, first_final, flags)
