"""The integer fields of a transformers config, and the model that other values of them give."""

import copy
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch import Size, nn

from prunus.errors import PrunusError, import_optional
from prunus.quantization.int8 import find_quantized_layers
from prunus.serialization.libraries import build_model, infer_candidate_origins
from prunus.structure.edits import copy_annotations, get_named_tensors
from prunus.structure.stacks import find_renumbered_layers, record_source_names, rename_path

FieldPath = tuple[str | int, ...]  # the keys and indices that lead to a value in a config
TensorAxis = tuple[str, int]
Changes = dict[FieldPath, Any]

_TOKEN_FIELD = re.compile(r"_ids?$|_tokens$|_index$")
_MAX_STAGE_COUNT = 8  # a longer list of integers does not have one size per stage
_PROBE_SIZE = 1680  # has many divisors, and is no usual size


class ConfigFields:
    """Builds the class of the transformers `model` with changed fields, on the meta device."""

    def __init__(self, model: Any) -> None:
        self._origin = next(infer_candidate_origins(model))
        self._config_class = type(model.config)

    @cached_property
    def _shapes(self) -> dict[str, Size]:
        return self._compute_shapes({})

    def list_integer_fields(self) -> dict[FieldPath, int]:
        """Return the fields that may be sizes, with their values."""
        fields = _iterate_fields(self._origin.config, ())
        return {path: value for path, value in fields if type(value) is int and value > 1}

    def list_layer_fields(self, depth_field: FieldPath) -> dict[FieldPath, list[Any]]:
        """Return the lists beside `depth_field` that have one item per layer."""
        config = _get_value(self._origin.config, depth_field[:-1])
        return {
            (*depth_field[:-1], key): value
            for key, value in (config.items() if isinstance(config, dict) else ())
            if isinstance(value, list)
            and len(value) == config[depth_field[-1]]
            and not _TOKEN_FIELD.search(key)
        }

    def resolve_default_sizes(self) -> None:
        """Set each size field that is None, and so derived from others, to its effective value."""
        for field in dataclasses.fields(self._config_class):
            is_unset = self._origin.config.get(field.name, 0) is None
            if not is_unset or "int" not in str(field.type) or _TOKEN_FIELD.search(field.name):
                continue
            changed = self.find_changed_axes({(field.name,): _PROBE_SIZE})
            for (name, axis), length in list((changed or {}).items())[:1]:
                changes = {(field.name,): _PROBE_SIZE * self._shapes[name][axis] // length}
                if self.find_changed_axes(changes) == {}:  # type: ignore[arg-type]
                    self._origin = self._apply_changes(changes)  # type: ignore[arg-type]

    def build_probe_model(self, changes: Mapping[FieldPath, Any]) -> nn.Module:
        """Return the model of the config with `changes`, of which only the shapes are valid."""
        with import_optional("transformers.initialization", "text").no_init_weights():
            return build_model(self._apply_changes(changes))

    def build_config(self, changes: Mapping[FieldPath, Any]) -> Any:
        """Return the config with `changes`."""
        return self._config_class.from_dict(self._apply_changes(changes).config)

    def is_valid_config(self, changes: Mapping[FieldPath, Any]) -> bool:
        """Return whether the config class accepts `changes`."""
        with suppress(Exception):
            return bool(self.build_config(changes))
        return False

    def find_changed_axes(self, changes: Mapping[FieldPath, Any]) -> dict[TensorAxis, int] | None:
        """Return the new length of each parameter axis that `changes` affects.

        Returns None if the model cannot be built, or has other parameters.
        """
        with suppress(Exception):
            shapes = self._compute_shapes(changes)
            if shapes.keys() == self._shapes.keys():
                return {
                    (name, axis): length
                    for name, shape in shapes.items()
                    for axis, length in enumerate(shape)
                    if length != self._shapes[name][axis]
                }
        return None

    def rebuild_model(self, model: Any, changes: Mapping[FieldPath, Any]) -> nn.Module:
        """Return the model of the config with `changes`, sharing the tensors of `model`.

        `Dropped` layers are removed. Non-persistent buffers come from the constructor, as they do
        in `from_pretrained`. Raises a PrunusError if a tensor has another name or shape.
        """
        rebuilt: Any = build_model(self._apply_changes(changes))
        names, source = find_renumbered_layers(model), get_named_tensors(model)
        for name in find_quantized_layers(model):
            rebuilt.set_submodule(rename_path(name, names), model.get_submodule(name), strict=True)
        state = {rename_path(n, names): source[n] for n in model.state_dict() if n in source}
        expected = {name: tensor.shape for name, tensor in rebuilt.state_dict().items()}
        if differences := expected.items() ^ {name: t.shape for name, t in state.items()}.items():
            raise PrunusError(f"its config does not describe the tensor {min(differences)[0]}")
        for name, tensor in state.items():
            owner, _, attribute = name.rpartition(".")
            setattr(rebuilt.get_submodule(owner), attribute, tensor)
        for name in ("_name_or_path", "label2id"):  # an origin omits keys that resemble paths
            setattr(rebuilt.config, name, copy.copy(getattr(model.config, name)))
        if hasattr(model, "generation_config"):
            rebuilt.generation_config = copy.deepcopy(model.generation_config)
            if names:  # these (layer, head) indices refer to the original
                vars(rebuilt.generation_config).pop("alignment_heads", None)
        copy_annotations(model, rebuilt)
        record_source_names(model, rebuilt, names)
        return rebuilt.to(next(model.parameters()).device)

    def _compute_shapes(self, changes: Mapping[FieldPath, Any]) -> dict[str, Size]:
        parameters = self.build_probe_model(changes).named_parameters(remove_duplicate=False)
        return {name: parameter.shape for name, parameter in parameters}

    def _apply_changes(self, changes: Mapping[FieldPath, Any]) -> Any:
        config = json.loads(json.dumps(self._origin.config))
        for path, value in changes.items():
            _get_value(config, path[:-1])[path[-1]] = value
        return self._origin.model_copy(update={"config": config})


def _get_value(config: Any, path: FieldPath) -> Any:
    for key in path:
        config = config[key]
    return config


def _iterate_fields(config: Mapping[str, Any], path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    for key, value in config.items():
        if _TOKEN_FIELD.search(key):
            continue
        if isinstance(value, dict) and "model_type" in value:
            yield from _iterate_fields(value, (*path, key))
        elif isinstance(value, list) and len(value) <= _MAX_STAGE_COUNT:
            yield from (((*path, key, index), item) for index, item in enumerate(value))
        else:
            yield (*path, key), value
