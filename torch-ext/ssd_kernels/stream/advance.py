"""Launches one call of the cache: the step for short pieces where there is one, and sweeps for all others."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..runtime.dispatch import Selector, is_forcing
from ..runtime.launcher import address, launch
from ..runtime.route import Route
from ..runtime.tensors import DTYPE_NAMES, ceil_div, kind
from ..scan.problem import Operand, Problem, operand_args, unpadded
from ..scan.routes import BLOCK, FORWARD
from ..scan.sweep import sweep
from . import routes
from .pool import Pool

_select = Selector(routes.ROUTES)
_offers = functools.cache(_select.offers)


def advance(
    pool: Pool,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None,
    z: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    slots: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    longest: int,
    softplus: bool,
    dt_min: float,
    dt_max: float,
) -> torch.Tensor:
    """A piece of more than `longest` tokens is refused."""
    call = _Call(pool, x, dt, A, B, C, D, z, dt_bias, slots, (softplus, dt_min, dt_max))
    if call.problem.tokens:
        stepping = call.can_step()
        sweeping = not stepping or longest > routes.STEP_TOKENS
        shortest = routes.STEP_TOKENS + 1 if stepping else 1  # piece that the sweeps take
        if sweeping or cu_seqlens is not None:
            call.plan(cu_seqlens, shortest, longest)
        step = call.route(routes.STEP) if stepping and (cu_seqlens is not None or not sweeping) else None
        if sweeping:  # first, so that no slot has changed if its workspace cannot be had
            call.sweep(shortest, longest)
        if step:
            call.step(step)
    return unpadded(call.out, x.shape[3])


class _Call:
    def __init__(
        self,
        pool: Pool,
        x: torch.Tensor,
        dt: torch.Tensor,
        A: torch.Tensor,
        B: torch.Tensor,
        C: torch.Tensor,
        D: torch.Tensor | None,
        z: torch.Tensor | None,
        dt_bias: torch.Tensor | None,
        slots: torch.Tensor,
        options: tuple[bool, float, float],
    ) -> None:
        self.pool, self.dt, self.slots = pool, dt, slots.contiguous()
        self.operands = Operand(x), Operand(B), Operand(C), None if z is None else Operand(z)
        # The padded B makes the sweeps take the pool's padded states. Zeros there change no bit.
        self.describe = lambda x, dt, B: Problem(x, dt, A, B, D, dt_bias, None, None, None, *options, False)
        self.problem = self.describe(x, dt, self.operands[1].tensor)
        self.request: dict[str, Any] = {"dtype": DTYPE_NAMES[x.dtype], "dstate": self.problem.dstate}
        self.out = self.problem.empty_like_x()
        self.sequences = slots.shape[0]
        self.pieces: torch.Tensor | None = None

    def route(self, slot: str) -> Route:
        return _select(self.problem.device, slot, **self.request)

    def can_step(self) -> bool:
        """The step has the bits of the stock sweep, so it stands aside when another is forced."""
        if is_forcing(routes.STEP, routes.PLAN, routes.GATHER, routes.SCATTER, FORWARD):
            return is_forcing(routes.STEP)
        return _offers(self.problem.device, routes.STEP, **self.request)

    def plan(self, cu_seqlens: torch.Tensor | None, shortest: int, longest: int) -> None:
        problem, pool = self.problem, self.pool
        offsets = None if cu_seqlens is None else cu_seqlens.contiguous()
        self.pieces = problem.empty(self.sequences + 2, routes.PIECE_WORDS, dtype=torch.int32)
        self.spans = problem.empty(3, self.sequences + 1, 4, dtype=torch.int32)
        problem.launch(
            *(self.route(routes.PLAN), 1),
            *map(address, (self.slots, offsets, pool.marks, self.pieces, self.spans)),
            *(self.slots.element_size() // 4, 0 if offsets is None else offsets.element_size() // 4),
            *(self.sequences, problem.length, pool.marks.shape[1], pool.marks.shape[0], pool.window),
            *(shortest, longest),
        )

    def step(self, route: Route) -> None:
        problem, pool = self.problem, self.pool
        (slot_count, owners, _), heads, groups = pool.marks.shape, problem.heads, problem.groups
        grid = heads, owners // heads, self.sequences + 2 * (self.pieces is not None)
        launch(
            *(route, problem.device, grid),
            *(*operand_args(*self.operands), self.out.data_ptr(), *problem.step_args),
            *map(address, (problem.D, *pool, self.slots, self.pieces)),
            *(self.slots.element_size() // 4, slot_count, pool.rows, pool.window),
            *(problem.length, groups, heads // groups, problem.headdim, problem.dstate),
            problem.flags,
        )

    def sweep(self, shortest: int, longest: int) -> None:
        """Heads, bodies and tails, as in plan_kernel.py. The first two leave their states in the pool."""
        problem, pool = self.problem, self.pool
        heads, groups, width, depth = problem.heads, problem.groups, pool.x.shape[3], problem.dstate
        served, most_held = min(self.sequences, problem.tokens // shortest), BLOCK - 1 + pool.window
        tokens = min(served * most_held + problem.tokens, served * (ceil_div(most_held, BLOCK) * BLOCK + most_held))
        x, out = problem.empty(1, tokens, heads, width), problem.empty(1, tokens, heads, width)
        B, C = problem.empty(1, tokens, groups, depth), problem.empty(1, tokens, groups, depth)
        z = None if self.operands[3] is None else problem.empty(1, tokens, heads, width)
        dt = problem.empty(1, tokens, heads, dtype=torch.float32)

        per_word, programs = 4 // x.element_size(), (self.sequences + 2) * heads
        given = [value // per_word if i % 4 else value for i, value in enumerate(operand_args(*self.operands))]
        shared = (
            *map(address, (pool.x, pool.B, x, B, pool.dt, dt, self.pieces)),
            *(pool.rows, pool.window, heads, groups, width // per_word, depth // per_word),
        )
        steps = (self.dt.data_ptr(), *self.dt.stride(), kind(self.dt), problem.length)
        problem.launch(self.route(routes.GATHER), programs, *given, *steps, address(C), address(z), *shared)

        work = self.describe(x[..., : problem.headdim], dt, B)
        gathered = Operand(x), Operand(B), Operand(C), None if z is None else Operand(z)
        passes = (work, gathered, out), (problem, self.operands, self.out), (work, gathered, out)
        for spans, (part, (values, keys, queries, gate), result) in zip(self.spans, passes):
            if part is work or longest >= BLOCK + pool.window:
                part.follow(spans, served)
                states = {"initial": pool.states, "final": pool.states}
                sweep(part, FORWARD, values, keys, queries, gate=gate, out=result, **states)

        results = (*map(address, (self.out, out, pool.marks)), pool.marks.shape[1] // heads, shortest)
        problem.launch(self.route(routes.SCATTER), programs, *results, *shared)
