"""Reads toolchain.lock, and gets what it lists by name with each registry's ordinary client."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

LOCK = Path(__file__).with_name("toolchain.lock")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ssd-kernels"


def read_lock() -> dict[str, Any]:
    systems = json.loads(LOCK.read_text())
    system = f"{platform.machine()}-{sys.platform}"
    if system not in systems:
        raise SystemExit(f"the toolchain is locked for {', '.join(systems)}, and this machine is {system}")
    locked: dict[str, Any] = systems[system]
    return locked


def pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    if subprocess.run(command, check=False).returncode:
        raise SystemExit(f"this failed, and needs pip and a package index: {' '.join(command)}")


def check_hash(path: Path, package: Mapping[str, str]) -> None:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    if digest.hexdigest() != package["sha256"]:
        raise SystemExit(f"{path.name} has SHA-256 {digest.hexdigest()}, but {LOCK.name} says {package['sha256']}")


def download_wheel(wheel: Mapping[str, str], folder: Path) -> Path:
    """The locked file, which is for the build's Python and not for this one."""
    *_, abi, platforms = wheel["file"].removesuffix(".whl").split("-")
    tags = [f"--platform={name}" for name in platforms.split(".")] + ["--python-version=3.12", f"--abi={abi}"]
    pip(
        "download",
        "--no-deps",
        "--only-binary=:all:",
        *tags,
        f"--dest={folder}",
        f"{wheel['name']}=={wheel['version']}",
    )
    path = folder / wheel["file"]
    if not path.exists():
        raise SystemExit(f"pip gave another file for {wheel['name']} {wheel['version']} than {wheel['file']}")
    check_hash(path, wheel)
    return path
