"""Loading of a saved result. Nothing is unpickled or downloaded, and no saved code is run."""

from pathlib import Path

from torch import nn

from prunus.data.sentence_files import MODULES_FILE, attach_sentence_files
from prunus.errors import PrunusError, wrap_errors
from prunus.serialization.checkpoint import convert_checkpoint
from prunus.serialization.directory import check_symlinks, read_manifest, resolve_file
from prunus.serialization.extra_state import restore_extra_state
from prunus.serialization.huggingface import guard_save_pretrained
from prunus.serialization.libraries import build_model
from prunus.serialization.manifest import (
    CORE_FILES,
    EXTRA_STATE_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    StoreCheckpoint,
    StoreSparse,
)
from prunus.serialization.restoring import restore_model
from prunus.serialization.source_metadata import set_source_metadata
from prunus.serialization.weights import read_weights
from prunus.structure.edits import copy_model

_MAX_PROCESSOR_FILE_BYTES = 2**27


def is_result_directory(path: str | Path) -> bool:
    """Return whether `path` is a directory that contains a manifest."""
    try:
        return (Path(path) / MANIFEST_FILE).is_file()
    except OSError:
        return False


def load(path: str | Path, model: nn.Module | None = None) -> nn.Module:
    """Return the compressed model saved in the directory `path`, in evaluation mode.

    timm, torchvision and transformers models are rebuilt from the directory alone. For any other
    class, pass an unpruned instance as `model`. It is copied and not modified.
    """
    directory = Path(path)
    if model is not None and not isinstance(model, nn.Module):
        raise PrunusError("`model` must be an instance of the model's class, such as MyNet().")
    if not is_result_directory(directory):
        cause = f"it has no {MANIFEST_FILE}" if directory.is_dir() else "there is no such directory"
        raise PrunusError(f"{path} is not a saved result: {cause}.")
    with wrap_errors(f"Cannot load {path}"):
        manifest = read_manifest(directory)
        weights_path = resolve_file(directory, WEIGHTS_FILE)
        processor_files = {
            name: resolve_file(directory, name, _MAX_PROCESSOR_FILE_BYTES).read_bytes()
            for name in manifest.processor_files
            if name not in CORE_FILES
        }
        loaded = _create_unpruned_model(manifest, model, weights_path.stat().st_size)
        sparse_entries = manifest.select_edits(StoreSparse)
        tensors = read_weights(weights_path, sparse_entries, manifest.weights_sha256)
        extra_tensors = {}
        if checksum := manifest.file_sha256.get(EXTRA_STATE_FILE):
            extra_tensors = read_weights(resolve_file(directory, EXTRA_STATE_FILE), (), checksum)
    cause = f"{MANIFEST_FILE} is damaged" if model is None else "`model` is not its original"
    with wrap_errors(f"Cannot load {path}, a saved {manifest.class_name!r}: {cause}"):
        restore_model(loaded, manifest, convert_checkpoint(loaded, manifest, tensors))
        restore_extra_state(loaded, manifest.extra_state, extra_tensors)
    set_source_metadata(loaded, name=manifest.name, files=processor_files or None)
    if (directory / MODULES_FILE).exists():
        check_symlinks(directory)
        attach_sentence_files(loaded, directory)
    guard_save_pretrained(loaded)
    return loaded


def _create_unpruned_model(
    manifest: Manifest, model: nn.Module | None, saved_bytes: int
) -> nn.Module:
    # A checkpoint's config may have smaller sizes than the unpruned instance.
    is_replaced = type(model).__name__ == manifest.class_name and manifest.select_edits(
        StoreCheckpoint
    )
    if model is not None and not is_replaced:
        if manifest.class_name not in (base.__name__ for base in type(model).__mro__):
            actual = type(model).__name__
            raise PrunusError(f"it holds a {manifest.class_name!r}, but `model` is a {actual!r}")
        return copy_model(model, share_weights=True)
    if manifest.origin is None:
        raise PrunusError(
            f"a {manifest.class_name!r} cannot be rebuilt from the directory alone. Pass an "
            "unpruned instance: prunus.load(path, model=...), or `file.py:factory --weights DIR`."
        )
    with wrap_errors(f"the {manifest.origin.library} model in {MANIFEST_FILE} cannot be built"):
        return build_model(manifest.origin, saved_bytes)
