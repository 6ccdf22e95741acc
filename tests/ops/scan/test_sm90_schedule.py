"""How the Hopper sweeps are cut up. The harness checks the results of each way on a GPU."""

import itertools
import random

import pytest
import torch


def steps_of(k, batch, length, heads, headdim=64, backward=False):
    x = torch.empty(batch, length, heads, headdim, dtype=torch.bfloat16)
    keys = x.new_empty(batch, length, 1, 128)
    call = k.scan.call.Call(
        x, x[..., 0], torch.empty(heads), keys, keys, *(None,) * 6, True, 0.0, float("inf"), False, None
    )
    with k.record_launches() as launches:
        k.scan.backward.backward(call, x, None) if backward else k.scan.forward.forward(call)
    return [(launch.route.split(".")[1], launch.grid) for launch in launches]


def test_segments_tile_the_blocks_and_have_room_for_their_states(k):
    draw = random.Random(0)
    for _ in range(2000):
        blocks, shortest = int(2 ** draw.uniform(5.6, 16)), 2 * draw.randint(1, 4)
        ragged, early, late = draw.random() < 0.5, draw.randint(2, 130), draw.choice((0, 2, 4, 8))
        ends = k.scan.sm90_schedule._ends(blocks, shortest, ragged, early, late)
        assert 2 <= len(ends) <= min(early + late, 16) and ends[0] > 0 and ends[-1] == blocks
        assert not any(end % 2 for end in ends[:-1])
        assert all(b - a >= shortest for a, b in itertools.pairwise((*ends[:-1], blocks - ragged)))


def test_few_long_chains_get_a_lookahead(k, driver):
    (lookahead, leaders), (sweep, (programs, _, _)) = steps_of(k, 1, 4096, 6)
    assert (lookahead, leaders, sweep) == ("lookahead", (6, 2, 1), "forward") and programs > 6 * 4
    assert [step for step, _ in steps_of(k, 1, 4096, 6, backward=True)][:3] == [
        "reverse_lookahead",
        "reverse",
        "states",
    ]


@pytest.mark.parametrize(("length", "heads", "headdim"), ((512, 6, 64), (4096, 64, 64), (4096, 6, 40)))
def test_other_calls_are_one_launch(k, driver, length, heads, headdim):
    assert [step for step, _ in steps_of(k, 1, length, heads, headdim)] == ["forward"]


@pytest.mark.parametrize(("heads", "length", "together"), ((8, 4096, True), (7, 4096, False), (8, 256, False)))
def test_the_chunked_kernels_share_the_sms_only_where_they_keep_in_step(k, driver, heads, length, together):
    programs = {step: grid[0] for step, grid in steps_of(k, 64, length, heads, backward=True)}
    assert (programs["pairs"] + programs["projections"] <= 132) == together and programs["pairs"] % 2 == 0
