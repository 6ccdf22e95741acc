"""Set-up's choice of torch, and the check on what prefetch downloads."""

import hashlib
import runpy
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).resolve().parent.parent
setup = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/setup_venv.py")))
toolchain = SimpleNamespace(**runpy.run_path(str(ROOT / "nix/toolchain.py")))


@pytest.mark.parametrize(
    ("node", "version", "backend", "reused"),
    [
        ("nvidiactl", "2.11.0+cu130", "cuda", True),
        ("nvidiactl", "2.13.0+cpu", "cpu", False),
        ("nvidiactl", "2.7.1", "cuda", False),
        ("kfd", "2.9.0a0+git1234", "rocm", True),
        ("kfd", "2.13.0", "cuda", False),
        ("null", "2.13.0+cpu", "cpu", True),
    ],
)
def test_an_installed_torch_is_reused_if_it_can_use_the_gpu(tmp_path, node, version, backend, reused):
    (tmp_path / node).touch()
    assert setup.suits({"version": version, "backend": backend}, setup.gpu_backends(tmp_path)) == reused


def test_an_amd_machine_is_not_given_a_cuda_torch():
    with pytest.raises(SystemExit, match=r"ROCm build of torch.*make TORCH="):
        setup.torch_requirement(["rocm"])


@pytest.mark.parametrize(("python", "triton"), [((3, 10), "3.8.0"), ((3, 11), "3.9.0"), ((3, 14), "3.9.0")])
def test_the_triton_that_is_installed_has_a_wheel_for_this_python(python, triton):
    assert setup.triton_requirement(python) == f"triton=={triton}"


@pytest.mark.skipif(not (shutil.which("make") and shutil.which("git")), reason="needs make and git")
@pytest.mark.parametrize(
    ("name", "in_git", "flake"),
    [
        ("ssd-kernels", True, "."),
        ("ssd-kernels", False, "path:./build/flake"),
        ("my kernels", True, "path:./build/flake"),
        ("noyaux-é", True, "path:./build/flake"),
    ],
)
def test_make_builds_from_a_copy_where_nix_cannot_read_the_checkout(tmp_path, name, in_git, flake):
    checkout = tmp_path / name
    checkout.mkdir()
    if in_git:
        subprocess.run(["git", "init", "--quiet", checkout], check=True)
    command = ["make", "--dry-run", "--old-file=setup", "-f", ROOT / "Makefile", "build", "PACKAGE=default"]
    assert f"nix build '{flake}#default'".encode() in subprocess.check_output(command, cwd=checkout)


def test_an_update_of_the_lock_keeps_its_pins_and_never_goes_back(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "nix")
    allowed = runpy.run_path(str(ROOT / "nix/update_lock.py"))["allowed"]
    locked = toolchain.read_lock()
    for wheel in locked["wheels"]:
        releases = SpecifierSet(allowed(wheel))
        assert wheel["version"] in releases and "1.0" not in releases
        assert ("99.0" in releases) == (wheel["name"] == "triton" and "only_for" not in wheel)
    pinned = [package for package in locked["wheels"] + locked["conda"] if "pin" in package]
    assert all(package["pin"]["why"] and package["pin"]["versions"] in allowed(package) for package in pinned)


def test_a_download_with_another_hash_is_refused(tmp_path):
    file, package = tmp_path / "package.whl", {"sha256": hashlib.sha256(b"locked").hexdigest()}
    file.write_bytes(b"locked")
    toolchain.check_hash(file, package)
    file.write_bytes(b"changed")
    with pytest.raises(SystemExit, match=package["sha256"]):
        toolchain.check_hash(file, package)
