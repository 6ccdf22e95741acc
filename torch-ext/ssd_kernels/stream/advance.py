"""Launches one call of the cache: the step for short pieces where there is one, and sweeps for all others."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch

from ..common.operands import operand
from ..common.routes import BLOCK
from ..paged.results import delivered, destination
from ..runtime.device import device_of
from ..runtime.dispatch import Selector, is_forcing
from ..runtime.route import Route
from ..runtime.tensors import DTYPE_NAMES, ceil_div, dense, dtype_code, padded, words
from ..scan.problem import Problem, Sweep
from ..scan.routes import FORWARD
from ..scan.sweep import run_sweep
from . import routes
from .call import Call
from .pool import Sizes
from .step import launch_step

_select = Selector(routes.ROUTES)
_offers = functools.cache(_select.offers)


def advance(given: Call) -> torch.Tensor:
    call, cu_seqlens, longest = Advance(given), given.cu_seqlens, given.longest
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
            launch_step(step, call)
    return delivered(call.out, given.out, given.x.shape[3])


def offers_step(place: torch.device, sizes: Sizes) -> bool:
    return _offers(device_of(place), routes.STEP, dtype=DTYPE_NAMES[sizes.dtype], dstate=padded(sizes.dstate))


class Advance:
    def __init__(self, call: Call) -> None:
        self.pool, self.slots, self.scan = call.pool(), call.slots.contiguous(), call.scan()
        self.operands = operand(call.x), operand(call.B), operand(call.C), operand(call.z)
        # The padded B makes the sweeps take the pool's padded states. Zeros there change no bit.
        keys: Any = self.operands[1].tensor
        self.problem = Problem(self.scan if keys is call.B else self.scan._replace(B=keys))
        self.request: dict[str, Any] = {"dtype": DTYPE_NAMES[call.x.dtype], "dstate": self.problem.dstate}
        self.out = destination(self.problem, call.out)
        self.seq_lens, self.padding = dense(call.seq_lens), -1 if call.padding is None else call.padding
        self.sequences = call.slots.shape[0]
        self.pieces: torch.Tensor | None = None

    def route(self, slot: str) -> Route:
        return _select(self.problem.device, slot, **self.request)

    def can_step(self) -> bool:
        """The step has the bits of the stock sweep, so it stands aside when another is forced."""
        if not self.pool.has_rounded_states:
            return False
        if is_forcing(routes.STEP, routes.PLAN, routes.GATHER, routes.SCATTER, FORWARD):
            return is_forcing(routes.STEP)
        return _offers(self.problem.device, routes.STEP, **self.request)

    def plan(self, cu_seqlens: torch.Tensor | None, shortest: int, longest: int) -> None:
        problem, route = self.problem, self.route(routes.PLAN)
        offsets = None if cu_seqlens is None else cu_seqlens.contiguous()
        self.pieces = problem.empty(self.sequences + 2, routes.PIECE_WORDS, dtype=torch.int32)
        self.spans = problem.empty(3, self.sequences + 1, 4, dtype=torch.int32)
        values = route.bind(
            slots=self.slots, offsets=offsets, pool=self.pool, pieces=self.pieces, spans=self.spans,
            slot_words=words(self.slots), offset_words=words(offsets), sequences=self.sequences, length=problem.length,
            seq_lens=self.seq_lens, seq_len_words=words(self.seq_lens), padding=self.padding,
            slot_count=self.pool.marks.shape[0], shortest=shortest, longest=longest,
        )  # fmt: skip
        problem.launch(route, 1, values)

    def sweep(self, shortest: int, longest: int) -> None:
        """Heads, bodies and tails, as in plan_kernel.py. The first two leave their states in the pool."""
        problem, pool = self.problem, self.pool
        heads, groups, width, depth = problem.heads, problem.groups, pool.x.shape[3], problem.dstate
        served, most_held = min(self.sequences, problem.tokens // shortest), BLOCK - 1 + pool.window
        tokens = min(served * most_held + problem.tokens, served * (ceil_div(most_held, BLOCK) * BLOCK + most_held))
        work = SimpleNamespace(dt=problem.empty(1, tokens, heads, dtype=torch.float32))
        work.x, work.out = problem.empty(1, tokens, heads, width), problem.empty(1, tokens, heads, width)
        work.B, work.C = problem.empty(1, tokens, groups, depth), problem.empty(1, tokens, groups, depth)
        work.z = None if self.operands[3].tensor is None else problem.empty(1, tokens, heads, width)

        route, per_word, programs = self.route(routes.GATHER), 4 // work.x.element_size(), (self.sequences + 2) * heads
        x, B, C, z = [(at, i // per_word, j // per_word, k // per_word) for at, i, j, k, _, _ in self.operands]
        values = route.bind(
            problem=problem, pool=pool, work=work, pieces=self.pieces, width=width // per_word, depth=depth // per_word,
            x=x, B=B, C=C, z=z, dt_code=dtype_code(problem.dt), length=problem.length,
        )  # fmt: skip
        problem.launch(route, programs, values)

        copied = Problem(self.scan._replace(x=work.x[..., : problem.headdim], dt=work.dt, B=work.B))
        gathered = operand(work.x), operand(work.B), operand(work.C), operand(work.z)
        passes = (copied, gathered, work.out), (problem, self.operands, self.out), (copied, gathered, work.out)
        gap = pool.states.stride(0) - heads * problem.headdim * depth
        for spans, (part, operands, out) in zip(self.spans, passes):
            if part is copied or longest >= BLOCK + pool.window:
                part.spans, part.max_spans = spans, served
                run_sweep(part, Sweep(*operands, out=out, initial=pool.states, final=pool.states, gap=gap))

        route = self.route(routes.SCATTER)
        values = route.bind(
            problem=problem, pool=pool, work=work, pieces=self.pieces, width=width // per_word, depth=depth // per_word,
            out=self.out, work_out=work.out, parts=pool.marks.shape[1] // heads, shortest=shortest,
        )  # fmt: skip
        problem.launch(route, programs, values)
