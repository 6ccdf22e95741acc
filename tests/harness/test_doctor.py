"""`ssd-qualify doctor` on hosts that lack one thing or another."""

import json
import os
import platform
import subprocess
import sys

import pytest

from ssd_qualify import doctor, host
from ssd_qualify.bundle import provenance
from tests.support.harness import H100, MI300, edit_json, register
from tests.support.paths import ROOT

HARNESS = ROOT / "harness"


def missing(report):
    return {finding["name"]: finding["text"] for finding in report["findings"] if not finding["ok"]}


@pytest.mark.parametrize(
    ("torch", "said"),
    [
        (None, "not installed"),
        ("raise OSError('libcudnn is gone')", "libcudnn is gone"),
        ("import os; os._exit(7)", "status 7"),
    ],
)
def test_it_works_with_no_package_and_with_a_torch_that_crashes(tmp_path, torch, said):
    if torch:
        (tmp_path / "torch.py").write_text(torch)
    command = [sys.executable, "-S", "-m", "ssd_qualify", "doctor", "--report", "json"]
    environment = {**os.environ, "PYTHONPATH": str(HARNESS)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    found = missing(json.loads(done.stdout))
    assert done.returncode == 1 and said in found["torch"]
    assert "pip install 'kernels>=" in found["kernels"] and "nix build" in found["bundle"]


@pytest.fixture
def examine(harness, monkeypatch):
    """On a host with no Nix, that has the given files, and on which torch finds what is given."""
    monkeypatch.setattr(host, "ROOT", harness.root)
    monkeypatch.setattr(provenance, "find_nix", lambda program: None)

    def examine(torch, files=(), cuda=None):
        for name, text in dict(files).items():
            (harness.root / name).parent.mkdir(parents=True, exist_ok=True)
            (harness.root / name).write_text(text)
        monkeypatch.setattr(doctor, "_ask_torch", lambda: {"version": "2.11.0", **torch})
        monkeypatch.setattr(host, "cuda_api", lambda: cuda)
        ending = harness("doctor", harness.entry, "--report", "json")
        assert harness("doctor", harness.entry).out.count("MISSING") >= ending.status
        return ending.status, missing(json.loads(ending.out))

    return examine


@pytest.mark.interpreter
def test_no_gpu_and_no_nix_are_reported_but_stop_nothing(examine):
    status, found = examine({"gpu": None})
    assert status == 0 and "qualifies nothing" in found["gpu"] and "an export runs without it" in found["nix"]


@pytest.mark.parametrize(("cuda", "said"), [((12, 0), None), ((11, 8), "for CUDA 11.8, is too old"), (None, "libcuda")])
def test_the_nvidia_driver_must_load_cuda_12_code(examine, cuda, said):
    status, found = examine({"gpu": H100}, {"proc/driver/nvidia/version": "NVRM version: 520.61.05"}, cuda)
    assert status == bool(said)
    assert said in found["driver"] and "525 or later" in found["driver"] if said else "driver" not in found


def test_a_bundle_whose_manifest_names_no_driver_needs_one_for_cuda_13(harness, examine):
    edit_json(harness.entry / "torch-cuda/manifest.json", lambda manifest: manifest["targets"]["sm_90a"].pop("cuda"))
    register(harness.entry)
    said = "for CUDA 12.8, is too old for the bundle's sm_90a code, which needs CUDA 13.0: install NVIDIA's driver 580"
    status, found = examine({"gpu": H100}, cuda=(12, 8))
    assert status == 1 and said in found["bundle"]
    harness.assert_refused(harness.run(), said)


def test_an_arm_host_runs_an_export_and_is_told_to_build_elsewhere(harness, examine, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    status, found = examine({"gpu": H100}, cuda=(12, 4))
    assert status == 0 and "build there, and bring an export" in found["nix"]
    assert harness("export", harness.entry, "-o", "bundle.nar").status == 0
    assert harness("run", "bundle.nar", "--suite", "quick", "--jobs", 1, "--target", "sm_90a").status == 0


def test_an_amd_card_without_its_device_file_is_told_how_to_get_it(examine):
    card = {"sys/bus/pci/devices/0/vendor": "0x1002", "sys/bus/pci/devices/0/class": "0x120000"}
    status, found = examine({"problem": "install a ROCm build"}, card)
    assert status == 1 and "ROCm build" in found["gpu"] and "--device /dev/kfd" in found["driver"]
    assert examine({"gpu": MI300}, {"dev/kfd": ""})[0] == 0


def test_a_bundle_that_cannot_serve_this_gpu_is_a_finding(harness, examine):
    status, found = examine({"gpu": host.Gpu("rocm", "Radeon", "gfx1100", 48, 24 << 30)}, {"dev/kfd": ""})
    assert status == 1 and "nix build .#all" in found["bundle"]
    (harness.entry / "stray").touch()
    assert "was changed after its build" in examine({"gpu": MI300})[1]["bundle"]
