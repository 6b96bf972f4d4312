"""Standard transformers checkpoints, which `from_pretrained` loads without prunus."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError, import_optional
from prunus.measure.storage import collect_stored_state, find_non_persistent_buffers
from prunus.quantization.checkpoint import describe_quantization
from prunus.serialization.config_inference import rebuild_without_edits
from prunus.serialization.libraries import disable_hub_access
from prunus.serialization.manifest import WEIGHTS_FILE, Manifest, Origin, StoreCheckpoint
from prunus.serialization.paths import strip_paths
from prunus.structure.edits import Edits, copy_model, get_edits, get_named_tensors, is_uniform

CONFIG_FILE = "config.json"
_UNSHARDED_BYTES = 2**62


def find_standard_model(
    model: nn.Module, origin: Origin | None, example: Batch | None
) -> nn.Module | None:
    """Return `model`, which has `origin`, as a model that a config alone builds, or None.

    A pruned `model` is rebuilt from a changed config, which is verified on `example`.
    """
    if origin is None or origin.library != "transformers":
        return None
    # `uniform=True` has already compared the outputs with those of the config's model.
    is_unmodified = is_uniform(model) or not (origin.layers or origin.settings)
    if not is_unmodified or describe_quantization(model) is None:
        return None
    if get_edits(model) == Edits():
        return model
    return None if example is None else rebuild_without_edits(model, example)


def write_checkpoint(model: nn.Module, directory: Path, variant: str | None = None) -> Path:
    """Write the config, the generation config and the dense weights of `model` to `directory`.

    Returns the weights file. With a `variant`, that is model.VARIANT.safetensors, which the config
    then names.
    """
    entries = dict(describe_quantization(model) or {})
    copy: Any = copy_model(model, share_weights=True)  # saving updates the config
    with _disable_progress_bars():
        type(copy).save_pretrained(
            copy,
            directory,
            max_shard_size=_UNSHARDED_BYTES,
            variant=variant,
            # A quantization config names the layers as the model does.
            save_original_format=not entries,
        )
    if variant:
        entries["transformers_weights"] = f"model.{variant}.safetensors"
    update_config(directory, entries)
    path = directory / entries.get("transformers_weights", WEIGHTS_FILE)
    path.chmod((directory / CONFIG_FILE).stat().st_mode)  # safetensors writes a private file
    return path


def update_config(directory: str | Path, entries: Mapping[str, Any]) -> None:
    """Add `entries` to the config.json in `directory`, and reduce its absolute paths to names."""
    path = Path(directory, CONFIG_FILE)
    config = strip_paths(json.loads(path.read_bytes())) | dict(entries)
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def convert_checkpoint(
    model: Any, manifest: Manifest, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return the saved `tensors` with the names and shapes of `model`, which `manifest` describes.

    transformers saves some architectures in an earlier layout, such as one tensor per expert.
    """
    # A checkpoint with quantization edits is saved in the model's own layout.
    if manifest.edits != (StoreCheckpoint(),) or manifest.origin is None:
        return tensors
    optional = {*manifest.ties, *find_non_persistent_buffers(model)}
    if get_named_tensors(model).keys() - optional == tensors.keys():
        return tensors
    # from_pretrained would allocate and initialize whatever the file lacks.
    required_count = sum(parameter.numel() for parameter in model.parameters())
    if required_count > sum(tensor.numel() for tensor in tensors.values()):
        raise PrunusError("the saved weights are smaller than the model")
    with _disable_progress_bars(), disable_hub_access():
        converted, outcome = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=tensors,
            dtype=next(t.dtype for t in tensors.values() if t.is_floating_point()),
            output_loading_info=True,
            **manifest.origin.options.model_dump(exclude_none=True),
        )
    if outcome["missing_keys"]:
        raise PrunusError(f"the saved weights lack {min(outcome['missing_keys'])!r}")
    return collect_stored_state(converted)[0]


@contextmanager
def _disable_progress_bars() -> Iterator[None]:
    logging = import_optional("transformers.utils.logging", "text")
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
