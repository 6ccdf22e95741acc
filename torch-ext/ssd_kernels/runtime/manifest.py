"""Reads prebuilt code objects through the bundle's manifest."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from .abi import Field
from .route import CodeObject

ROOT = Path(__file__).parent.parent


@functools.cache
def _manifest() -> dict[str, Any]:
    path = ROOT / "manifest.json"
    if not path.exists():  # a source checkout
        return {"targets": {}, "routes": {}}
    manifest: dict[str, Any] = json.loads(path.read_bytes())
    return manifest


def backend() -> str | None:
    """The variant's, or None in a source checkout."""
    return _manifest().get("backend")


def has_target(target: str) -> bool:
    return target in _manifest()["targets"]


def read_code_object(route: str, target: str) -> CodeObject:
    entry = _manifest()["routes"][route]["objects"][target]
    path = ROOT / entry["file"]
    image = path.read_bytes()
    if hashlib.sha256(image).hexdigest() != entry["sha256"]:
        raise RuntimeError(f"{path} does not have the SHA-256 in the manifest: the bundle was changed after its build")
    layout = tuple(Field(**field) for field in entry["layout"])
    return CodeObject(image, entry["entry"], entry["threads"], entry["shared"], layout)
