"""Writing of a model's weights, extra state, processor and manifest."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from prunus.data.batch import Batch
from prunus.data.sentence_files import write_sentence_files
from prunus.errors import PrunusWarning, summarize_error
from prunus.measure.storage import (
    collect_stored_state,
    count_packed_values,
    find_non_persistent_buffers,
)
from prunus.serialization import manifest as schema
from prunus.serialization.checkpoint import (
    convert_checkpoint,
    find_standard_model,
    write_checkpoint,
)
from prunus.serialization.directory import compute_entry_sha256
from prunus.serialization.extra_state import encode_extra_state, restore_extra_state
from prunus.serialization.huggingface import write_guard_config
from prunus.serialization.libraries import build_model
from prunus.serialization.manifest import (
    CORE_FILES,
    EXTRA_STATE_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Export,
    Manifest,
    parse_manifest,
)
from prunus.serialization.matching import find_origin
from prunus.serialization.quantized import list_quantization_edits
from prunus.serialization.restoring import restore_model
from prunus.serialization.source_metadata import get_model_name, serialize_processor
from prunus.serialization.weights import compute_file_sha256, write_weights
from prunus.structure.edits import copy_model, get_edits, get_named_tensors, is_uniform

logger = logging.getLogger(__name__)

_DENSE_VARIANT = "dense"


def write_model(
    model: nn.Module,
    directory: Path,
    *,
    example: Batch | None = None,
    export: Export | None = None,
    allow_dense_copy: bool = True,
) -> Manifest:
    """Write the files that `load` needs for `model` to `directory`, and return the manifest.

    `export` describes the runtime's files that are already in `directory`. The manifest has an
    origin only if the model rebuilt from it gives the same outputs on `example`. A model that a
    config describes is written as a transformers checkpoint. transformers cannot read packed sparse
    weights, so with `allow_dense_copy` it gets a second weights file.
    """
    extra_state, extra_tensors = encode_extra_state(model)
    if extra_tensors:
        (directory / EXTRA_STATE_FILE).write_bytes(save(extra_tensors))
    files = serialize_processor(model)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    write_sentence_files(model, directory)
    fields = {"processor_files": tuple(files), "export": export, "extra_state": extra_state}
    manifest, tensors = _describe_model(model, **fields)
    is_packed = not is_uniform(model) and any(
        count_packed_values(tensors[name]) is not None
        for name in tensors.keys() - find_non_persistent_buffers(model)  # BERT's has only zeros
    )
    has_config = False
    allows_config = not extra_state and (allow_dense_copy or not is_packed)
    standard = find_standard_model(model, manifest.origin, example) if allows_config else None
    if standard is not None:
        described = (
            (manifest, tensors) if standard is model else _describe_model(standard, **fields)
        )
        if has_config := _try_write_checkpoint(
            standard, directory, described[0], example, is_packed
        ):
            manifest, tensors = described
    storage: Sequence[schema.Edit] = [schema.StoreCheckpoint()]
    if is_packed or not has_config:
        storage = write_weights(tensors, directory / WEIGHTS_FILE)
    if not has_config:
        write_guard_config(model, directory)
        try:
            if manifest.origin:
                _check_rebuilt_model(model, manifest, tensors, extra_tensors, example)
        except Exception as error:
            cause = summarize_error(error)
            logger.info("Loading will require `model=`: rebuilding failed (%s).", cause)
            manifest = manifest.model_copy(update={"origin": None})
        if is_uniform(model):
            message = "Only prunus.load reads the saved directory: no config describes this model."
            warnings.warn(message, PrunusWarning, stacklevel=3)
    paths = (path for path in sorted(directory.iterdir()) if path.name not in CORE_FILES)
    manifest = manifest.model_copy(
        update={
            "edits": (*manifest.edits, *storage),
            "weights_sha256": compute_file_sha256(directory / WEIGHTS_FILE),
            "file_sha256": {path.name: compute_entry_sha256(path) for path in paths},
        }
    )
    (directory / MANIFEST_FILE).write_text(manifest.serialize_json(), encoding="utf-8")
    return manifest


def _describe_model(model: nn.Module, **fields: Any) -> tuple[Manifest, dict[str, Tensor]]:
    """Return the manifest of `model` with `fields` and no checksums, and its stored tensors."""
    tensors, ties = collect_stored_state(model)
    manifest = Manifest(
        format=1,
        class_name=getattr(model, "float_class", type(model)).__name__,
        name=get_model_name(model),
        origin=find_origin(model),
        edits=tuple(_list_structural_edits(model)),
        ties=ties,
        channels_last=tuple(name for name, tensor in tensors.items() if _is_channels_last(tensor)),
        weights_sha256="0" * 64,
        **fields,
    )
    return manifest, tensors


def _try_write_checkpoint(
    model: nn.Module, directory: Path, manifest: Manifest, example: Batch | None, is_copy: bool
) -> bool:
    """Write `model` as a checkpoint, and return whether reading that back gives the same model."""
    try:
        path = write_checkpoint(model, directory, _DENSE_VARIANT if is_copy else None)
        checked = manifest.model_copy(update={"edits": (*manifest.edits, schema.StoreCheckpoint())})
        _check_rebuilt_model(model, checked, load_file(path), {}, example)
    except (OSError, SafetensorError):
        raise
    except Exception as error:
        logger.info("The result is not a transformers checkpoint: %s", summarize_error(error))
        (directory / f"model.{_DENSE_VARIANT}.safetensors").unlink(missing_ok=True)
        return False
    return True


def _list_structural_edits(model: nn.Module) -> list[schema.Edit]:
    edits = get_edits(model)
    return [
        *(schema.FactorLayer(module=name, **vars(f)) for name, f in edits.factors.items()),
        *(
            schema.Resize(tensor=name, fresh=tuple(fresh), shape=tuple(shape))
            for name, (fresh, shape) in edits.shapes.items()
        ),
        *(
            schema.SetSize(attribute=name, fresh=fresh, value=value)
            for name, (fresh, value) in edits.attributes.items()
        ),
        *(schema.AddBias(module=name, length=length) for name, length in edits.biases.items()),
        *(
            schema.DropBlock(module=name, gives=drop.gives, outputs=drop.outputs)
            for name, drop in edits.drops.items()
        ),
        *(TypeAdapter(schema.Edit).validate_python(w.to_dict()) for w in edits.wrappers),
        *list_quantization_edits(model),
    ]


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.stride(1) == 1 and tensor.stride(3) == tensor.shape[1] > 1


def _check_rebuilt_model(
    model: nn.Module,
    manifest: Manifest,
    tensors: dict[str, Tensor],
    extra_tensors: dict[str, Tensor],
    example: Batch | None,
) -> None:
    """Raise an exception unless loading gives a model with the outputs of `model` on `example`."""
    manifest = parse_manifest(manifest.serialize_json().encode())
    assert manifest.origin is not None
    rebuilt = build_model(manifest.origin, sum(tensor.nbytes for tensor in tensors.values()))
    restore_model(rebuilt, manifest, convert_checkpoint(rebuilt, manifest, tensors))
    restore_extra_state(rebuilt, manifest.extra_state, extra_tensors)
    if is_uniform(model):  # a cast may have rounded the buffers that the constructor derives
        source, target = get_named_tensors(model), get_named_tensors(rebuilt)
        for name in find_non_persistent_buffers(model) & target.keys():
            target[name].data = source[name].data
    if example is not None:
        device = next(model.parameters()).device
        example = example.to(device)
        expected = _compute_outputs(copy_model(model, share_weights=True).eval(), example)
        actual = _compute_outputs(rebuilt.to(device), example)
        torch.testing.assert_close(actual, expected, equal_nan=True)


def _compute_outputs(model: nn.Module, example: Batch) -> list[Tensor]:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return [leaf for leaf in tree_leaves(example.call_model(model)) if isinstance(leaf, Tensor)]
