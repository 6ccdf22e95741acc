"""Loads the bundle that the variable names: a folder, an export, or a hub repository as OWNER/NAME@REVISION."""

from __future__ import annotations

import functools
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import kernels
from vllm import envs
from vllm.platforms import current_platform

from ssd_qualify import bundle
from ssd_qualify.bundle import download, nar, transfer
from ssd_qualify.errors import Refusal

from . import VARIABLE, Unsupported

# The revision is required, so that a mistyped folder never runs a stranger's code.
_REPOSITORY = re.compile(r"([\w.-]+/[\w.-]+)@([\w./-]+)")


@functools.cache
def load() -> Any:
    given = os.environ[VARIABLE]
    path, backend = Path(given).expanduser(), _backend()
    try:
        if path.exists():
            module = _load_folder(_unpacked(path) if path.is_file() else download.variants_folder(path), backend)
        elif named := _REPOSITORY.fullmatch(given):
            module = kernels.get_kernel(named[1], revision=named[2], backend=backend, trust_remote_code=True)
        else:
            raise Refusal("there is no such folder or export, and a hub repository is named as OWNER/NAME@v1")
    except (Refusal, OSError, ValueError) as error:
        raise Unsupported(f"{VARIABLE} is {given}, which cannot be loaded: {error}") from error
    if not hasattr(module, "PagedStreamCache"):
        raise Unsupported(f"{VARIABLE} is {given}, which is from before the plug-in; build it again")
    return module


def _backend() -> str:
    return bundle.torch_backend() if current_platform.is_cuda_alike() else bundle.CPU


def _load_folder(root: Path, backend: str) -> Any:
    variants = bundle.read_every_variant(root)
    if backend not in variants:
        raise Refusal(f"it has no torch-{backend}, which this host needs")
    return bundle.load(variants[backend].path)


def _unpacked(export: Path) -> Path:
    """Every process and every start gets the same folder, since vLLM's compiled graphs remember their sources."""
    cache = Path(envs.VLLM_CACHE_ROOT, "ssd_kernels")
    cache.mkdir(parents=True, exist_ok=True)
    with transfer.unpacked(export) as (tree, record):
        folder = cache / record.nar_hash.partition(":")[2]
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as staging:
                copy = Path(shutil.copytree(tree, Path(staging, "bundle")))
                copy.chmod(0o755)  # or it could not be moved
                try:
                    copy.rename(folder)
                except OSError:
                    if not folder.exists():  # else another process was first
                        raise
        if nar.hash_of(folder) != record.nar_hash:
            raise Refusal(f"its copy in {folder} has changed; delete that")
    return folder
