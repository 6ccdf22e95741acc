"""Puts the package's files and the compiled routes together as a `kernels` bundle, one variant for each backend."""

from __future__ import annotations

import argparse
import base64
import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sources import PACKAGE, is_built_for, load

MANIFEST_FORMAT = 1


def assemble(
    root: Path,
    out: Path,
    compiled: Sequence[Path],
    routes: Sequence[Any],
    targets: Sequence[Any],
    general: Mapping[str, Any],
    toolchain: Mapping[str, str],
) -> None:
    """`compiled` are folders that compile_routes wrote. `general` is that table of build.toml."""
    for backend in general["backends"]:
        own = [target for target in targets if target.backend == backend]
        if not own and backend != "cpu":  # which is plain PyTorch, and has no targets
            continue
        variant = out / f"torch-{backend}"
        _copy_package(root / "torch-ext" / PACKAGE, variant)
        described = {}
        for route in routes:
            built = [target.name for target in own if is_built_for(route, target.name)]
            if built:
                objects = {target: _copy_object(compiled, route.name, target, variant) for target in built}
                described[route.name] = {**route.describe(), "objects": objects}
        manifest = {
            "format": MANIFEST_FORMAT,
            "name": general["name"],
            "version": general["version"],
            "backend": backend,
            "toolchain": toolchain if own else {},
            "targets": {target.name: {**asdict(target), "triton_target": target.triton_target} for target in own},
            "routes": described,
        }
        _write_json(variant / "manifest.json", manifest)
        _write_json(variant / "metadata.json", _metadata(variant, backend, general))


def _copy_package(package: Path, variant: Path) -> None:
    for source in sorted(package.rglob("*.py")):
        copy = variant / source.relative_to(package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        # Root can write into the store. A file of this name keeps an import from leaving bytecode there.
        (copy.parent / "__pycache__").touch()


def _copy_object(compiled: Sequence[Path], route: str, target: str, variant: Path) -> dict[str, Any]:
    for folder in compiled:
        record = folder / target / f"{route}.json"
        if record.exists():
            entry: dict[str, Any] = json.loads(record.read_text())
            copy = variant / entry["file"]
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(record.with_name(copy.name), copy)
            return entry
    raise SystemExit(f"route {route} is in the table for {target}, but nothing compiled it")


def _metadata(variant: Path, backend: str, general: Mapping[str, Any]) -> dict[str, Any]:
    files = {
        path.relative_to(variant).as_posix(): base64.b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()
        for path in sorted(variant.rglob("*"))
        if path.is_file() and path.name != "__pycache__"  # `kernels` skips that name
    }
    # The module's name follows its contents, so that two bundles can be loaded side by side.
    fingerprint = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12]
    return {
        "name": general["name"],
        "id": f"_{PACKAGE}_{backend}_{fingerprint}",
        "version": general["version"],
        "license": general["license"],
        "python-depends": [],
        # No "archs": `kernels` would then refuse the GPUs on which routes compile at first use.
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": files},
    }


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("settings", type=json.loads, help="JSON with general, toolchain and targets")
    parser.add_argument("compiled", type=Path, nargs="*")
    given = parser.parse_args()
    known = load(given.root, "runtime.targets").TARGETS
    routes = list(load(given.root, "table").ROUTES.values())
    targets = [known[name] for name in given.settings["targets"]]
    out = Path(os.environ["out"])  # noqa: SIM112 (Nix's name)
    assemble(given.root, out, given.compiled, routes, targets, given.settings["general"], given.settings["toolchain"])


if __name__ == "__main__":
    main()
