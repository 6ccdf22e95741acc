"""`context_parallel_scan`, DDP and FSDP2, in real processes, against one process."""

import random
from pathlib import Path

import pytest
import torch

from tests.support import distributed_cases as cases
from tests.support.ranks import World
from tests.support.scan_cases import inputs

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")

BARE = {"without": ("D", "z", "dt_bias", "initial_states", "softplus"), "final": False}
# Rows whose sequences cross an empty piece, end with a piece, and take up a label again.
PACKED = {"labels": [[0, 0, 1, 1, 1, 1, 2, 2], [5, 5, 5, 5, 7, 5, 5, 5]]}
MODEL = {"heads": 4, "headdim": 64, "groups": 2, "dstate": 128}


def world_of(tmp_path_factory, size, variant, device, **options):
    world = World(size, Path(variant.__file__).parent, device, tmp_path_factory.mktemp("ranks"), **options)
    yield world
    world.close()


@pytest.fixture(scope="module")
def three(cpu, tmp_path_factory):
    yield from world_of(tmp_path_factory, 3, cpu, "cpu")


@pytest.fixture(scope="module")
def two(k, device, tmp_path_factory):
    """On the kernels: sharing the GPU, or without one in the interpreter."""
    yield from world_of(tmp_path_factory, 2, k, device.type, interpret=device.type == "cpu")


@pytest.mark.slow
def test_a_row_that_is_cut_across_ranks_is_normalised_whole(three):
    three.run(cases.sharded_norm)


@pytest.mark.parametrize("lengths", [(70, 5, 130), (0, 9, 4), (9, 0, 4), (9, 4, 0), (0, 0, 3), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("options", [{}, BARE], ids=["full", "bare"])
@pytest.mark.slow
def test_pieces_of_any_length(three, lengths, options):
    three.run(cases.matches_one_process, lengths, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"dt_limit": (0.03, 0.1)},
        {"final": False, "check_ranks": False},
        {"steep": 1e7},
        {"steep": float("inf"), "dt_limit": (0.0, 0.0)},
        {"sizes": {"batch": 0}},
        {"sizes": {"batch": 1, "heads": 3, "headdim": 5, "dstate": 3}},
        {"sizes": {**MODEL, "dtype": torch.bfloat16}},
        {"sizes": {"dtype": torch.float16}},
    ],
    ids=str,
)
@pytest.mark.slow
def test_options(three, options):
    three.run(cases.matches_one_process, (20, 67, 11), **options)


@pytest.mark.parametrize("members", [(0, 2), (1, 2), (1,)], ids=str)
def test_subgroups(three, members):
    three.run(cases.matches_one_process, (66, 7)[: len(members)], members=members)


@pytest.mark.parametrize("seed", range(24))
def test_packed_sequences(three, seed):
    pick = random.Random(seed)
    lengths = [pick.choice([0, 1, 2, 5]) for _ in range(3)]
    labels = [[pick.choice([-1, 0, 0, 0, 2**40]) for _ in range(sum(lengths))] for _ in range(6)]
    options = {"labels": labels if sum(lengths) else None, "final": seed % 2 == 0, "sizes": {"batch": 6}}
    three.run(cases.matches_one_process, lengths, **options)


def test_a_nan_stays_in_its_sequence(three):
    three.run(cases.isolates_sequences)


def test_the_promised_bits(three):
    first, *others = three.run(cases.keeps_its_bits, (128, 70, 9))
    assert others == [first, first]


def test_each_pass_makes_one_exchange_whatever_the_length(three):
    short, long = (three.run(cases.exchanged_bytes, length) for length in (1, 300))
    assert short == long and len(short[0]) == 2


@pytest.mark.parametrize("wrapper", ["autocast", "checkpoint", "compile"])
def test_it_works_inside(three, wrapper):
    three.run(cases.works_inside, wrapper)


def test_a_mistake_on_one_rank_raises_on_all(three):
    three.run(cases.refuses_together)
    three.run(cases.matches_one_process, (3, 3, 3))


def test_a_process_group_is_needed(cpu):
    with pytest.raises(ValueError, match="init_process_group"):
        cpu.context_parallel_scan(**inputs("cpu"), chunk_size=64)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_model_trains_like_in_one_process(three, wrapper):
    three.run(cases.trains_like_one_process, wrapper)


@pytest.mark.interpreter
@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests below run the kernels on the GPU")
@pytest.mark.slow
def test_the_kernels_in_the_interpreter(two):
    assert two.run(cases.explains_alone)[1].count("scan_backward.reverse") == 2
    two.run(cases.matches_one_process, (3, 5), **PACKED, sizes={"heads": 1})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_two_ranks_share_a_gpu(two, dtype):
    sizes = {**MODEL, "dtype": dtype}
    for lengths, options in (((300, 533), {}), ((0, 70), BARE), ((70, 0), {}), ((4, 4), PACKED), ((3, 5), PACKED)):
        two.run(cases.matches_one_process, lengths, sizes=sizes, **options)
    first, second = two.run(cases.keeps_its_bits, (128, 70), **sizes)
    assert first == second


@pytest.mark.gpu
def test_mistakes_and_ddp_on_a_shared_gpu(two):
    two.run(cases.refuses_together)
    two.run(cases.trains_like_one_process, "ddp")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.distributed.is_available() or not torch.distributed.is_nccl_available(), reason="no NCCL")
def test_nccl_with_one_rank(two):
    alone = {"members": (0,), "backend": "nccl"}
    two.run(cases.matches_one_process, (8,), **PACKED, **alone)
    two.run(cases.nccl_needs_no_host)
    two.run(cases.trains_like_one_process, "fsdp", **alone)
