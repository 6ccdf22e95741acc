"""A bundle as a hub hands it out: under `build/`, often one variant alone, and as links into a cache."""

from pathlib import Path

from .. import inputs
from ..errors import Refusal
from . import bundle_root, nar

BUILD = "build"
# In a build, an empty file of this name keeps bytecode out of each package folder. A download has none.
BYTECODE = "__pycache__"
# `kernels` looks for this beside a variant's metadata.json. It is made after the build, and is no part of it.
SIGSTORE = "metadata.json.sigstore"


def variants_folder(path: Path) -> Path:
    """As `bundle_root`, and `path` may also be the top of a hub repository."""
    root = bundle_root(path)
    return root / BUILD if (root / BUILD).is_dir() and not any(root.glob("torch-*/manifest.json")) else root


def as_built(folder: Path, depth: int = 0) -> dict[str, nar.Node]:
    """The folder's contents as Nix made them, if nothing else changed: links followed, no bytecode or signature."""
    entries: dict[str, nar.Node] = {}
    for child in nar.children(folder, depth):
        if child.name == BYTECODE or _is_signature(child):
            continue
        if child.is_file():
            entries[child.name] = inputs.read_bytes(child, inputs.BUNDLE_FILE_BYTES)
        elif child.is_dir() and not child.is_symlink():
            entries[child.name] = as_built(child, depth + 1)
        else:
            raise Refusal(f"{child} is not a file, a link to one or a folder; download the variant again")
    return {**entries, BYTECODE: b""} if any(name.endswith(".py") for name in entries) else entries


def _is_signature(path: Path) -> bool:
    return path.name == SIGSTORE and path.is_file() and path.with_name("metadata.json").is_file()


def variant_hash(folder: Path) -> str:
    """The NAR hash of the variant's folder in the build, whether `folder` is that one or its download."""
    return nar.hash_of(as_built(folder))
