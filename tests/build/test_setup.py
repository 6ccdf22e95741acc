"""Set-up's choice of torch, and the check on what prefetch downloads."""

import hashlib
import os
import runpy
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from packaging.specifiers import SpecifierSet

from ssd_qualify import host
from ssd_qualify.bundle import provenance
from ssd_qualify.errors import Refusal
from tests.support.paths import ROOT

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


@pytest.mark.parametrize(
    ("words", "environment", "package", "emulated"),
    [
        (["TARGET=gfx942"], {}, "gfx942", "gfx942"),
        ([], {"TARGET": "x86_64-linux-gnu"}, "default", "gfx1030 gfx942"),
    ],
)
def test_make_builds_one_target_alone_when_its_command_line_names_one(tmp_path, words, environment, package, emulated):
    command = ["make", "--dry-run", "--old-file=setup", "-f", ROOT / "Makefile", "emulate", *words]
    printed = subprocess.check_output(command, cwd=tmp_path, env={"PATH": os.environ["PATH"], **environment}, text=True)
    assert f"#{package}'" in printed and f"for target in {emulated};" in printed


def test_an_arm_host_is_told_to_bring_an_export(monkeypatch):
    monkeypatch.setitem(toolchain.read_lock.__globals__, "SYSTEM", "aarch64-linux")
    with pytest.raises(SystemExit, match=r"aarch64-linux; build there, and bring .* `ssd-qualify export`"):
        toolchain.read_lock()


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


@pytest.mark.parametrize(
    ("asked", "gpus", "pip_has", "installed", "warned"),
    [
        ("", [], "torch==2.13.0+cpu", "torch==2.13.0+cpu", False),
        ("", [], None, "torch==2.13.0", True),
        ("torch==2.9.1", [], "torch==2.9.1+cpu", "torch==2.9.1+cpu", False),
        ("torch>=2.9", [], None, "torch>=2.9", True),
        ("torch==2.9.1+cu130", [], None, "torch==2.9.1+cu130", False),
        ("torch==2.9.1", ["cuda"], "torch==2.9.1+cpu", "torch==2.9.1", False),
    ],
)
def test_with_no_gpu_torch_is_a_cpu_build_or_its_size_is_told(
    monkeypatch, capsys, asked, gpus, pip_has, installed, warned
):
    installs = []
    for name, stand_in in {
        "gpu_backends": lambda: gpus,
        "installed_torch": lambda python: None,
        "succeeds": lambda *command: command[-1] == pip_has,
        "pip_install": installs.append,
    }.items():
        monkeypatch.setitem(setup.provide_torch.__globals__, name, stand_in)
    monkeypatch.setenv("TORCH", asked)
    setup.provide_torch()
    assert installs == [installed] and ("3 GB" in capsys.readouterr().out) == warned


@pytest.mark.parametrize("profile", [".nix-profile", ".local/state/nix/profile"])
def test_a_nix_that_is_not_on_the_path_is_found_and_none_is_installed(tmp_path, monkeypatch, profile):
    programs = {"path/id": "echo 0", "path/getent": ":", "path/apt-get": "echo installing; exit 1"}
    for name, text in {**programs, f"{profile}/bin/nix": "echo found", f"{profile}/bin/nix-store": ":"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"HOME": str(tmp_path), "PATH": str(tmp_path / "path")}
    done = subprocess.run([ROOT / "scripts/with-nix", "nix"], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("found\n", "")
    monkeypatch.setattr(os, "environ", environment)
    assert provenance.find_nix("nix") == str(tmp_path / profile / "bin/nix")


def test_the_gpu_job_runs_the_gpu_tests_on_the_export_and_never_passes_without_a_gpu(monkeypatch):
    steps = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())["jobs"]["qualify"]["steps"]
    assert any("scripts/gpu_tests.py ssd-kernels.nar.xz --nar-hash" in step.get("run", "") for step in steps)
    main = runpy.run_path(str(ROOT / "scripts/gpu_tests.py"))["main"]
    export = str(ROOT / "tests/data/released/export.nar.xz")

    def pytest_that_fails(command, cwd, env):
        assert command[-3:] == ["-m", "gpu or on_device", "-x"]
        assert Path(env["SSD_KERNELS_BUNDLE"], "torch-rocm/manifest.json").is_file()
        return 1

    monkeypatch.setattr(subprocess, "call", pytest_that_fails)
    monkeypatch.setattr(host, "find_gpu", lambda: "a GPU")
    assert main([export, "-x"]) == 1
    monkeypatch.setattr(host, "find_gpu", lambda: None)
    with pytest.raises(Refusal, match="no GPU"):
        main([export])
