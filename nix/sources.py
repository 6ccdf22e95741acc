"""Imports parts of the kernel package where there is no torch."""

from __future__ import annotations

import importlib
import sys
import types
from pathlib import Path
from typing import Any

PACKAGE = "ssd_kernels"


def load(root: Path, module: str) -> Any:
    """Import `module` of the package under `root` without running its `__init__`, which needs torch."""
    if PACKAGE not in sys.modules:
        package = types.ModuleType(PACKAGE)
        package.__path__ = [str(root / "torch-ext" / PACKAGE)]
        sys.modules[PACKAGE] = package
    return importlib.import_module(f"{PACKAGE}.{module}")


def is_built_for(route: Any, target: str) -> bool:
    return target in route.targets or target in route.twin_on
