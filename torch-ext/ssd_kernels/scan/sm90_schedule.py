"""Decides how Hopper's scan kernels fill the GPU. csrc/scan/sm90/sweep_scheduler.cuh carries that out for a sweep.

No bit depends on it. Times here are counted in the time that an SM takes for one block of a pair of chains.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..common.routes import BLOCK, BLOCK_P, CHUNK, IN_PLACE, LEAVES_SMS, LOOKS_AHEAD, MAX_SEGMENTS, WRAPS
from ..runtime.tensors import ceil_div
from .problem import Problem
from .routes import CHAINS, FORWARD, SPLIT_FROM, STATES, TEAM

MAX_CUTS = 16  # each has 16 bits
_LOOKAHEAD_PACE = 0.15  # the time in which lookahead.cu takes a block
_START = 2.0  # of a thread block, or of a handoff
_MIN_LOOKAHEAD_BLOCKS = 48


class Schedule(NamedTuple):
    programs: int
    flags: int = 0
    ends: tuple[int, ...] = ()  # the visit at which each segment of a sweep with lookahead ends


def chains_per_group(problem: Problem) -> int:
    return problem.heads // problem.groups * ceil_div(problem.headdim, BLOCK_P)


def schedule(problem: Problem, slot: str, flags: int) -> Schedule:
    lists, sms = problem.max_spans * problem.groups, problem.device.sm_count
    chains, pairs = lists * chains_per_group(problem), lists * ceil_div(chains_per_group(problem), CHAINS)
    # With few chains the states sweep runs beside the reverse sweep, on an SM for each chain or each pair.
    reserved = 0 if slot == FORWARD else CHAINS * pairs if 6 * pairs <= sms else pairs if 3 * pairs <= sms else 0
    sms = reserved if reserved and slot == STATES else sms - reserved
    dealt = Schedule(min(chains * MAX_SEGMENTS, sms), LEAVES_SMS * (reserved > 0))

    blocks, tiles = ceil_div(problem.length, BLOCK), ceil_div(problem.dstate, 64)
    # The others hand states over in the output, whose rows must be whole. They need to know the spans, too.
    if slot == STATES or problem.spans is not None or problem.headdim % BLOCK_P or blocks >> 16 or not pairs:
        return dealt
    leaders = CHAINS * pairs * tiles
    if 2 * leaders <= sms and blocks >= _MIN_LOOKAHEAD_BLOCKS and not flags & IN_PLACE:
        early = (sms - leaders) // pairs
        late = 0 if reserved else sms // pairs - early  # the states sweep cannot start until all have
        ends = _ends(blocks, 2 * tiles, problem.length % BLOCK > 0, early, late)
        return Schedule(pairs * len(ends), dealt.flags | LOOKS_AHEAD, ends)
    programs = sms // TEAM * TEAM
    if pairs > sms and programs and blocks >= 8 * tiles and -pairs % programs * blocks > 3 * _START * programs:
        return Schedule(programs, WRAPS)
    return dealt


@functools.lru_cache(maxsize=1024)
def _ends(blocks: int, shortest: int, is_ragged: bool, early: int, late: int) -> tuple[int, ...]:
    """Segments that finish together. The `late` ones start after lookahead.cu, and the others when their state comes.

    They begin at even visits, and all but the first have `shortest` whole blocks, which hold their state.
    """

    def within(time: float) -> list[int]:
        ends = [0]
        for segment in range(min(early + late, MAX_CUTS)):
            wait = _LOOKAHEAD_PACE * ends[-1] if segment < early else _LOOKAHEAD_PACE * blocks + _START
            if ends[-1] < blocks and time - wait >= shortest:
                ends.append(ends[-1] + int(time - wait) // 2 * 2)
        return ends[1:] or ends

    short, enough = 0.0, blocks + 2.0
    while enough - short > 0.1:
        time = (short + enough) / 2
        short, enough = (time, enough) if within(time)[-1] < blocks else (short, time)
    ends = within(enough)
    ends[-1], room = blocks, shortest + is_ragged
    for at in reversed(range(len(ends) - 1)):
        ends[at], room = min(ends[at], (ends[at + 1] - room) // 2 * 2), shortest
    return tuple(end for end in ends if end > 0)


def chunk_programs(problem: Problem, slices: int) -> tuple[int, int]:
    """The thread blocks of pairs.cu and of projections.cu, whose items have `slices` of dstate.

    The two share the SMs if they can keep in step. Their items must then be whole chunks, and take about as long.
    """
    if not problem.tokens:
        return 0, 0
    sms, is_split = problem.device.sm_count // 2 * 2, chains_per_group(problem) >= SPLIT_FROM
    is_packed, by_pairs, by_projections = problem.spans is not None, 6 if is_split else 3, 4 * slices
    chunks = (
        problem.max_spans + problem.tokens // CHUNK if is_packed else problem.batch * ceil_div(problem.length, CHUNK)
    )
    lists = chunks * problem.groups
    pairs, projections = min(ceil_div(lists * by_pairs, 2) * 2, sms), min(lists * by_projections, sms)
    if is_packed or not is_split or problem.length <= CHUNK or pairs + projections <= sms:
        return pairs, projections
    teams = max(sms // (by_pairs + by_projections), 1)
    return teams * by_pairs, teams * by_projections
