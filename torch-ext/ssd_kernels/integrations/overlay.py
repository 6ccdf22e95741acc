"""An import hook that puts given functions into other packages' modules, and makes up the modules that are missing.

A module that is installed runs as usual first, so its other names keep working. One that is missing, or that fails to
import, becomes a *stand-in*. That has the given names, and an error for any other which says why it lacks it.
"""

from __future__ import annotations

import importlib.abc
import importlib.metadata
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


class Overlay(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """
    made_up:   the modules that exist even if they are not installed, with their parents.
    forgiven:  further modules that become stand-ins if they are installed but fail to import.
    versions:  what each top-level package claims if it is not installed.
    fill:      is given each of those modules once it has run.
    """

    def __init__(
        self,
        made_up: Sequence[str],
        forgiven: Sequence[str],
        versions: Mapping[str, str],
        fill: Callable[[ModuleType], None],
    ) -> None:
        self._made_up = {
            ".".join(name.split(".")[:depth]) for name in made_up for depth in range(1, 2 + name.count("."))
        }
        self._forgiven, self._versions, self._fill = set(forgiven), versions, fill
        self._asking: set[tuple[int, str]] = set()  # threads, and what each is asking the other hooks for
        self.stand_ins: dict[str, str] = {}  # and why each is one

    def lacks(self, module: str, name: str) -> str:
        """The message for a name that a stand-in does not have."""
        return f"ssd-kernels does not provide {module}.{name}, and {self.stand_ins[module]}"

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        is_ours = name in self._made_up or name in self._forgiven
        if (not is_ours and parent not in self.stand_ins) or (threading.get_ident(), name) in self._asking:
            return None
        spec = self._installed(name, path)
        if spec is not None:
            if is_ours and spec.loader is not None:
                spec.loader_state, spec.loader = spec.loader, self
            return spec
        if name in self._made_up:
            return ModuleSpec(name, self, origin="ssd-kernels", is_package=True)
        if parent in self.stand_ins:
            # `from parent import child` also ends here. It would replace an error that had the attribute `name`.
            raise ModuleNotFoundError(self.lacks(parent, child))
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, spec = module.__name__, module.__spec__
        if spec is None or spec.loader_state is None:
            self._stand_in(module, f"{name} is not installed")
            if name in self._versions:
                vars(module)["__version__"] = self._versions[name]
        else:
            module.__loader__ = spec.loader = loader = spec.loader_state
            spec.loader_state = None
            try:
                loader.exec_module(module)
            except Exception as error:  # a compiled extension is missing, or Triton finds no GPU
                self._stand_in(module, f"the installed {name} fails to import: {error!r}")
        for other, loaded in list(sys.modules.items()):  # left by an import of this module that failed earlier
            if loaded is not None and other.rpartition(".")[0] == name:
                vars(module).setdefault(other.rpartition(".")[2], loaded)
        self._fill(module)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        """Answers `importlib.metadata.version`. A list of what is installed stays as it was."""
        name = re.sub(r"[-_.]+", "_", getattr(context, "name", None) or "").lower()
        if name in self._versions and self._installed(name, None) is None:
            yield _Claimed(name, self._versions[name])

    def _installed(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Some hooks, such as those of tracing libraries, ask all the others in turn, this one included."""
        self._asking.add(question := (threading.get_ident(), name))
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        finally:
            self._asking.discard(question)
        is_bare_folder = spec is not None and spec.loader is None and name in self._versions  # such as a checkout
        return None if is_bare_folder else spec

    def _stand_in(self, module: ModuleType, reason: str) -> None:
        def missing(name: str) -> Any:
            raise AttributeError(self.lacks(module.__name__, name))

        self.stand_ins[module.__name__] = reason
        vars(module).setdefault("__path__", [])  # so that `from module import name` asks `find_spec`
        vars(module)["__getattr__"] = missing


class _Claimed(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str) -> None:
        self._metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(path)
