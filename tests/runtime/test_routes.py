"""The runtime of the built bundle: argument packing, targets, selection, forcing and compiling on first use."""

import ctypes
import hashlib
import importlib
import itertools
import random
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float, "*bf16": ctypes.c_uint64}


@pytest.fixture
def rt(k):
    names = ("abi", "compiler", "device", "dispatch", "launcher", "manifest", "modes", "route", "targets")
    modules = {name: importlib.import_module(f"{k.__name__}.runtime.{name}") for name in names}
    return SimpleNamespace(**modules, table=importlib.import_module(f"{k.__name__}.table").ROUTES)


def device_for(rt, target, origin="prebuilt"):
    return rt.device.Device(0, rt.targets.TARGETS[target], origin, target, 1)


@pytest.fixture
def toy(rt):
    """A small table, and its selector."""
    triton, cuda = rt.route.TritonSource("module", "function"), rt.route.CudaSource("file.cu", "function", {}, 32)
    routes = {
        name: rt.route.Route(name, ("op.step",), admits, source, (), targets, twin_on)
        for name, admits, source, targets, twin_on in (
            ("native", {"dtype": "bf16", "max_size": 64}, cuda, ("sm_80", "sm_90a"), ()),
            ("twin", {}, triton, ("gfx942",), ("sm_90a",)),
            ("general", {"dtype": "bf16"}, triton, ("sm_80", "sm_90a"), ()),
        )
    }
    selector = rt.dispatch.Selector(list(routes.values()))

    def select(target="sm_90a", origin="prebuilt", dtype="bf16", size=64):
        return selector(device_for(rt, target, origin), "op.step", dtype=dtype, size=size).name

    return SimpleNamespace(
        select=select, force=lambda name: rt.modes.holding(rt.modes.forced, routes[name].slots, routes[name])
    )


@pytest.mark.parametrize("seed", range(20))
def test_arguments_are_packed_as_a_c_struct_with_appended_ones_zero(rt, seed):
    rng = random.Random(seed)
    arguments = [rt.abi.Arg(f"x{index}", rng.choice(list(C_TYPES))) for index in range(rng.randint(1, 12))]
    values = [rng.randrange(1, 2**20) for _ in range(rng.randint(1, len(arguments)))]
    reference = type("Parameters", (ctypes.Structure,), {"_fields_": [(x.name, C_TYPES[x.type]) for x in arguments]})
    fields = rt.abi.layout(arguments, rt.targets.TARGETS["sm_90a"])
    assert [(x.offset, x.size) for x in fields] == [
        (getattr(reference, x.name).offset, getattr(reference, x.name).size) for x in arguments
    ]
    end = fields[-1].offset + fields[-1].size
    assert rt.abi.packer(fields, len(values)).pack(*values) == bytes(reference(*values))[:end]


@pytest.mark.parametrize(
    ("capability", "name"),
    [((8, 9), "sm_80"), ((9, 0), "sm_90a"), ((10, 7), "sm_100"), ((8, 8), "sm_88"), ((13, 0), "sm_130")],
)
def test_cuda_targets(rt, capability, name):
    assert rt.targets.cuda_target(*capability).name == name


def test_gpus_before_ampere_are_refused(rt):
    with pytest.raises(ValueError, match=r"7\.5.*8\.0 or later"):
        rt.targets.cuda_target(7, 5)


@pytest.mark.parametrize(
    ("reported", "name", "warp_size", "routes_of"),
    [
        ("gfx942:sramecc+:xnack-", "gfx942", 64, "gfx942"),
        ("gfx908:xnack-", "gfx908", 64, "gfx90a"),
        ("gfx1031", "gfx1031", 32, "gfx1030"),
        ("gfx1151", "gfx1151", 32, "gfx1100"),
    ],
)
def test_rocm_targets(rt, reported, name, warp_size, routes_of):
    target = rt.targets.rocm_target(reported)
    assert (target.name, target.warp_size, target.triton_target) == (name, warp_size, f"hip:{name}")
    assert rt.targets.portable_stand_in(target) == routes_of


def test_the_first_route_that_admits_a_request_is_selected(toy):
    assert [toy.select(size=size) for size in (1, 64, 65)] == ["native", "native", "general"]


def test_a_twin_runs_only_when_forced(toy):
    assert toy.select("gfx942", dtype="fp16") == "twin"
    with pytest.raises(ValueError, match=r"sm_90a has no route for op\.step with dtype=fp16"):
        toy.select(dtype="fp16")
    with toy.force("twin"):
        assert toy.select(dtype="fp16") == "twin"


@pytest.mark.parametrize("origin", ["jit", "interpreted"])
def test_without_prebuilt_code_only_triton_routes_are_selected(toy, origin):
    assert toy.select("sm_80", origin) == "general"


@pytest.mark.parametrize(
    ("name", "call", "reason"),
    [
        ("native", {"size": 65}, "size is 65, above its 64"),
        ("native", {"dtype": "fp16"}, "dtype is fp16, not its bf16"),
        ("native", {"origin": "jit"}, "it is CUDA C"),
        ("twin", {"target": "sm_80"}, "it is not built for sm_80"),
    ],
)
def test_a_forced_route_is_never_passed_over(toy, name, call, reason):
    with toy.force(name), pytest.raises(ValueError, match=f"forced route {name} cannot serve this call: {reason}"):
        toy.select(**call)


def test_forcing_nests_reaches_other_threads_and_ends_after_an_exception(toy):
    seen = []
    with toy.force("general"):
        with pytest.raises(KeyError), toy.force("twin"):
            seen.append(toy.select())
            raise KeyError
        thread = threading.Thread(target=lambda: seen.append(toy.select()))
        thread.start()
        thread.join()
    assert [*seen, toy.select()] == ["twin", "general", "native"]


def test_forcing_blocks_may_end_in_any_order(k, rt):
    select, device = rt.dispatch.Selector(list(rt.table.values())), device_for(rt, "sm_90a")
    first, second = (k.force_route(f"gemm_{family}_fp16_nn") for family in ("nvidia", "amd"))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert select(device, "gemm.product", dtype="fp16", op="nn", precision="exact").name == "gemm_amd_fp16_nn"
    assert not rt.dispatch.is_forcing()


def test_an_unknown_route_is_refused(k):
    with pytest.raises(ValueError, match="no route named 'fastest'"):
        k.force_route("fastest")


def test_every_target_can_multiply_every_dtype_with_and_without_prebuilt_code(rt):
    select = rt.dispatch.Selector(list(rt.table.values()))
    for target in rt.targets.TARGETS.values():
        devices = device_for(rt, target.name), device_for(rt, rt.targets.portable_stand_in(target), "jit")
        for device, dtype, op in itertools.product(devices, rt.route.DTYPES, ("nn", "tn", "nt")):
            route = select(device, "gemm.product", dtype=dtype, op=op, precision="exact")
            assert route.matrix_units == (target.matrix_units and dtype != "fp32"), (target.name, route.name)


def test_other_nvidia_gpus_have_a_route_for_each_request_that_hopper_serves(rt):
    """The host code does without some steps: those that only Hopper has, and those of kernels that a GPU lacks."""
    hoppers = {"scan.lookahead", "scan_backward.reverse_lookahead", "quantized_rmsnorm.rows"}
    unserved = {"prebuilt": set(), "jit": set()}
    devices = [*(device_for(rt, name) for name in rt.targets.NVIDIA_BUT_HOPPER), device_for(rt, "sm_80", "jit")]
    select, hopper = rt.dispatch.Selector(list(rt.table.values())), device_for(rt, "sm_90a")
    for slot in {slot for route in rt.table.values() for slot in route.slots}:
        values = {}
        for key, value in (pair for route in rt.table.values() if slot in route.slots for pair in route.admits.items()):
            values.setdefault(key.removeprefix("max_"), set()).add(value)
        for request in (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())):
            for device in devices if select.offers(hopper, slot, **request) else ():
                if not select.offers(device, slot, **request):
                    unserved[device.origin].add(slot)
    assert unserved["prebuilt"] == {*hoppers, "gemm.transpose"}
    assert unserved["jit"] == {*hoppers, "stream.step", "attention.combine", "attention_backward.totals"}


def test_every_gemm_route_can_be_qualified_on_hopper(k):
    routes = [route for route in k.routes() if "gemm.product" in route["slots"]]
    assert routes and all("sm_90a" in (*route["targets"], *route["twin_on"]) for route in routes)


@pytest.mark.on_device
def test_launch_records_nest_and_stop(k, device):
    x = torch.ones(8, 8, dtype=torch.float16, device=device)
    with k.record_launches() as outer:
        with k.record_launches() as inner:
            k.gemm(x, x, op="nt")
        k.gemm(x, x, op="tn")
    k.gemm(x, x)
    ops = [[launch.route.split("_")[3] for launch in record] for record in (outer, inner)]
    assert ops == [["nt", "tn"], ["nt"]], ops


def test_a_changed_code_object_is_refused(rt, monkeypatch, tmp_path):
    name, route = next(iter(rt.manifest._manifest()["routes"].items()))
    target, built = next(iter(route["objects"].items()))
    image = rt.manifest.read_code_object(name, target).image
    (tmp_path / built["file"]).parent.mkdir(parents=True)
    (tmp_path / built["file"]).write_bytes(image[:-1] + bytes([image[-1] ^ 1]))
    monkeypatch.setattr(rt.manifest, "ROOT", tmp_path)
    with pytest.raises(RuntimeError, match="changed after its build"):
        rt.manifest.read_code_object(name, target)


@pytest.mark.slow
def test_a_gpu_without_prebuilt_code_compiles_with_one_warning(rt, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    loaded = []
    properties = SimpleNamespace(gcnArchName="gfx1101", multi_processor_count=60)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(rt.launcher, "HipFunction", lambda code, index: loaded.append(code))
    rt.launcher._warn_of_jit.cache_clear()

    device = rt.device.device_of.__wrapped__(torch.device("cuda", 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels = [rt.launcher.Kernel(rt.table[f"gemm_amd_fp16_{op}"], device) for op in ("nn", "nt")]

    assert (device.origin, device.table_target) == ("jit", "gfx1100")
    assert sum("no prebuilt code for gfx1101" in str(warning.message) for warning in caught) == 1
    assert all(b"gfx1101" in code.image for code in loaded)
    assert [kernel.sha256 for kernel in kernels] == [hashlib.sha256(code.image).hexdigest() for code in loaded]
