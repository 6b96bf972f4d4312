"""Guards against directories that `from_pretrained` would load incorrectly.

`from_pretrained` builds the model from its config, and initializes at random each tensor that the
checkpoint lacks. A config cannot express prunus's structural edits, or every quantized layer.
"""

import json
import weakref
from pathlib import Path
from typing import Any

from torch import nn

from prunus.errors import PrunusError
from prunus.quantization.checkpoint import describe_quantization
from prunus.quantization.int8 import find_quantized_layers
from prunus.serialization.checkpoint import CONFIG_FILE, update_config
from prunus.structure.edits import get_edits, is_inside_modules, qualify_name

_DIRECTORY_ADVICE = (
    "This directory is a prunus result. Load it with prunus.load(path), or compress with "
    "uniform=True for a standard checkpoint."
)
_ADVICE = (
    "prunus changed the layers of this model, so from_pretrained cannot rebuild it. "
    "Use result.save(path) and prunus.load(path), or compress with uniform=True."
)


class SavePretrainedGuard:
    """Replaces `save_pretrained` on `module`. Deep copies and pickles of `module` keep it."""

    def __init__(self, module: nn.Module | None, has_edits: bool = True) -> None:
        self._has_edits = has_edits
        # A strong reference would form a cycle, and delay freeing the weights.
        self._get_module = (lambda: None) if module is None else weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._get_module(), self._has_edits)

    def __call__(self, save_directory: Any = None, *args: Any, **kwargs: Any) -> None:
        """Raise a PrunusError, unless a config describes the module or `Trainer` is the caller.

        `Trainer` passes `state_dict`, and restores its checkpoints into the existing model. Such a
        checkpoint is written with a config that makes `from_pretrained` raise.
        """
        module: Any = self._get_module()
        if not _is_transformers_model(module):
            raise PrunusError(f"Cannot call save_pretrained: {_ADVICE}")
        entries = None if self._has_edits else describe_quantization(module)
        if kwargs.get("push_to_hub") or not (entries or "state_dict" in kwargs):
            raise PrunusError(f"Cannot call save_pretrained: {_ADVICE}")
        if entries:  # a quantization config names the layers as the model does
            kwargs["save_original_format"] = False
        type(module).save_pretrained(module, save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True) and Path(save_directory, CONFIG_FILE).is_file():
            # transformers rejects a value that is not a weights file, and quotes it in the error.
            update_config(save_directory, entries or {"transformers_weights": _ADVICE})


def write_guard_config(model: nn.Module, directory: Path) -> None:
    """Write a config.json that makes `from_pretrained` raise, if transformers has part of `model`.

    Without that file, a model class loads the weights into its default architecture.
    """
    if any(map(_is_transformers_model, model.modules())):
        config = {"transformers_weights": _DIRECTORY_ADVICE}
        if _is_transformers_model(model):
            config["model_type"] = getattr(model.config, "model_type", "")
        (directory / CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _is_transformers_model(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def guard_save_pretrained(model: nn.Module) -> None:
    """Guard `save_pretrained` on exactly those modules of `model` that are edited or quantized."""
    modules = dict(model.named_modules(remove_duplicate=False))
    quantized_names = [f"{name}.weight" for name in find_quantized_layers(model)]
    edited_names = []
    for prefix, module in modules.items():
        edits = get_edits(module)
        wrapped = (wrapper.module for wrapper in edits.wrappers)
        layers = (f"{x}.weight" for x in (*edits.biases, *edits.drops, *edits.factors, *wrapped))
        edited_names += [
            qualify_name(prefix, x) for x in (*edits.shapes, *edits.attributes, *layers)
        ]
    savable = {name: m for name, m in modules.items() if hasattr(type(m), "save_pretrained")}
    for module in savable.values():
        if isinstance(vars(module).get("save_pretrained"), SavePretrainedGuard):
            del vars(module)["save_pretrained"]
    for prefix, module in savable.items():
        has_edits, is_quantized = (
            any(not prefix or is_inside_modules(name, {prefix}) for name in names)
            for names in (edited_names, quantized_names)
        )
        if has_edits or is_quantized:
            vars(module)["save_pretrained"] = SavePretrainedGuard(module, has_edits)
