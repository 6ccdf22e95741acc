"""A replayed call is the call that it replaces: the same launches, results, checks and gradients."""

import contextlib
import functools
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.stand_ins.libcuda import CONTEXT, Arena
from tests.support.scan_cases import inputs

on_device = pytest.mark.on_device
CPU = torch.device("cpu")
MODEL = {"length": 70, "heads": 4, "headdim": 64, "groups": 2, "dstate": 128, "dtype": torch.bfloat16}
LIMITS = ((0.0, float("inf")), (-0.0, float("inf")), (0.25, 1.5))


def long_way(k):
    return k.force_route("gemm_copy")  # no call here takes it, and none is remembered while a route is forced


def only_replays(k):
    return mock.patch.object(k.scan.problem.Problem, "__init__", side_effect=AssertionError("it was not replayed"))


def moved(tensor, offset=0):
    """A copy that starts `offset` elements into new memory."""
    return tensor.new_empty(tensor.numel() + offset)[offset:].view(tensor.shape).copy_(tensor)


def scan_of(k, given, **options):
    results = k.mamba_chunk_scan_combined(**given, chunk_size=64, **options)
    return results if isinstance(results, tuple) else (results,)


def trained(k, given, upstream, **options):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in given.items() if tensor.is_floating_point()}
    results = scan_of(k, given | leaves, **options)
    return *results, *torch.autograd.grad(results[0], list(leaves.values()), upstream)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_launches_as_afresh(k, driver, makers, draw):
    """Each of `makers` gives like calls on new tensors. They take turns, so that one may be mistaken for another."""
    arena = Arena()

    def observed(call, start):
        arena.rewind(start)
        results = []
        with mock.patch("torch.empty", arena), k.record_launches() as records:
            seen = driver.launches_of(lambda: results.extend(call()))
        forms = [(each.shape, each.stride(), each.dtype, each.requires_grad) for each in results]
        return [bytes(each) for each in seen], records, forms, results[0].data_ptr()

    for turn in range(4):
        for make in makers:
            call, start, driver.stream = make(), 512 * draw.randrange(64), 0x7F00A0000000 + 256 * turn
            with long_way(k):
                expected = observed(call, start)
            with only_replays(k) if turn >= 2 else contextlib.nullcontext():
                assert observed(call, start) == expected and expected[0]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("backward", (False, True), ids=("forward", "backward"))
def test_the_driver_gets_a_fresh_scans_launches(k, driver, seed, backward):
    draw, packing = random.Random(seed), ("cu_seqlens", None, "seq_idx")[seed % 3]
    given = inputs(CPU, batch=1 if packing == "cu_seqlens" else 2, **MODEL)
    for name in draw.sample(("D", "z", "dt_bias", "initial_states"), seed // 2):
        del given[name]
    marks = {"cu_seqlens": torch.tensor([0, 9, 70]), "seq_idx": torch.zeros(2, 70, dtype=torch.int32)}
    given.update({packing: marks[packing]} if packing else {})

    def call(offsets, **options):
        tensors = {name: moved(tensor, offsets.get(name, 0)) for name, tensor in given.items()}
        if backward:
            return functools.partial(trained, k, tensors, moved(given["x"]), **options)
        return functools.partial(scan_of, k, tensors, **options)

    changes = [{"dt_limit": limit} for limit in LIMITS] + [{"dt_softplus": True}, {"return_final_states": True}]
    if packing == "cu_seqlens":
        changes += [{"return_varlen_states": True, "state_dtype": dtype} for dtype in (None, torch.float32)]
    makers = [functools.partial(call, {}, **options) for options in changes]
    makers += [functools.partial(call, {name: 1}) for name in ("x", *draw.sample(sorted(given), 2))]
    assert_launches_as_afresh(k, driver, makers, draw)


def test_the_driver_gets_a_fresh_steps_launches(k, driver):
    def call(length, offsets=None, dstate=128, **options):
        given = inputs(CPU, batch=1 if offsets else 2, **{**MODEL, "length": length, "dstate": dstate})
        del given["initial_states"]
        cache = k.StreamCache(3, 4, 64, 2, dstate, dtype=torch.bfloat16, device=CPU)
        marks = torch.tensor([2, 0]), offsets and torch.tensor(offsets)
        return lambda: [cache.scan(**given, slots=marks[0], cu_seqlens=marks[1], **options)]

    kinds = (
        *((1, {}), (1, {"dt_softplus": True}), (1, {"dstate": 125}), (70, {})),
        *((70, {"offsets": [0, 9, 70], "max_seqlen": longest}) for longest in (None, 16)),
    )
    makers = [functools.partial(call, length, **options) for length, options in kinds]
    assert_launches_as_afresh(k, driver, makers, random.Random(0))


def test_tensors_that_were_one_may_part(k, driver):
    given, turns = inputs(CPU, **MODEL), iter(range(4))
    twice = given | {"C": given["B"], "z": given["x"]}
    makers = [lambda: functools.partial(scan_of, k, twice if next(turns) < 2 else given)]
    assert_launches_as_afresh(k, driver, makers, random.Random(0))


def test_a_compiled_scan_is_replayed_below_its_operator(k, driver):
    torch.compiler.reset()
    compiled = torch.compile(functools.partial(scan_of, k), fullgraph=True, backend="aot_eager")
    compiled(inputs(CPU, **MODEL))
    makers = [lambda: functools.partial(compiled, inputs(CPU, **MODEL))]
    assert_launches_as_afresh(k, driver, makers, random.Random(0))


@pytest.fixture
def known(k, driver):
    """Tensors of a scan that the bundle now replays."""
    given = inputs(CPU, **MODEL)
    for _ in range(3):
        scan_of(k, given)
    return given


def test_a_replay_enters_the_context_in_a_new_thread(k, driver, known):
    with only_replays(k), ThreadPoolExecutor(1) as pool:
        seen = driver.launches_of(lambda: pool.submit(scan_of, k, known).result())
    assert {launch.context for launch in seen} == {CONTEXT}


def test_a_replay_that_overtakes_another_leaves_its_parameters_alone(k, driver, known):
    arena, launch, others = Arena(), driver.library.cuLaunchKernelEx, inputs(CPU, **MODEL)

    def call(given, start):
        arena.rewind(start)
        scan_of(k, given)

    def overtaken(*arguments):
        driver.library.cuLaunchKernelEx = launch
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call, others, 4096).result()
        return launch(*arguments)

    def launches(*arguments):
        return [bytes(seen) for seen in driver.launches_of(lambda: call(*arguments))]

    with mock.patch("torch.empty", arena), only_replays(k):
        expected = launches(others, 4096) + launches(known, 0)
        with mock.patch.object(driver.library, "cuLaunchKernelEx", overtaken):
            assert launches(known, 0) == expected and expected[0] != expected[-1]


def test_a_known_scan_is_still_shown_to_whatever_asks(k, driver, known):
    with k.override_route("scan.forward", lambda stock, x, **_: [torch.full_like(x, 3)]):
        assert (scan_of(k, known)[0] == 3).all()
    assert not driver.launches_of(lambda: k.explain(scan_of, k, known))
    with k.force_route("scan.sweep.nvidia.bf16.n128"), k.record_launches() as launches:
        scan_of(k, known)
    assert launches[-1].route == "scan.sweep.nvidia.bf16.n128"
    seen = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    with Watch():
        scan_of(k, known)
    assert seen == [k.scan.op.scan.operator]
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        scan_of(k, known | {"A": torch.autograd.forward_ad.make_dual(known["A"], known["A"])})
    training = known | {"A": known["A"].clone().requires_grad_()}
    for enabled in (False, True) * 3:
        with torch.set_grad_enabled(enabled):
            assert scan_of(k, training)[0].requires_grad == enabled


def test_what_autocast_admitted_is_refused_without_it(k, driver, known):
    mixed = known | {"B": known["B"].float()}
    with torch.autocast("cpu", torch.bfloat16):
        scan_of(k, mixed), scan_of(k, mixed)
        with only_replays(k):
            scan_of(k, mixed)
    with pytest.raises(ValueError, match=r"^B is torch\.float32"):
        scan_of(k, mixed)


def test_a_route_that_is_forced_during_a_recording_is_not_replayed(k, driver):
    given, select = inputs(CPU, **MODEL), k.scan.problem.Problem.route

    def forced_meanwhile(*arguments):
        with k.force_route("scan.sweep.nvidia.bf16.n128"):
            return select(*arguments)

    with k.record_launches() as natural:
        scan_of(k, given)
    with mock.patch.object(k.scan.problem.Problem, "route", forced_meanwhile), k.record_launches() as forced:
        scan_of(k, given)
    with k.record_launches() as later:
        scan_of(k, given), scan_of(k, given)
    assert later == natural * 2 and forced != natural


def test_a_known_step_is_still_checked_and_counts_its_writes(k, driver):
    given = inputs(CPU, **{**MODEL, "length": 1}) | {"slots": torch.tensor([0, 1])}
    del given["initial_states"]
    cache, narrower = (k.StreamCache(2, 4, 64, 2, n, dtype=torch.bfloat16, device=CPU) for n in (128, 125))
    for _ in range(4):
        versions = [tensor._version for tensor in cache._pool]
        cache.scan(**given)
        assert all(tensor._version > version for tensor, version in zip(cache._pool, versions, strict=True))
    with pytest.raises(ValueError, match="the cache's groups and dstate"):
        narrower.scan(**given)
    given["A"].requires_grad_()
    for _ in range(3):
        with pytest.raises(ValueError, match="a StreamCache has none"):
            cache.scan(**given)
    references = [weakref.ref(tensor) for tensor in (*cache._pool, *given.values())]
    del cache, given
    gc.collect()
    assert not any(reference() is not None for reference in references)


@on_device
@pytest.mark.slow
def test_a_replay_repeats_the_copies_and_sums_between_launches(k, device):
    for seed in range(3):
        given = inputs(device, batch=1, length=5, heads=2, headdim=3, dstate=5, dtype=torch.float16, seed=seed)
        given["cu_seqlens"] = torch.tensor([0, seed + 1, 5], device=device)
        given = {name: torch.stack((tensor, tensor), -1)[..., 0] for name, tensor in given.items()}
        call = functools.partial(trained, k, given, given["z"], return_final_states=True, return_varlen_states=True)
        with only_replays(k) if seed == 2 else contextlib.nullcontext():
            found = call()
    with long_way(k):
        assert_same(found, call())


def test_a_replay_holds_each_workspace_as_long_as_a_fresh_call(k, driver):
    given, allocate = inputs(CPU, **MODEL), torch.empty

    def alive_at_each_allocation():
        storages, seen = [], []

        def empty(**options):
            seen.append([storage() is not None for storage in storages])
            made = allocate(**options)
            storages.append(weakref.ref(made.untyped_storage()))
            return made

        with mock.patch("torch.empty", empty):
            trained(k, given, given["x"])
        return seen

    expected = alive_at_each_allocation()
    assert alive_at_each_allocation() == expected and not all(expected[-1])
    with only_replays(k):
        assert alive_at_each_allocation() == expected


@pytest.mark.parametrize("flaw", ("value", "stranger", "distance", "pointer", "map"))
def test_what_a_tape_cannot_follow_is_never_replayed(k, driver, flaw):
    stranger, runs, sm90 = torch.ones(2), [], k.scan.sm90

    def function(*tensors):
        A = tensors[2]
        runs.append({"value": A.tolist, "stranger": lambda: A[0] * stranger}.get(flaw, list)())
        if flaw == "distance":
            runs[-1] = A.data_ptr() - tensors[0].data_ptr()
        return k.scan.forward.forward(k.scan.call.Call(*tensors, None, None, True, 0.0, 1.0))

    def nameless(tensor, operand=k.scan.forward.operand):
        return (found := operand(tensor))._replace(address=int(found.address))

    patches = {
        "pointer": mock.patch.object(k.scan.forward, "operand", nameless),
        "map": mock.patch.object(sm90, "tensor_map", lambda *given, made=sm90.tensor_map: bytes(made(*given))),
    }
    dtype = torch.float32 if flaw == "pointer" else torch.bfloat16  # whose sweep takes no tensor maps
    tensors = list(inputs(CPU, **{**MODEL, "dtype": dtype}).values())
    replay = k.runtime.replay.Replay(function)
    with patches.get(flaw, contextlib.nullcontext()):
        for _ in range(4):
            replay.run(tensors, [tensor.data_ptr() for tensor in tensors])
    assert len(runs) == 4
