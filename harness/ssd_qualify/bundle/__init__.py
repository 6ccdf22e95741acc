"""A bundle on disk: its variants, their manifests, and loading one the way a user does.

`provenance` proves that Nix built it. It travels as an export (`transfer`, in the format of `nar`) or a `download`.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import inputs
from ..errors import Refusal

CPU = "cpu"  # that variant is plain PyTorch, with no targets or routes
BACKENDS = ("cuda", "rocm", CPU)
MANIFEST_FORMAT = 1
INTERPRETER = "interpreter"

Json = dict[str, Any]

# The fields that the harness reads of a manifest's entries.
_BUNDLE: dict[str, Any] = {"name": str, "version": str | int, "toolchain": dict}
_METADATA: dict[str, Any] = {"name": str, "version": int, "license": str}
_TARGET = {"arch": str, "triton_target": str, "shared_limit": int, "warp_size": int, "matrix_units": bool}
_CLAIMS = {"max_registers": int, "max_local_bytes": int, "matrix_units": bool}
_ROUTE = {"name": str, "language": str, "admits": dict, "tile": dict, "objects": dict, **_CLAIMS}
_ROUTE_LISTS = dict.fromkeys(("slots", "targets", "twin_on"), list)
_OBJECT = {"file": str, "sha256": str, "entry": str, "threads": int, "shared": int, "twin": bool, "layout": list}
_RELEASE = re.compile(r"[0-9]{1,3}\.[0-9]{1,2}")


@dataclass(frozen=True)
class Variant:
    path: Path
    backend: str
    manifest: Json

    @property
    def targets(self) -> dict[str, Json]:
        return dict(self.manifest["targets"])

    @property
    def routes(self) -> dict[str, Json]:
        return dict(self.manifest["routes"])

    def read_metadata(self) -> Json:
        file = self.path / "metadata.json"
        metadata: Json = inputs.read_json(file, inputs.SMALL_BYTES)
        _require_fields(file, {"the bundle": metadata}, _METADATA)
        return metadata

    def read_code(self, code: Json) -> bytes:
        return inputs.read_bytes(self.path / code["file"], inputs.BUNDLE_FILE_BYTES)

    def spellings(self, target: str) -> tuple[str, ...]:
        return spellings(target, self.targets[target]["triton_target"], self.capabilities(target))

    def capabilities(self, target: str) -> tuple[str, ...]:
        """The compute capabilities that load its code. Manifests that do not list them had a rule."""
        described = self.targets[target]
        if "capabilities" in described or self.backend != "cuda":
            return tuple(described.get("capabilities", ()))
        arch = described["arch"]
        return ("8.0", "8.6", "8.9") if arch == "80" else (f"{arch[:-1]}.{arch[-1:]}",)

    def routes_on(self, target: str) -> list[Json]:
        """The routes that can run on `target`, in table order. The interpreter runs every Triton route."""
        if target == INTERPRETER:
            return [route for route in self.routes.values() if route["language"] == "triton"]
        return [route for route in self.routes.values() if target in route["objects"]]


def spellings(target: str, triton_target: str, capabilities: Iterable[str] = ()) -> tuple[str, ...]:
    """What `--target` may call it: sm_90a is also sm_90 and cuda:90, and sm_80 is also each GPU that loads it."""
    short = target.removesuffix("a") if target.startswith("sm_") else target
    digits = [capability.replace(".", "") for capability in capabilities]
    gpus = [*capabilities, *(f"{prefix}{number}" for number in digits for prefix in ("sm_", "cuda:"))]
    return target, short, triton_target, *gpus


def oldest_cuda(target: Json) -> tuple[int, ...]:
    """The first release whose driver loads an NVIDIA target's code. Manifests that do not say are CUDA 13.0's."""
    return tuple(map(int, (target.get("cuda") or "13.0").split(".")))


def bundle_root(path: Path) -> Path:
    """The real folder that holds the variants. `path` may name that folder or one variant in it."""
    if not path.exists():
        raise Refusal(f"{path} does not exist; run `nix build`, or name a bundle's folder or its export")
    root = path.resolve()
    return root.parent if root.name in [f"torch-{backend}" for backend in BACKENDS] else root


def read_variants(path: Path) -> dict[str, Variant]:
    """The variants that hold machine code, by backend."""
    variants = {backend: variant for backend, variant in read_every_variant(path).items() if backend != CPU}
    if not variants:
        raise Refusal(f"{path} has only torch-cpu, which holds no routes; `nix build` makes the GPU variants too")
    return variants


def read_every_variant(path: Path) -> dict[str, Variant]:
    """The bundle's variants by backend, torch-cpu included. None of their code runs."""
    root, variants = bundle_root(path), {}
    for backend in BACKENDS:
        file = root / f"torch-{backend}" / "manifest.json"
        if not file.is_file():
            continue
        manifest = inputs.read_json(file, inputs.DOCUMENT_BYTES)
        if not isinstance(manifest, dict) or manifest.get("format") != MANIFEST_FORMAT:
            raise Refusal(f"{file} is not a manifest of format {MANIFEST_FORMAT}, which this harness reads")
        if manifest.get("backend") != backend or not {"targets", "routes"} <= manifest.keys():
            raise Refusal(f"{file} does not list targets and routes for the backend {backend}")
        _require_fields(file, {"the bundle": manifest}, _BUNDLE)
        _require_fields(file, manifest["targets"], _TARGET)
        _require_releases(file, manifest["targets"])
        _require_fields(file, manifest["routes"], _ROUTE | _ROUTE_LISTS)
        for route in manifest["routes"].values():
            _require_fields(file, route["objects"], _OBJECT)
            capped = {target: code for target, code in route["objects"].items() if "max_registers" in code}
            _require_fields(file, capped, {"max_registers": int})
        variants[backend] = Variant(file.parent, backend, manifest)
    if not variants:
        raise Refusal(f"{path} is not a built bundle: it has no torch-cuda, torch-rocm or torch-cpu with a manifest")
    return variants


def _require_fields(file: Path, entries: object, fields: Mapping[str, type]) -> None:
    if not isinstance(entries, dict):
        raise Refusal(f"{file} is damaged: its targets and routes are not listed by name")
    for name, entry in entries.items():
        for key, kind in fields.items():
            if not isinstance(entry, dict) or not isinstance(entry.get(key), kind):
                raise Refusal(f"{file} is damaged: an entry for {name} has no valid {key!r}")


def _require_releases(file: Path, targets: Mapping[str, Json]) -> None:
    for name, target in targets.items():
        for key, values in (("capabilities", target.get("capabilities", [])), ("cuda", [target.get("cuda") or "0.0"])):
            if not isinstance(values, list) or not all(isinstance(x, str) and _RELEASE.fullmatch(x) for x in values):
                raise Refusal(f"{file} is damaged: an entry for {name} has no valid {key!r}")


def all_routes(variants: dict[str, Variant]) -> dict[str, Json]:
    """Every route once, with the code objects of all variants."""
    routes: dict[str, Json] = {}
    for variant in variants.values():
        for name, route in variant.routes.items():
            objects = routes[name]["objects"] if name in routes else {}
            routes[name] = {**route, "objects": {**objects, **route["objects"]}}
    return routes


def torch_backend() -> str:
    """The GPU variant for this torch. With a CPU-only torch, the interpreter runs either."""
    import torch

    return "rocm" if torch.version.hip else "cuda"


def load(variant: Path) -> ModuleType:
    """Load a variant through `kernels`, from its hashed sources alone."""
    import kernels

    # Under a cache prefix, Python would run bytecode from outside the store, which no hash covers.
    sys.pycache_prefix = None
    module: ModuleType = kernels.get_local_kernel(variant)
    return module
