#!/usr/bin/env python3
"""Puts what toolchain.lock lists into the Nix store as fixed-output paths, safe from garbage collection."""

from __future__ import annotations

import argparse
import asyncio
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

sys.dont_write_bytecode = True  # this file runs from the store, which root can write to

from toolchain import CACHE, check_hash, download_wheel, pip, read_lock  # noqa: E402

CONDA_CLIENT = "py-rattler==0.30.0"
CONDA_TREE = "ssd-kernels-python"
# Of the conda packages, the build uses these alone.
CONDA_KEPT = ("bin/python3.12", "bin/patchelf", "lib", "x86_64-conda-linux-gnu/sysroot/lib64")


def nix_store(*arguments: str) -> str:
    done = subprocess.run(["nix-store", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"nix-store {' '.join(arguments)} failed:\n{done.stderr}")
    return done.stdout.strip()


def unpack_conda(packages: Sequence[Mapping[str, str]], folder: Path) -> Path:
    """One tree of all the packages. They are unpacked here because Nix cannot run a program before it has one."""
    pip("install", "--no-deps", "--only-binary=:all:", f"--target={folder / 'client'}", CONDA_CLIENT)
    sys.path.insert(0, str(folder / "client"))
    from rattler import Channel, Client
    from rattler.package_streaming import download_to_path, extract

    tree = folder / CONDA_TREE
    channel = Channel("conda-forge").base_url
    for package in packages:
        archive, unpacked = folder / Path(package["file"]).name, folder / package["name"]
        try:
            asyncio.run(download_to_path(Client.default_client(), channel + package["file"], archive))
        except Exception as error:  # the client's errors share no base class
            raise SystemExit(f"could not get {package['file']} from conda-forge: {error}") from None
        check_hash(archive, package)
        extract(archive, unpacked)
        for kept in CONDA_KEPT:
            (tree / kept).parent.mkdir(parents=True, exist_ok=True)
            if (unpacked / kept).is_dir():
                shutil.copytree(unpacked / kept, tree / kept, symlinks=True, dirs_exist_ok=True)
            elif (unpacked / kept).exists():
                shutil.copy(unpacked / kept, tree / kept)
    return tree


def provide(name: str, sha256: str, fetch: Callable[[Path], Path], *flags: str) -> None:
    path = nix_store("--print-fixed-path", *flags, "sha256", sha256, name)
    if nix_store("--check-validity", "--print-invalid", path):
        print(f"Fetching {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            fetched = str(fetch(Path(folder)))
            if nix_store("--add-fixed", *flags, "sha256", fetched) != path:
                found = subprocess.check_output(["nix-hash", "--type", "sha256", fetched], text=True).strip()
                raise SystemExit(f"{name} has the NAR hash {found}, but toolchain.lock says {sha256}")
    nix_store("--realise", path, "--add-root", str(CACHE / "gcroots" / name), "--indirect")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    locked = read_lock()
    provide(CONDA_TREE, locked["conda_tree_sha256"], partial(unpack_conda, locked["conda"]), "--recursive")
    for wheel in locked["wheels"]:
        provide(wheel["file"], wheel["sha256"], partial(download_wheel, wheel))
    print(f"The toolchain is in the Nix store. Delete {CACHE / 'gcroots'} to let Nix collect it.")


if __name__ == "__main__":
    main()
