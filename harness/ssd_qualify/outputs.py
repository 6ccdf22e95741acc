"""Writes output files together or not at all, and never over an existing file."""

import contextlib
import errno
import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from .errors import Refusal, writing
from .interrupts import uninterrupted

_NIX_STORE = Path("/nix/store")
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_MAX_NAME = 255


def check_outputs(*paths: Path) -> None:
    """Refuse now what `write_outputs` would fail on later. Nothing is left behind; missing folders are fine."""
    resolved = [Path(os.path.realpath(path)) for path in paths]
    for path, real in zip(paths, resolved, strict=True):
        if any(len(os.fsencode(part)) > _MAX_NAME for part in real.parts):
            raise Refusal(f"{path} has a name longer than {_MAX_NAME} bytes")
        if real.is_relative_to(_NIX_STORE):
            raise Refusal(f"{path} is in the Nix store, which must stay as it was built; choose another path")
        if real.is_dir():
            raise Refusal(f"{path} is a folder; name a new file")
        if os.path.lexists(path):
            raise Refusal(f"{path} exists, and is never overwritten; choose a new path")
        if sum(other.is_relative_to(real) for other in resolved) > 1:
            raise Refusal(f"the outputs must be distinct files, but {path} is used twice")
        folder = next(parent for parent in real.parents if os.path.lexists(parent))
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise Refusal(f"{path} cannot be written: {folder}: {error.strerror}") from error


def write_outputs(files: Mapping[Path, Iterable[bytes]]) -> None:
    """Stage and sync every file beside its place, then link them all in, in order."""
    staged: dict[Path, Path] = {}
    with contextlib.ExitStack() as undo:
        try:
            for path, pieces in files.items():
                with writing(path):
                    _make_folders(path.absolute().parent, undo)
                    staged[path] = _staging_path(path)
                    _write_synced(staged[path], pieces)
            with uninterrupted():
                for path, temporary in staged.items():
                    with writing(path):
                        _link(temporary, path)
                    undo.callback(path.unlink)
                for path in staged:
                    with writing(path):
                        _sync_folder(path.parent)
                undo.pop_all()
        except FileExistsError as error:
            raise Refusal(f"{path} appeared meanwhile, and is never overwritten; nothing was written") from error
        finally:
            with uninterrupted():
                for temporary in staged.values():
                    temporary.unlink(missing_ok=True)
                undo.close()


def replace_output(path: Path, data: bytes) -> None:
    """The exception, for a file that a command keeps up to date. It has the old contents or the new at any time."""
    real = path.resolve()  # through a link, not over it
    staged = _staging_path(real)
    with writing(path):
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_synced(staged, [data])
            staged.replace(real)
        finally:
            staged.unlink(missing_ok=True)


def _staging_path(path: Path) -> Path:
    return path.with_name(f".ssd-qualify-{secrets.token_hex(8)}.tmp")


def _write_synced(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("xb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _make_folders(folder: Path, undo: contextlib.ExitStack) -> None:
    for missing in reversed([folder, *folder.parents]):
        if not missing.exists():
            missing.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, missing)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _link(temporary: Path, path: Path) -> None:
    """Unlike a rename, a link fails if the name is taken. Where there are no links, the name is claimed first."""
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        path.touch(exist_ok=False)
        temporary.replace(path)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
