"""The result directory: atomic replacement on save, and confined file access on load."""

import ctypes
import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from prunus.errors import PrunusError, summarize_error
from prunus.serialization.manifest import (
    CORE_FILES,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    parse_manifest,
)
from prunus.serialization.weights import compute_file_sha256

_MAX_MANIFEST_BYTES = 32 * 2**20
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def resolve_file(directory: Path, name: str, max_bytes: float = float("inf")) -> Path:
    """Return the path of the regular file `name` in `directory`, of at most `max_bytes` bytes."""
    path = directory / name
    if not path.is_file():
        raise PrunusError(f"{name} is missing.")
    if path.resolve().parent != directory.resolve():
        raise PrunusError(f"{name} is a symlink that leaves the directory. Replace it with a copy.")
    if path.stat().st_size > max_bytes:
        raise PrunusError(f"{name} is larger than the limit of {max_bytes:,} bytes.")
    return path


def check_symlinks(directory: Path) -> None:
    """Raise a PrunusError if a symlink anywhere in `directory` leads out of it."""
    for path in directory.rglob("*"):
        if not path.resolve().is_relative_to(directory.resolve()):
            raise PrunusError(f"{path} is a symlink that leaves the directory. Use a copy.")


def read_manifest(directory: Path) -> Manifest:
    """Return the validated manifest of `directory`."""
    return parse_manifest(resolve_file(directory, MANIFEST_FILE, _MAX_MANIFEST_BYTES).read_bytes())


def compute_entry_sha256(path: Path) -> str:
    """Return the SHA-256 of the file `path`, or of the names and contents in that directory."""
    if not path.is_dir():
        return compute_file_sha256(path)
    entries = [(entry.name, compute_entry_sha256(entry)) for entry in sorted(path.iterdir())]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def check_destination(path: str | Path, overwrite: bool) -> None:
    """Raise a PrunusError if a result cannot be saved to `path` with this `overwrite`."""
    target = Path(path).resolve()
    try:
        if target.exists() and not target.is_dir():
            raise PrunusError(f"{path} is a file. Pass a directory to save to.")
        if target.exists() and any(target.iterdir()):
            if not all((target / name).is_file() for name in (MANIFEST_FILE, WEIGHTS_FILE)):
                raise PrunusError(f"{path} is not a prunus result, so it is never replaced.")
            if not overwrite:
                raise PrunusError(f"{path} exists. Replace it with --force or overwrite=True.")
        if Path.cwd().is_relative_to(target) or os.path.ismount(target):
            raise PrunusError(
                f"{path} contains the working directory or is a mount point. Pass a subdirectory."
            )
        parent = next(parent for parent in target.parents if parent.exists())
    except OSError as error:
        raise PrunusError(f"Cannot save to {path} ({summarize_error(error)}).") from error
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise PrunusError(f"Cannot save to {path}: {parent} is not a writable directory.")


@contextmanager
def stage_directory(path: str | Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty directory that atomically replaces `path` when the block succeeds.

    With `overwrite`, `path` may hold an earlier result. Files that it did not write are kept.
    """
    check_destination(path, overwrite)
    target = Path(path).resolve()
    staging = target.with_name(f".{target.name[:100]}.partial-{secrets.token_hex(4)}")
    try:
        staging.mkdir(parents=True)
        yield staging
        check_destination(path, overwrite)
        if target.exists():
            _copy_user_files(target, staging)
        for written_path in (*staging.rglob("*"), staging):
            _fsync_path(written_path)
        if target.exists():
            _swap_directories(staging, target)
        else:
            staging.rename(target)
        _fsync_path(target.parent)
    except (OSError, SafetensorError) as error:
        raise PrunusError(f"Could not save to {path} ({summarize_error(error)}).") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _fsync_path(path: Path) -> None:
    if os.name == "posix" and not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _list_result_files(directory: Path) -> set[str]:
    """Return the names of the files and subdirectories in `directory` that its result wrote."""
    names, checksums = set(CORE_FILES), {}
    with suppress(PrunusError):  # With a corrupt manifest, any other file may be the user's.
        manifest = read_manifest(directory)
        checksums = manifest.file_sha256
        names.update(checksums, manifest.processor_files)
        names.update(manifest.export.files if manifest.export else ())
    return {
        name
        for name in names
        if (path := directory / name).exists()
        and (checksums[name] == compute_entry_sha256(path) if name in checksums else path.is_file())
    }


def _copy_user_files(source: Path, staging: Path) -> None:
    """Copy to `staging` the files that the user added to or modified in the result `source`."""
    skipped_names = _list_result_files(source)
    for path in sorted(source.iterdir()):
        if path.name not in skipped_names and (staging / path.name).exists():
            if compute_entry_sha256(path) != compute_entry_sha256(staging / path.name):
                raise PrunusError(
                    f"Saving would overwrite {path}, which was added or modified after the "
                    "earlier result was saved. Move or delete it, or save to another directory."
                )
            skipped_names.add(path.name)
    shutil.copytree(
        source,
        staging,
        symlinks=True,
        ignore=lambda directory, _: skipped_names if Path(directory) == source else (),
        dirs_exist_ok=True,
    )


def _swap_directories(staging: Path, target: Path) -> None:
    if _exchange_atomically(staging, target):
        return
    # If the process is killed between the two renames, the earlier result has this name.
    previous = target.with_name(f"{target.name}.previous-{secrets.token_hex(4)}")
    target.rename(previous)
    try:
        staging.rename(target)
    except BaseException:
        previous.rename(target)
        raise
    previous.rename(staging)


def _exchange_atomically(first: Path, second: Path) -> bool:
    """Swap two paths with renameat2. Return False if the system or file system lacks it."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*arguments, _RENAME_EXCHANGE) == 0
