"""Which code each NVIDIA GPU loads, and on which drivers, with a stand-in for the driver."""

import ctypes
import dataclasses
import warnings
from types import SimpleNamespace

import pytest
import torch

GPUS = {
    "A100": ((8, 0), "sm_80", 12000),
    "A10": ((8, 6), "sm_80", 12000),
    "Orin": ((8, 7), "sm_87", 12000),
    "L40S": ((8, 9), "sm_80", 12000),
    "H100": ((9, 0), "sm_90a", 12000),
    "B200": ((10, 0), "sm_100", 12080),
    "B300": ((10, 3), "sm_100", 12080),
    "Thor": ((11, 0), "sm_110", 13000),
    "RTX 5090": ((12, 0), "sm_120", 12080),
    "GB10": ((12, 1), "sm_120", 12080),
}


@pytest.fixture
def pose_as(driver, monkeypatch):
    """A GPU of this compute capability, with a driver of this version."""

    def pose_as(capability, version):
        gpu = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=100)
        patch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        patch.setattr(driver.variable("driver_version"), "value", version)

    with monkeypatch.context() as patch:  # undone before the driver's own patches are
        yield pose_as


def train_a_scan(k):
    x, B = torch.ones(2, 1, 80, 2, 64, dtype=torch.bfloat16)
    dt, A = torch.ones(1, 80, 2, dtype=torch.bfloat16), -torch.ones(2)
    k.mamba_chunk_scan_combined(x.requires_grad_(), dt, A, B, B, 64).backward(B)


@pytest.mark.parametrize(("capability", "target", "oldest"), GPUS.values(), ids=GPUS)
def test_each_gpu_loads_prebuilt_code_on_its_oldest_driver(k, variants, pose_as, capability, target, oldest):
    pose_as(capability, oldest)
    a = torch.ones(64, 64)
    with warnings.catch_warnings(), k.record_launches() as launches:
        warnings.filterwarnings("error", "ssd-kernels has no prebuilt code")
        train_a_scan(k)
        k.gemm(a, a)
    routes = variants["cuda"].routes
    assert {routes[launch.route]["slots"][0].partition(".")[0] for launch in launches} >= {"scan", "gemm"}
    for launch in launches:
        assert launch[1:4] == (target, "prebuilt", routes[launch.route]["objects"][target]["sha256"])


@pytest.mark.parametrize("gpu", ["H100", "Orin", "L40S", "B200", "Thor", "RTX 5090"])
def test_only_hopper_takes_its_own_kernels_and_launches_them_as_dependents(k, driver, pose_as, gpu):
    pose_as(GPUS[gpu][0], 13000)
    a, keys = torch.ones(64, 64, dtype=torch.bfloat16), torch.ones(1, 2048, 1, 64, dtype=torch.bfloat16)
    dependents = driver.variable("dependent_count")
    dependents.value = 0
    with k.record_launches() as launches:
        train_a_scan(k)
        k.gemm(a, a)
        k.attention(keys[:, :1], keys, keys)
    word, names = "hopper" if gpu == "H100" else "mma", [launch.route for launch in launches]
    for start in (f"scan.pairs.{word}", f"gemm_{word}", f"attention.forward.{word}", "attention.combine.cuda"):
        assert any(name.startswith(start) for name in names), (start, names)
    assert bool(dependents.value) == (gpu == "H100")


@pytest.mark.parametrize(
    ("gpu", "version", "said"),
    [
        ("B200", 12060, "sm_100 needs a driver for CUDA 12.8 or later, and this one is for CUDA 12.6; .* 570 or"),
        ("Thor", 12090, "sm_110 needs a driver for CUDA 13.0 or later, and this one is for CUDA 12.9; .* 580 or"),
    ],
)
def test_a_driver_that_is_too_old_for_the_target_is_told_the_version(k, driver, pose_as, gpu, version, said):
    pose_as(GPUS[gpu][0], version)

    def refused():
        with pytest.raises(RuntimeError, match=said):
            train_a_scan(k)

    assert driver.launches_of(refused) == []


def test_a_driver_before_cuda_12_is_refused_before_any_of_its_functions_is_missed(k, libcuda, monkeypatch):
    monkeypatch.setattr(libcuda.variable("driver_version"), "value", 11080)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: libcuda.library)
    with pytest.raises(RuntimeError, match=r"CUDA 12\.0 or later, and this one is for CUDA 11\.8; .* 525 or later"):
        k.runtime.cuda._library.__wrapped__()


def test_code_that_a_newer_triton_compiled_on_first_use_names_the_driver_that_it_needs(k, pose_as):
    code = k.runtime.manifest.read_code_object("gemm_ends", "sm_90a")
    image = bytearray(code.image)
    image[8], image[49] = 8, 90  # as CUDA 13 writes the ABI version and the architecture
    compiled = dataclasses.replace(code, image=bytes(image), ptx=".version 9.0")
    pose_as((9, 0), 12040)
    with pytest.raises(RuntimeError, match=r"Triton's code needs a driver for CUDA 13\.0 .* a bundle built for this"):
        k.runtime.cuda.CudaFunction(compiled, 0)
    pose_as((9, 0), 13000)
    k.runtime.cuda.CudaFunction(compiled, 0)


def test_no_variant_holds_code_for_the_host_or_names_its_architecture(bundle_path):
    nvidia, amd = 190, 224  # ELF's numbers for them
    for file in filter(lambda path: path.is_file(), bundle_path.rglob("*")):
        data = file.read_bytes()
        if data.startswith(b"\x7fELF"):
            assert int.from_bytes(data[18:20], "little") in (nvidia, amd), file
        else:
            assert file.suffix in (".py", ".json") or not data, file
            assert b"x86_64" not in data and b"lib64" not in data, file
