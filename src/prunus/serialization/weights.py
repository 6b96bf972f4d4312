"""Writing and reading of safetensors files, with optional sparse packing."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from prunus.errors import PrunusError, summarize_error
from prunus.measure.storage import (
    MASK_SUFFIX,
    VALUES_SUFFIX,
    count_packed_values,
    pack_tensor,
    unpack_tensor,
)
from prunus.serialization.manifest import StoreSparse


def write_weights(tensors: dict[str, Tensor], path: Path) -> list[StoreSparse]:
    """Write `tensors` to `path`, and return the manifest entries of those stored sparsely."""
    stored, sparse, storages = {}, [], set()
    for name, tensor in tensors.items():
        if count_packed_values(tensor) is None:
            dense = tensor.cpu().contiguous()
            # safetensors rejects views of one storage.
            storage = dense.untyped_storage()
            is_view = storage.data_ptr() in storages or storage.nbytes() != dense.nbytes
            stored[name] = dense.clone() if is_view else dense
            storages.add(storage.data_ptr())
        else:
            stored[name + MASK_SUFFIX], stored[name + VALUES_SUFFIX] = pack_tensor(tensor)
            sparse.append(StoreSparse(tensor=name, shape=tuple(tensor.shape)))
    save_file(stored, path)
    # safetensors writes through a private temporary file, which only its owner could read.
    path.chmod(path.parent.stat().st_mode & 0o666)
    return sparse


def read_weights(path: Path, sparse: Iterable[StoreSparse], sha256: str) -> dict[str, Tensor]:
    """Return the tensors in `path`, with those in `sparse` unpacked, after verifying `sha256`."""
    if compute_file_sha256(path) != sha256:
        raise PrunusError(f"{path.name} is damaged, or from another result: its checksum differs.")
    try:
        with safe_open(path, "pt") as file:
            # Cloned, so that the model does not depend on a mapping of the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        for entry in sparse:
            mask, values = (
                tensors.pop(entry.tensor + part) for part in (MASK_SUFFIX, VALUES_SUFFIX)
            )
            tensors[entry.tensor] = unpack_tensor(mask, values, entry.shape)
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise PrunusError(f"{path.name} is damaged ({summarize_error(error)}).") from error
    return tensors


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
