"""Reads toolchain.lock, and gets what it lists by name with each registry's ordinary client."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

LOCK = Path(__file__).with_name("toolchain.lock")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ssd-kernels"
SYSTEM = f"{platform.machine()}-{sys.platform}"
CONDA_CLIENT = "py-rattler==0.30.0"
CONDA_TREE = "ssd-kernels-python"
# Of the conda packages, the build uses these alone.
CONDA_KEPT = ("bin/python3.12", "bin/patchelf", "lib", "x86_64-conda-linux-gnu/sysroot/lib64")


def read_lock() -> dict[str, Any]:
    systems = json.loads(LOCK.read_text())
    if SYSTEM not in systems:
        raise SystemExit(
            f"the toolchain is locked for {', '.join(systems)}, and this machine is {SYSTEM}; "
            "build there, and bring the file that `ssd-qualify export` writes"
        )
    locked: dict[str, Any] = systems[SYSTEM]
    return locked


def pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    if subprocess.run(command, check=False).returncode:
        raise SystemExit(f"this failed, and needs pip and a package index: {' '.join(command)}")


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def nar_hash(path: Path) -> str:
    return subprocess.check_output(["nix-hash", "--type", "sha256", path], text=True).strip()


def check_hash(path: Path, package: Mapping[str, str]) -> None:
    if (found := file_hash(path)) != package["sha256"]:
        raise SystemExit(f"{path.name} has SHA-256 {found}, but {LOCK.name} says {package['sha256']}")


def pip_download(requirement: str, folder: Path, platforms: Sequence[str]) -> None:
    """A wheel for the build's Python, not for this one."""
    tags = [f"--platform={name}" for name in platforms] + ["--python-version=3.12", "--abi=cp312"]
    pip("download", "--no-deps", "--only-binary=:all:", *tags, f"--dest={folder}", requirement)


def download_wheel(wheel: Mapping[str, str], folder: Path) -> Path:
    platforms = wheel["file"].removesuffix(".whl").split("-")[-1]
    pip_download(f"{wheel['name']}=={wheel['version']}", folder, platforms.split("."))
    path = folder / wheel["file"]
    if not path.exists():
        raise SystemExit(f"pip gave another file for {wheel['name']} {wheel['version']} than {wheel['file']}")
    check_hash(path, wheel)
    return path


@functools.cache
def conda_client() -> tempfile.TemporaryDirectory[str]:
    """Makes `rattler` importable until this process ends, and leaves the environment as it was."""
    folder = tempfile.TemporaryDirectory()
    pip("install", "--no-deps", "--only-binary=:all:", f"--target={folder.name}", CONDA_CLIENT)
    sys.path.insert(0, folder.name)
    return folder


def unpack_conda(package: Mapping[str, str], folder: Path) -> Path:
    conda_client()
    from rattler import Channel, Client
    from rattler.package_streaming import download_to_path, extract

    archive, unpacked = folder / Path(package["file"]).name, folder / package["name"]
    try:
        address = Channel("conda-forge").base_url + package["file"]
        asyncio.run(download_to_path(Client.default_client(), address, archive))
    except Exception as error:  # the client's errors share no base class
        raise SystemExit(f"could not get {package['file']} from conda-forge: {error}") from None
    check_hash(archive, package)
    extract(archive, unpacked)
    return unpacked


def conda_tree(packages: Sequence[Mapping[str, str]], folder: Path, paths: Sequence[str] = CONDA_KEPT) -> Path:
    """One tree of the packages' `paths`. They are unpacked here because Nix cannot run a program before it has one."""
    tree = folder / CONDA_TREE
    for package in packages:
        unpacked = unpack_conda(package, folder)
        for kept in paths:
            (tree / kept).parent.mkdir(parents=True, exist_ok=True)
            if (unpacked / kept).is_dir():
                shutil.copytree(unpacked / kept, tree / kept, symlinks=True, dirs_exist_ok=True)
            elif (unpacked / kept).exists():
                shutil.copy(unpacked / kept, tree / kept)
    return tree
