"""The paged functions and cache. The harness's stories run here on the CPU path too, and its limits on both."""

import math

import pytest
import torch

from ssd_qualify.case import Case
from ssd_qualify.checks.paged import conv, decode, prefill
from ssd_qualify.checks.stream import paged
from ssd_qualify.checks.trial import Trial
from tests.support.public_calls import calls

CPU = torch.device("cpu")
MODES = {"modes": ["accepted", "seq_lens"], "turns": 13}
STORIES = {
    "conv": (conv.sessions, {"dtype": "bf16", "dim": 12, "width": 4}, MODES),
    "narrow conv": (conv.sessions, {"dtype": "fp16", "dim": 5, "width": 1, "state": "fp32", "flipped": False}, MODES),
    "decode": (
        decode.pieces,
        {"dtype": "bf16", "sizes": [4, 5, 2, 12]},
        {"modes": ["drafts", "moved"], "sequences": 5},
    ),
    "matrix": (
        decode.pieces,
        {"dtype": "fp32", "sizes": [2, 3, 1, 7], "matrix": True},
        {"modes": ["single"], "sequences": 3},
    ),
    "bf16 rounding": (decode.rounding, {"dtype": "bf16", "sizes": [2, 30, 1, 64]}, {"seeds": 64}),
    "fp16 rounding": (decode.rounding, {"dtype": "fp16", "sizes": [2, 30, 1, 64]}, {"seeds": 64}),
    "prefill": (
        prefill.pieces,
        {"dtype": "bf16", "state": "fp16", "sizes": [2, 5, 1, 3]},
        {"counts": [130, 64, 0, 200], "columns": 3},
    ),
    "cache": (paged.pages, {"dtype": "bf16", "headdim": 5, "dstate": 3}, {"seed": "cpu", "turns": 30}),
}


@pytest.mark.parametrize("story", STORIES)
def test_the_cpu_path_passes_the_harnesss_check(cpu, story):
    check, base, parameters = STORIES[story]
    trial = Trial(cpu, Case(story, None, "paged.cpu", {}), CPU)
    check(trial, base, **parameters)
    trial.settle()


def check_limits(k, device):
    """What a pool or a table has no room for gives NaN, and changes nothing."""

    def listed(*values):
        return torch.tensor(values, device=device)

    for name, changes in (
        ("paged_decode", {"accepted": listed(4)}),
        ("paged_decode", {"accepted": listed(2**32 + 1)}),
        ("paged_decode", {"destinations": listed([1, 2])}),
        ("paged_decode", {"destinations": listed([9, 9, 9])}),
        ("paged_conv", {"accepted": listed(5)}),
        ("paged_conv", {"accepted": None, "has_initial_state": None, "seq_lens": listed(2)}),
        ("paged_conv", {"accepted": None, "has_initial_state": None, "seq_lens": listed(2**32 + 3)}),
        ("paged_prefill", {"checkpoint_slots": listed(9)}),
    ):
        function, given = calls(k, device)[name]
        state = next(iter(given.values()))
        before = state.clone()
        assert function(**{**given, **changes}).isnan().all() and torch.equal(state, before), (name, changes)


def test_what_has_no_room_is_refused_on_the_cpu(cpu):
    check_limits(cpu, CPU)


@pytest.mark.on_device
def test_what_has_no_room_is_refused_on_the_device(k, device):
    check_limits(k, device)


@pytest.mark.on_device
@pytest.mark.parametrize("name", ("paged_conv", "paged_decode", "paged_prefill", "paged_cache"))
def test_a_replayed_call_has_the_bits_of_the_first(k, device, name):
    results = []
    for _ in range(4):
        function, given = calls(k, device)[name]
        results.append((function(**given), next(iter(given.values()))))
    assert all(all(map(torch.equal, results[0], later)) for later in results[1:])


@pytest.mark.on_device
@pytest.mark.parametrize("dtype", (torch.bfloat16, torch.float16), ids=str)
def test_rounding_has_the_cpus_bits_and_keeps_what_needs_none(k, device, dtype):
    """With A = 0, a step of 1 and B = 1, the new state is x."""
    special = torch.tensor([0.0, 1.0, -0.75, 2.0**-24, torch.finfo(dtype).max, math.inf, -math.inf, math.nan])
    x = torch.cat((special, torch.linspace(-3, 3, 24) * 1.1 ** torch.linspace(-150, 90, 24))).view(1, 1, 32)
    state, ones = torch.zeros(1, 1, 32, 8, dtype=dtype, device=device), torch.ones(1, 1, 8, dtype=dtype, device=device)
    zero, seed = torch.zeros(1, dtype=torch.int64, device=device), -(2**40) - 7
    k.paged_decode(state, x.to(device), ones[..., 0], zero.float(), ones, ones, zero, seed=zero + seed)
    expected = k.paged.rounding.rounded(x[0, :, :, None].expand(1, 32, 8).contiguous(), dtype, seed, 0)
    torch.testing.assert_close(state[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(expected[0, :8].T, special.to(dtype).expand(8, 8), rtol=0, atol=0, equal_nan=True)


def pages(size, offset=0):
    return torch.zeros(2 * size + offset, dtype=torch.uint8)[offset:].view(2, size)


def test_pages_that_cannot_hold_a_cache_are_refused(cpu):
    size = cpu.PagedStreamCache.page_bytes(2, 4, 1, 4, dtype=torch.float16)
    for given, message in (
        (pages(size - 16), f"needs 1 to .* of at least {size}"),
        (pages(size + 8), "16-byte aligned"),
        (pages(size, 4), "starts 4 bytes past"),
        (pages(size)[:1].expand(2, -1), "apart"),
        (pages(size).view(torch.float32), "must be bytes"),
    ):
        with pytest.raises(ValueError, match=f"^pages.*{message}"):
            cpu.PagedStreamCache(given, 2, 4, 1, 4, dtype=torch.float16)


REFUSALS = {
    "seq_lens says which tokens": ("paged_conv", lambda given: {"seq_lens": given["accepted"]}),
    "must be torch.bool": ("paged_prefill", lambda given: {"has_initial_state": given["slots"]}),
    "each of its slots must be contiguous": ("paged_prefill", lambda given: {"state": given["state"].mT}),
    "checkpoint_slots is a NoneType": ("paged_prefill", lambda given: {"checkpoint_slots": None}),
    "so that `accepted` can choose": ("paged_decode", lambda given: {"slots": given["accepted"]}),
    "rounding needs int64 and 16 bits": ("paged_decode", lambda given: {"state": given["state"].float()}),
    "must have x's dtype": ("paged_decode", lambda given: {"out": given["out"].half()}),
    "requires a gradient": ("paged_decode", lambda given: {"D": given["D"].requires_grad_()}),
    "seq_lens has shape": ("paged_cache", lambda given: {"seq_lens": given["seq_lens"][:0]}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause(cpu, message):
    name, change = REFUSALS[message]
    function, given = calls(cpu, CPU)[name]
    with pytest.raises((TypeError, ValueError), match=message):
        function(**{**given, **change(given)})


@pytest.mark.parametrize("name", ("paged_decode", "paged_prefill", "paged_cache"))
def test_out_may_not_be_x(cpu, name):
    function, given = calls(cpu, CPU)[name]
    with pytest.raises(ValueError, match=r"^out is x"):
        function(**{**given, "out": given["x"]})


@pytest.mark.slow
@pytest.mark.parametrize("name", ("paged.conv.token.bf16", "paged.decode.token.fp32"))
def test_a_dependent_kernel_waits_before_it_reads_and_only_on_hopper(cpu, name):
    """A volatile load may come first, since it only chooses what to prefetch."""
    route = next(route for route in cpu.paged.routes.ROUTES if route.name == name)
    runtime = cpu.runtime
    hopper, older = (
        runtime.compiler.compile_triton(route, runtime.targets.TARGETS[n]).ptx for n in ("sm_90a", "sm_80")
    )
    assert hopper.index("griddepcontrol.wait") < hopper.index("ld.global") and "griddepcontrol" not in older


def test_a_fresh_piece_with_no_tokens_leaves_its_slot_as_it_is(cpu):
    state, weight, none = torch.ones(1, 4, 3), torch.ones(4, 4), torch.tensor([0, 0])
    cpu.paged_conv(state, torch.ones(1, 4), weight, None, none[:1], none, has_initial_state=torch.tensor([False]))
    assert state.eq(1).all()
