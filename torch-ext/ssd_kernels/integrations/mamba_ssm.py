"""Serves the imports of mamba_ssm and causal_conv1d with this bundle's functions."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..conv.api import causal_conv1d_fn, causal_conv1d_update
from ..conv.varlen_states import causal_conv1d_varlen_states
from ..mixer.api import mamba_split_conv1d_scan_combined
from ..norm.api import layernorm_fn, rmsnorm_fn
from ..norm.modules import LayerNorm, RMSNorm
from ..residual_norm.api import layer_norm_fn, layer_norm_linear_fn, rms_norm_fn
from ..residual_norm.modules import ResidualRMSNorm
from ..scan.api import mamba_chunk_scan_combined
from ..state_update.api import selective_state_update
from .overlay import Overlay

_TRITON = "mamba_ssm.ops.triton"
_FUNCTIONS: dict[str, tuple[Callable[..., Any], ...]] = {
    f"{_TRITON}.ssd_combined": (mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined),
    f"{_TRITON}.selective_state_update": (selective_state_update,),
    f"{_TRITON}.layernorm_gated": (rmsnorm_fn, layernorm_fn),
    f"{_TRITON}.layer_norm": (rms_norm_fn, layer_norm_fn, layer_norm_linear_fn),
    "causal_conv1d": (causal_conv1d_fn, causal_conv1d_update),
    "causal_conv1d.causal_conv1d_interface": (causal_conv1d_fn, causal_conv1d_update),
    "causal_conv1d.causal_conv1d_varlen": (causal_conv1d_varlen_states,),
}
_BY_NAME = {function.__name__: function for functions in _FUNCTIONS.values() for function in functions}

# For stand-ins alone. An installed module keeps its classes, which call the functions above, so that their instances,
# subclasses and pickles follow the patch and its undoing.
_CLASSES: dict[str, dict[str, type]] = {
    f"{_TRITON}.layernorm_gated": {"RMSNorm": RMSNorm, "LayerNorm": LayerNorm},
    f"{_TRITON}.layer_norm": {"RMSNorm": ResidualRMSNorm},
}

# Mamba-1's functions need a compiled extension, and mamba_ssm imports them for every model.
_MAMBA_1, _MAMBA_1_FUNCTIONS = "mamba_ssm.ops.selective_scan_interface", ("selective_scan_fn", "mamba_inner_fn")

_VERSIONS = {"mamba_ssm": "2.3.2+ssd.kernels", "causal_conv1d": "1.7.0+ssd.kernels"}  # whose arguments we take
_CACHED_PROBES = "is_mamba_ssm_available", "is_mamba_2_ssm_available", "is_causal_conv1d_available"
_ABSENT = object()
_MARK = "is_patch_of_mamba_ssm"  # on the import hook of any bundle


def patch_mamba_ssm() -> contextlib.AbstractContextManager[None]:
    """From now on, imports from `mamba_ssm.ops.triton.*` and `causal_conv1d` give this bundle's functions.

    Neither package need be installed. If one is, its other names keep working, and modules that have already imported
    one of these functions under its own name get the bundle's. A name that neither has raises an error that says so.

    `unpatch_mamba_ssm` undoes this, and so does the end of a `with` block round the call. While the patch is in place,
    another call changes nothing.
    """
    undo = contextlib.ExitStack()
    if _in_place() is None:
        _Patch().apply()
        undo.callback(unpatch_mamba_ssm)
    return undo  # type: ignore[return-value]


def unpatch_mamba_ssm() -> None:
    """Undoes `patch_mamba_ssm`, if it is in place. Code outside the two packages keeps what it imported in between."""
    if (patch := _in_place()) is not None:
        patch.undo()


class _Patch(Overlay):
    is_patch_of_mamba_ssm = True

    def __init__(self) -> None:
        super().__init__(tuple(_FUNCTIONS), (_MAMBA_1,), _VERSIONS, self._take_over)
        self._originals: dict[str, Any] = {}
        self._rebound: list[tuple[dict[str, Any], str, Any]] = []  # a module's names, one of them, and its old value
        self._loaded_before = {name for name, _ in _namespaces() if _is_theirs(name)}

    def apply(self) -> None:
        loaded = dict(_namespaces())
        for module, functions in _FUNCTIONS.items():
            for function in functions if module in loaded else ():
                self._rebind(loaded[module], function.__name__, is_source=True)
        stranded = []
        for module, names in loaded.items():
            for name in names.keys() & _BY_NAME.keys():
                if (_is_theirs(module) and not isinstance(names[name], ModuleType)) or names[
                    name
                ] is self._originals.get(name, _ABSENT):
                    self._rebind(names, name)
                elif names[name] is None and "norm" not in name:  # other packages have norms of these names
                    stranded.append(module)
        sys.meta_path.insert(0, self)
        _forget_probes()
        if stranded:
            warnings.warn(
                f"{', '.join(dict.fromkeys(stranded))} found no mamba_ssm or causal_conv1d when imported, and will go "
                "on without them. Call patch_mamba_ssm() before that import.",
                stacklevel=3,
            )

    def undo(self) -> None:
        sys.meta_path.remove(self)
        for module, names in _namespaces():
            if not _is_theirs(module) or module in self._loaded_before:
                continue
            if module in self.stand_ins or any(f.__name__ not in self._originals for f in _FUNCTIONS.get(module, ())):
                parent, _, child = module.rpartition(".")
                if parent in sys.modules and parent not in self.stand_ins:
                    vars(sys.modules[parent]).pop(child, None)
                del sys.modules[module]
            else:  # None is what these packages make of a function that they cannot import
                names.update({name: self._originals.get(name) for name in _BY_NAME if _is_ours(names, name)})
        for names, name, old in self._rebound:
            if _is_ours(names, name):
                names[name] = old
                if old is _ABSENT:
                    del names[name]
        _forget_probes()

    def _rebind(self, names: dict[str, Any], name: str, is_source: bool = False) -> None:
        old = names.get(name, _ABSENT)
        if old is _BY_NAME[name]:
            return
        if is_source and callable(old):
            self._originals[name] = old
        self._rebound.append((names, name, old))
        names[name] = _BY_NAME[name]

    def _take_over(self, module: ModuleType) -> None:
        """Of a module that has just run."""
        names = vars(module)
        for function in _FUNCTIONS.get(module.__name__, ()):
            if names.get(function.__name__, function) is not function:
                self._originals[function.__name__] = names[function.__name__]
            names[function.__name__] = function
        if module.__name__ in self.stand_ins:
            names.update(_CLASSES.get(module.__name__, {}))
            if module.__name__ == _MAMBA_1:
                names.update({name: _refusing(self.lacks(_MAMBA_1, name)) for name in _MAMBA_1_FUNCTIONS})


def _in_place() -> _Patch | None:
    patch = next((finder for finder in sys.meta_path if hasattr(finder, _MARK)), None)
    if patch is not None and not isinstance(patch, _Patch):
        raise RuntimeError("another bundle has patched mamba_ssm; call that one's unpatch_mamba_ssm() first")
    return patch


def _namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    """Of every loaded module. Reading an attribute in the usual way would set off a lazy module's import."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            yield name, object.__getattribute__(module, "__dict__")


def _is_theirs(module: str) -> bool:
    return module.partition(".")[0] in _VERSIONS


def _is_ours(names: dict[str, Any], name: str) -> bool:
    return names.get(name) is _BY_NAME[name]


def _refusing(message: str) -> Callable[..., Any]:
    def refuse(*arguments: Any, **options: Any) -> Any:
        raise NotImplementedError(message)

    return refuse


def _forget_probes() -> None:
    """transformers remembers whether it found each package."""
    utilities = sys.modules.get("transformers.utils.import_utils")
    for name in _CACHED_PROBES:
        with contextlib.suppress(AttributeError):  # some releases lack the probe, or its cache
            getattr(utilities, name).cache_clear()
